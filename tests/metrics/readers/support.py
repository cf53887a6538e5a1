import io
import json
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from syncd.capture.trial import Stamp, Trial
from syncd.metrics.readers import Catalog, ReadRequest
from syncd.metrics.readers.tfrecord import checksum

RUNS = Path(__file__).parents[2] / "fixtures" / "runs"
CATALOG = Catalog()


@dataclass
class Reading:
    """Follows a growing file as the core does."""

    path: str
    step_key: str | None = None
    reader: str | None = None
    records: list = field(default_factory=list)
    skipped: list = field(default_factory=list)
    offset: int = 0
    memo: bytes = b""
    batches: int = 0

    def read(self, data, *, closed=True):
        file, reader = io.BytesIO(data), CATALOG.reader(self.path, self.reader)
        while True:
            request = ReadRequest(self.path, self.offset, self.memo, self.step_key, closed)
            batch = reader.read(file, request)
            if batch.offset == self.offset:
                assert not batch.records
                assert not batch.skipped
                return self
            assert self.offset < batch.offset <= len(data)
            self.records += batch.records
            self.skipped += batch.skipped
            self.offset, self.memo = batch.offset, batch.memo
            self.batches += 1

    @property
    def values(self):
        return [dict(record.values) for record in self.records]

    @property
    def steps(self):
        return [record.step for record in self.records]

    @property
    def skipped_lines(self):
        return [skipped.line for skipped in self.skipped]


def read(path, data, **options):
    return Reading(path, **options).read(data.encode() if isinstance(data, str) else data)


def scan(directory, name="trial"):
    files = {
        str(path.relative_to(directory)): Stamp.of(path.stat())
        for path in directory.rglob("*")
        if path.is_file()
    }
    return Trial(name, directory, files)


def write(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return scan(directory)


def fixture(pattern):
    return min(RUNS.glob(pattern))


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", checksum(part)) for part in (length, payload))


def scalar_event(step, tag="loss", value=0.5):
    """For steps under 128 and short tags."""
    entry = b"\x0a" + bytes([len(tag)]) + tag.encode() + b"\x15" + struct.pack("<f", value)
    summary = b"\x0a" + bytes([len(entry)]) + entry
    time = b"\x09" + struct.pack("<d", 1.7e9)
    return frame(time + bytes([0x10, step, 0x2A, len(summary)]) + summary)


def wandb_log(rows, *, steps=None, **config):
    """A short offline log, with the SDK's own messages. `steps` were given to `log`."""
    from wandb.proto.wandb_internal_pb2 import Record

    def items(values):
        return [{"key": key, "value_json": json.dumps(value)} for key, value in values.items()]

    records = [Record(run={"config": {"update": items(config)}})]
    if steps:
        records.append(Record(telemetry={"feature": {"set_step_log": True}}))
    for step, row in zip(steps or range(len(rows)), rows, strict=True):
        records.append(Record(history={"item": items(row), "step": {"num": step}}))
    whole = (b"\1" + record.SerializeToString() for record in records)
    framed = (struct.pack("<IH", zlib.crc32(data), len(data) - 1) + data for data in whole)
    return b":W&B\xe1\xbe\0" + b"".join(framed)
