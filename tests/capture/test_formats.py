"""A whole file is never refused, and one that is cut is never called proved."""

import io
import json
import os
import pickle
import random
import struct
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from syncd.capture.formats import Inspection, inspect, pickles

FIXTURES = Path(__file__).parents[1] / "fixtures/formats"
WHOLE, UNCHECKED, CUT = Inspection(checked=True), Inspection(), Inspection("is cut short")


def real(name):
    return (FIXTURES / name).read_bytes()


def npy(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def zipped(entries, comment=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = comment
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def without(name, *endings):
    with zipfile.ZipFile(FIXTURES / name) as archive:
        return zipped({n: archive.read(n) for n in archive.namelist() if not n.endswith(endings)})


def safetensors(end=40):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, end]}}).encode().ljust(640)
    return struct.pack("<Q", len(header)) + header + bytes(40)  # it starts like a pickle


STATE = {"step": 46, "weights": bytes(range(256)), "kind": range(3), "big": 1 << 70}
NESTED = np.dtype([("a", "u1"), (("title", "b"), "f8", (2, 3)), ("c", [("d", "U3")])], align=True)
PROVED = {
    **{n: real(n) for n in ("protocol2.pt", "protocol4.pt", "script.pt")},
    **{f"protocol{n}.pkl": pickle.dumps(STATE, n) for n in (2, 3, 4, 5)},
    "a.safetensors": safetensors(),
    "plain.npy": npy(np.ones((3, 4), order="F")),
    "scalar.npy": npy(np.array(1j), (2, 0)),
    "empty.npy": npy(np.ones((0, 4))),
    "dates.npy": npy(np.zeros(3, "M8[25ms]")),
    "nested.npy": npy(np.zeros(3, NESTED)),
    "unicode.npy": npy(np.zeros(3, [("损失", "S5")]), (3, 0)),
    "objects.npy": npy(np.array([{}, "a"])),
    "object_field.npy": npy(np.zeros(2, [("a", "i4"), ("b", "O")])),
}
UNPROVED = {
    **{n: real(n) for n in ("legacy.pt", "protocol2.joblib", "protocol4.joblib", "user_block.h5")},
    # An exception that unwinds the writer of HDF5 leaves a file of the stated length.
    **{f"version{n}.h5": real(f"version{n}.h5") for n in (0, 2, 3)},
    "a.npz": zipped({"a.npy": PROVED["plain.npy"]}),
    "comment.zip": zipped({"a": b"a"}, comment=b"holds PK\5\6, as an end record does"),
    "folder.zip": zipped({"results/data.pkl": pickle.dumps(STATE)}),
    "nested.zip": zipped({"a/policy.pth": real("protocol2.pt")}),
}
SAMPLES = PROVED | UNPROVED


@pytest.fixture
def look(tmp_path):
    with open(tmp_path / "file", "w+b", buffering=0) as file:

        def look(data, name="file"):
            os.pwrite(file.fileno(), data, 0)
            file.truncate(len(data))
            found = inspect(file.fileno(), name, len(data))
            assert inspect(file.fileno(), name, len(data), known=data) == found
            return found

        yield look


@pytest.mark.parametrize("name", SAMPLES)
def test_a_whole_file_has_no_flaw_whatever_its_name(look, name):
    found = look(SAMPLES[name])
    assert (found.flaw, found.checked) == (None, name in PROVED)


@pytest.mark.parametrize("name", SAMPLES)
def test_no_prefix_is_proved_whole_and_most_have_a_flaw(tmp_path, name):
    (tmp_path / name).write_bytes(SAMPLES[name])
    with open(tmp_path / name, "rb") as file:
        found = [inspect(file.fileno(), name, size) for size in range(len(SAMPLES[name]))]
    assert not any(each.checked for each in found)
    assert sum(bool(each.flaw) for each in found) > len(found) / 3


@pytest.mark.filterwarnings("ignore:.*invalid .*(escape|literal)")
@settings(max_examples=1000)
@given(
    name=st.sampled_from(sorted(SAMPLES)),
    changes=st.lists(st.tuples(st.integers(-500, 500), st.binary(min_size=1, max_size=8))),
)
def test_damaged_bytes_never_raise(look, name, changes):
    data = bytearray(SAMPLES[name])
    for at, new in changes:
        data[at % len(data) : at % len(data) + len(new)] = new
    found = look(bytes(data), name)
    assert not (found.flaw and found.checked)


@pytest.mark.parametrize("name", ["protocol2.pt", "protocol4.pt"])
def test_a_torch_zip_needs_each_storage_once(look, name):
    assert look(without(name)).checked
    flaw = look(without(name, "data/1", "data/2")).flaw
    assert flaw == "lacks 2 of the 3 storages that its data.pkl names"


