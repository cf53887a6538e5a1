"""JSON Lines: one object a line."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from syncd.capture.logs import reader_of
from syncd.capture.trial import Trial
from syncd.metrics.readers import names, sampling
from syncd.metrics.readers.lines import LineReader, Place
from syncd.metrics.readers.protocol import Record, Skipped
from syncd.metrics.readers.values import (
    BrokenRecordError,
    as_step,
    find_step_key,
    flatten,
    make_record,
    parse_object,
)

_FIRST_KEY = re.compile(r'\{"[^"]{1,200}"')


class JsonLinesReader(LineReader[Place]):
    rank = 20
    place_type = Place

    def claims(self, path: str) -> bool:
        return reader_of(names.file_name(path)) == "jsonl"

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        return sampling.select_logs(trial, paths, _is_log)

    def parse(self, line: str, place: Place, step_key: str | None) -> Iterator[Record | Skipped]:
        try:
            row = parse_object(line)
        except BrokenRecordError:
            row = _after_torn_row(line)
            if not row:
                raise
            yield Skipped(place.line, "it was cut short; the row that follows on it was read")
        record = self.record(row, place, step_key)
        if record.values:
            yield record

    def record(self, row: dict[str, Any], place: Place, step_key: str | None) -> Record:
        values = flatten(row)
        # The first choice stands for the whole file: one axis must not mix steps and epochs.
        if place.step_key is None:
            place.step_key = find_step_key(k for k, v in values.items() if as_step(v) is not None)
        return make_record(values, step_key or place.step_key)


def _after_torn_row(line: str) -> dict[str, Any]:
    """A trainer killed mid-line appends its next row to the stump. Both start with the same key."""
    opening = _FIRST_KEY.match(line)
    start = line.rfind(opening[0]) if opening else 0
    try:
        return parse_object(line[start:]) if start > 0 else {}
    except BrokenRecordError:
        return {}


def _is_log(file: BinaryIO) -> bool | None:
    return sampling.has_steps(JsonLinesReader(), file)
