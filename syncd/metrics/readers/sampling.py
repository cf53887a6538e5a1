"""Tells logs from other files of the same format by their first rows."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

from syncd.capture.trial import Trial
from syncd.metrics.readers import axis, limits, names
from syncd.metrics.readers.plugin_errors import naming_the_plugin
from syncd.metrics.readers.protocol import Reader, ReadRequest, Record, Skipped
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import as_time, find_step_key

SAMPLE_BYTES = 16 * 1024


def first_records(reader: Reader, file: BinaryIO) -> list[Record]:
    """The rows in the first few kilobytes, and at least the first line."""
    return _sample(reader, file, ReadRequest("", closed=True))[0]


def _sample(
    reader: Reader, file: BinaryIO, request: ReadRequest
) -> tuple[list[Record], list[Skipped]]:
    sample = io.BytesIO(file.read(SAMPLE_BYTES) + file.readline(limits.RECORD_BYTES))
    records: list[Record] = []
    skipped: list[Skipped] = []
    while not records and request.offset <= SAMPLE_BYTES:
        sample.seek(request.offset)
        with naming_the_plugin(reader):
            batch = reader.read(sample, request)
        if batch.offset == request.offset:
            break
        records += batch.records
        skipped += batch.skipped
        request = replace(request, offset=batch.offset, memo=batch.memo)
    return records, skipped


class Start(NamedTuple):
    """What the first few kilobytes of a file show."""

    keys: frozenset[str]
    """The names of its numbers, other than steps and times."""

    has_steps: bool
    first_skipped: Skipped | None

    step_key: str | None = None
    """The step that the reader took by its name."""

    better_step_key: str | None = None
    counters: frozenset[str] = frozenset()


def start_of(trial: Trial, path: str, reader: Reader, step_key: str | None) -> Start | None:
    """None while the file has no whole record, good or bad."""
    return cached_by_stat(
        trial.directory / path, trial.files[path], _Starter(reader, path, step_key)
    )


@dataclass(frozen=True)
class _Starter:
    """Equal for equal questions, so that `cached_by_stat` knows its answers again."""

    reader: Reader = field(compare=False)
    path: str
    step_key: str | None

    def __call__(self, file: BinaryIO) -> Start | None:
        request = ReadRequest(self.path, step_key=self.step_key, closed=True)
        records, skipped = _sample(self.reader, file, request)
        keys = frozenset(
            key
            for record in records
            for key, value in record.values.items()
            if not (isinstance(value, str) or key == record.step_key or as_time(value))
        )
        keys -= {key for key in keys if find_step_key([key])}
        if not (records or skipped):
            return None
        has_steps = any(record.step is not None for record in records)
        by_name = next((record.step_key for record in records if record.step_key), None)
        better = None if self.step_key else axis.better_step_key(records, by_name)
        first_skipped = next(iter(skipped), None)
        return Start(keys, has_steps, first_skipped, by_name, better, axis.counters(records))


def has_steps(reader: Reader, file: BinaryIO) -> bool | None:
    """Whether the first rows have steps and other numbers; None while there are no rows."""
    records = first_records(reader, file)
    if not records:
        return None
    return any(
        record.step is not None and sum(not isinstance(v, str) for v in record.values.values()) > 1
        for record in records
    )


def select_logs(
    trial: Trial, paths: Sequence[str], is_log: Callable[[BinaryIO], bool | None]
) -> list[str]:
    """The files that are logs by name or by content, without the copies in checkpoints."""
    return [
        path
        for path in paths
        if not names.is_in_checkpoint(path)
        and (
            (names.is_named_as_log(path) and trial.files[path].size > 0)
            or cached_by_stat(trial.directory / path, trial.files[path], is_log)
        )
    ]