def test_a_torch_save_that_is_unwound_while_it_pickles_has_a_flaw(look):
    assert look(real("unwound.pt")) == Inspection("lacks its data.pkl", members=3)
    assert look(zipped({"release/version": b"3"})) == Inspection(members=1)


def test_members_are_counted_in_zip64_too(look, monkeypatch):
    assert look(zipped({})) == Inspection(members=0)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    data = zipped({"a": b"", "b": b""})
    data = data[:-14] + b"\xff" * 12 + data[-2:]
    assert look(data) == Inspection(members=2)
    assert look(data[:-22]) == CUT


@pytest.mark.parametrize("version", [0, 2, 3])
def test_hdf5_whose_writer_was_killed_has_a_flaw(look, version):
    assert look(real(f"killed{version}.h5")).flaw == "was not closed by its writer"


def test_a_large_user_block_is_passed_only_under_a_telling_name(look):
    data = bytearray(real("version0.h5"))
    struct.pack_into("<Q", data, 24, 8192)
    struct.pack_into("<Q", data, 40, 8192 + len(data))
    assert look(bytes(8192) + data, "a.h5") == UNCHECKED
    assert look(bytes(8192) + data[:-1], "a.h5") == CUT
    assert look(bytes(8192) + data[:-1], "a.bin") == UNCHECKED


def test_a_tar_that_starts_with_hdf5_is_not_taken_for_it(look):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(FIXTURES / "killed3.h5", "a.h5")
    assert look(buffer.getvalue()) == UNCHECKED


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f8', 'shape': (-1,)}",
        "{'descr': '<f8', 'shape': ('a' ,)}",
        "{'descr': '<f8', 'shape': (99999999999, 99999999999)}",
        "{'descr': 'new', 'shape': (9,)}",
        "{'descr': [()], 'shape': (9,)}",
        "(" * 9000,
        "-" * 9000 + "1",
    ],
    ids=range(7),
)
def test_an_npy_header_that_makes_no_sense_is_unchecked(look, header):
    assert look(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode()) == UNCHECKED


@pytest.mark.parametrize("end", [float("inf"), float("nan"), "40", None])
def test_a_safetensors_header_that_makes_no_sense_is_unchecked(look, end):
    assert look(safetensors(end)) == UNCHECKED


def test_only_safetensors_cannot_be_empty(look):
    assert look(b"", "a.safetensors") == CUT
    assert {look(b"", name) for name in ("a.pt", "a.npy", "a.h5", "a.pkl")} == {UNCHECKED}


def test_random_bytes_that_start_like_a_pickle_have_no_flaw(look):
    chance = random.Random(0)
    for _ in range(5000):
        start = chance.choice(pickles.STARTS)
        assert look(start + chance.randbytes(chance.choice([9, 300]))).flaw is None


@pytest.mark.parametrize("protocol", [2, 4])
def test_raw_bytes_that_pass_for_a_long_string_do_not_cut_a_joblib_file(look, protocol):
    data = real(f"protocol{protocol}.joblib")
    at = data.index(b"\xff" * 2) - 1  # old versions put the array here, with no padding
    assert look(data[:at] + b"B\xff\xff\xff\x7f" + data[at + 5 :]) == UNCHECKED


def test_of_several_pickles_the_last_must_end(look):
    one = pickle.dumps(STATE)
    assert look(one * 3) == look(one + b"raw bytes") == UNCHECKED
    assert look(one * 2 + one[:-1]) == CUT


def test_a_pickle_that_stops_between_frames_is_cut_short(look):
    frames = []
    pickle.dump([0.5] * 30_000, type("Sink", (), {"write": staticmethod(frames.append)}), 4)
    assert look(b"".join(frames)) == WHOLE
    assert look(b"".join(frames[:-1])) == CUT


def test_a_pickle_past_the_limit_is_unchecked(look, monkeypatch):
    monkeypatch.setattr(pickles, "MOST_OPCODES", 100)
    assert look(pickle.dumps({"losses": [0.5] * 200}, 2)[:-1]) == UNCHECKED


def test_a_huge_pickle_takes_little_memory(tmp_path):
    with open(tmp_path / "huge", "w+b", buffering=0) as file:
        file.write(b"\x80\4\x95" + struct.pack("<Q", 5) + b"}\x8c\1w\x94")
        file.write(b"\x8e" + struct.pack("<Q", 5 << 30))
        file.seek(5 << 30, os.SEEK_CUR)
        file.write(b"s.")
        tracemalloc.start()
        found = [inspect(file.fileno(), "huge", size) for size in (file.tell(), 3 << 30)]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    (tmp_path / "huge").unlink()
    assert found == [WHOLE, CUT]
    assert peak < 1 << 20


def test_an_unknown_file_costs_one_read(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(b"text " * 9000)
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(args) or pread(*args))
    with open(tmp_path / "a.txt", "rb") as file:
        assert inspect(file.fileno(), "a.txt", 45_000) == UNCHECKED
    assert len(reads) == 1
