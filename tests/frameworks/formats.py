"""Bytes of each format, about as many as asked for. Each seed gives others of the same length."""

import functools
import io
import json
import pickle
import random
import struct
import zipfile

import google_crc32c

_HDF5 = b"\x89HDF\r\n\x1a\n"


@functools.lru_cache(maxsize=256)
def content(kind, size, seed):
    return _MAKERS[kind](size, random.Random(seed))


def start_of(data, length):
    """What a file of these bytes holds once `length` of them are written."""
    if length < len(data) and data.startswith(_HDF5):
        # Until it is closed, it has the flag of a writer, and states less than its length.
        return _superblock(flags=1, size=2048) + data[56:length]
    return data[:length]


def kind_of(path, data):
    """The format of a real file; None for text that a trace can hold as it is."""
    if "tfevents" in path:
        return "events"
    if data.startswith(b"PK\x03\x04"):
        is_whole_zip = b"PK\x05\x06" in data[-22:]
        is_torch = is_whole_zip and data.count(b"PK\x05\x06") == 1 and b"/data.pkl" in data[:200]
        return "torch" if is_torch else "zip" if not path.endswith(".distcp") else "distcp"
    for kind, start in (("hdf5", _HDF5), ("npy", b"\x93NUMPY"), ("pickle", b"\x80")):
        if data.startswith(start):
            return kind
    if data[8:10] == b'{"' and data[4:8] == bytes(4):
        return "safetensors"
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return "bytes"
    if "\0" in text:
        return "bytes"
    if len(text) < 400 or path.endswith(("trainer_state.json", "_METADATA")):
        return None
    return "json" if path.endswith(".json") and text.startswith("{\n") else "text"


def _zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _plain_zip(size, rng):
    return _zip({"config.json": "{}", "weights": rng.randbytes(max(8, size - 220))})


def _torch(size, rng):
    """A list of two tensors, as `torch.save` writes it."""

    def string(text):
        return b"X" + struct.pack("<I", len(text)) + text.encode()

    floats = max(2, (size - 850) // 8)
    count = b"J" + struct.pack("<i", floats)
    tensors = b"".join(
        b"ctorch._utils\n_rebuild_tensor_v2\n(("
        + string("storage") + b"ctorch\nFloatStorage\n" + string(key) + string("cpu") + count
        + b"tQK\x00" + count + b"\x85K\x01\x85\x89ccollections\nOrderedDict\n)RtR"
        for key in "01"
    )  # fmt: skip
    return _zip(
        {
            "archive/data.pkl": b"\x80\x02](" + tensors + b"e.",
            "archive/byteorder": "little",
            "archive/data/0": rng.randbytes(4 * floats),
            "archive/data/1": rng.randbytes(4 * floats),
            "archive/version": "3\n",
        }
    )


def _distcp(size, rng):
    """One `torch.save` after another, so its first half is a whole zip, as in the real file."""
    return _torch(size // 2, rng) + _torch(size // 2, rng)


def _safetensors(size, rng):
    floats = max(2, (size - 80) // 4)
    tensor = {"dtype": "F32", "shape": [floats], "data_offsets": [0, 4 * floats]}
    header = json.dumps({"weight": tensor}, separators=(",", ":")).encode().ljust(72)
    return struct.pack("<Q", len(header)) + header + rng.randbytes(4 * floats)


def _hdf5(size, rng):
    """Only its superblock is HDF5."""
    size = max(size, 200)
    return _superblock(flags=0, size=size) + rng.randbytes(size - 56)


def _superblock(flags, size):
    versions, nowhere = bytes([0, 0, 0, 0, 0, 8, 8, 0]), 2**64 - 1
    return _HDF5 + versions + struct.pack("<HHI4Q", 4, 16, flags, 0, nowhere, size, nowhere)


def _npy(size, rng):
    floats = max(64, (size - 128) // 4)
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({floats},), }}".ljust(117)
    return b"\x93NUMPY\x01\x00\x76\x00" + f"{header}\n".encode() + rng.randbytes(4 * floats)


def _events(size, rng):
    """Records of one scalar each."""

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def record(step):
        summary = b"\x0a\x0b\x0a\x04loss\x15" + struct.pack("<f", rng.random())
        event = b"\x09" + struct.pack("<d", 1.7e9) + bytes([0x10, step % 128, 0x2A, 13]) + summary
        return checked(struct.pack("<Q", len(event))) + checked(event)

    return b"".join(map(record, range(max(1, size // 42))))


def _hex(size, rng):
    return rng.randbytes(max(4, size // 2)).hex()


_MAKERS = {
    "bytes": lambda size, rng: b"\0" + rng.randbytes(max(8, size - 1)),
    "distcp": _distcp,
    "events": _events,
    "hdf5": _hdf5,
    "json": lambda size, rng: json.dumps({"value": _hex(size - 17, rng)}, indent=2).encode(),
    "npy": _npy,
    "pickle": lambda size, rng: pickle.dumps({"state": rng.randbytes(max(8, size - 30))}, 4),
    "safetensors": _safetensors,
    "text": lambda size, rng: "".join(f"{_hex(40, rng)}\n" for _ in range(size // 41 + 1)).encode(),
    "torch": _torch,
    "zip": _plain_zip,
}
WEIGHTS = _MAKERS.keys() - {"events", "json", "text"}
