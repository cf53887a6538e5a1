"""What syncd relies on in a reader."""

import contextlib
import copy
import io
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from syncd.capture.trial import Stamp, Trial
from syncd.errors import SyncdError
from syncd.metrics.readers import Catalog, Reader, ReadRequest, Record, Selective, Skipped

_MOST_CUTS = 2000
_DAMAGED_COPIES = 100


@dataclass(frozen=True, slots=True)
class SampleLog:
    """A short log as a trainer leaves it, and one curve that is in it."""

    path: str
    """Under the trial's directory."""

    content: bytes
    key: str

    points: Sequence[tuple[int | None, float]]
    """The step and the value of each row that has `key`."""


class ReaderContract:
    """Supply the fixtures `reader` and `sample`."""

    @pytest.fixture
    def reader(self) -> Reader:
        raise NotImplementedError("supply a fixture `reader` that returns your reader")

    @pytest.fixture
    def sample(self) -> SampleLog:
        raise NotImplementedError("supply a fixture `sample` that returns a SampleLog")

    def test_claims_its_own_files_alone(self, reader: Reader, sample: SampleLog) -> None:
        assert reader.claims(sample.path)
        for path in ("README.md", "model.safetensors", "src/train.py", "caf\udce9"):
            assert not reader.claims(path)

    def test_no_installed_reader_outranks_it(self, reader: Reader, sample: SampleLog) -> None:
        catalog = Catalog()
        if catalog.is_metrics(sample.path):
            first = catalog.reader(sample.path)
            assert type(first) is type(reader) or reader.rank < first.rank

    def test_selects_the_sample(self, reader: Reader, sample: SampleLog, tmp_path: Path) -> None:
        file = tmp_path / sample.path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(sample.content)
        trial = Trial("trial", tmp_path, {sample.path: Stamp.of(file.stat())})
        if isinstance(reader, Selective):
            assert list(reader.select(trial, [sample.path])) == [sample.path]
            file.unlink()
            assert set(reader.select(trial, [sample.path])) <= {sample.path}

    def test_reads_the_curve(self, reader: Reader, sample: SampleLog) -> None:
        assert len(sample.points) > 1, "the sample needs at least two rows"
        records, skipped = _follow(reader, sample.path, sample.content)
        assert skipped == []
        rows = [record for record in records if sample.key in record.values]
        assert [row.step for row in rows] == [step for step, _ in sample.points]
        values = [value for _, value in sample.points]
        assert [row.values[sample.key] for row in rows] == pytest.approx(values, nan_ok=True)

    def test_an_empty_file_has_no_rows(self, reader: Reader, sample: SampleLog) -> None:
        assert _follow(reader, sample.path, b"") == ([], [])

    def test_a_growing_file_gives_the_same_rows(self, reader: Reader, sample: SampleLog) -> None:
        """Half a record must wait, and the offset and memo must be all that is needed to go on."""
        size = len(sample.content)
        cuts = sorted(random.Random(0).sample(range(size), min(size, _MOST_CUTS)))
        whole, growing = (_follow(reader, sample.path, sample.content, at) for at in ((), cuts))
        assert repr(growing) == repr(whole)  # by repr, since NaN is not equal to itself

    def test_a_second_reading_gives_the_same_rows(self, reader: Reader, sample: SampleLog) -> None:
        """A row is known by its content, so a clock or a counter in the reader would double it."""
        request = ReadRequest(sample.path, closed=True)
        first, second = (reader.read(io.BytesIO(sample.content), request) for _ in range(2))
        assert repr(second) == repr(first)

    def test_damage_is_skipped_or_refused(self, reader: Reader, sample: SampleLog) -> None:
        dice = random.Random(0)
        for _ in range(_DAMAGED_COPIES):
            at = dice.randrange(len(sample.content))
            noise = dice.choice([b"", b"\n", b"\xff", b"\0" * 8, dice.randbytes(4)])
            rest = sample.content[at + dice.choice([0, 1, 8, len(sample.content)]) :]
            with contextlib.suppress(SyncdError):
                _follow(reader, sample.path, sample.content[:at] + noise + rest)


def _follow(
    reader: Reader, path: str, content: bytes, cuts: Sequence[int] = ()
) -> tuple[list[Record], list[Skipped]]:
    """Read as syncd does while a file grows to each cut, and as if it restarted at every call."""
    records: list[Record] = []
    skipped: list[Skipped] = []
    request = ReadRequest(path)
    for size, closed in [*((cut, False) for cut in cuts), (len(content), True)]:
        while True:
            file = io.BytesIO(content[:size])
            file.seek(request.offset)
            batch = copy.deepcopy(reader).read(file, replace(request, closed=closed))
            if batch.offset == request.offset:
                assert not batch.records, "records were returned, and the offset stayed put"
                break
            assert request.offset < batch.offset <= size
            records += map(_checked, batch.records)
            skipped += batch.skipped
            request = ReadRequest(path, batch.offset, batch.memo)
    return records, skipped


def _checked(record: Record) -> Record:
    assert record.step is None or type(record.step) is int
    for key, value in record.values.items():
        assert isinstance(key, str)
        assert isinstance(value, bool | int | float | str), "values are flat, and never None"
    return record
