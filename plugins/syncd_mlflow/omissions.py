"""The values that the server has refused of rows that it has otherwise taken.

A tag on the run records them, so that every later start, on any node, reports and offers them.
"""

from collections.abc import Mapping, Sequence

import msgspec

from syncd_mlflow.api import Api, Point, RunData
from syncd_mlflow.names import INCOMPLETE, ROW, UNSET
from syncd_mlflow.writer import Writer

_MOST_KEYS = 12  # of 250 characters, which fit in a tag beside the cause
_ROWS_AT_ONCE = 1000


class _Record(msgspec.Struct, frozen=True):
    start: int
    """The position of the first row that lacks a value."""

    keys: frozenset[str] | None
    """None for too many to list."""

    cause: str

    def __or__(self, other: "_Record | None") -> "_Record":
        other = other or self
        keys = self.keys and other.keys and self.keys | other.keys
        keys = keys if keys and len(keys) <= _MOST_KEYS else None
        return _Record(min(self.start, other.start), keys, self.cause)


class Omissions:
    def __init__(self, api: Api, data: RunData, writer: Writer) -> None:
        self._api = api
        self._id = data.id
        self._writer = writer
        try:
            earlier = msgspec.json.decode(data.tags.get(INCOMPLETE, ""), type=_Record)
        except msgspec.DecodeError:
            earlier = None
        self._recorded = self._earlier = earlier
        self._lasting: _Record | None = None  # what has been refused since the run was opened
        marks = api.history(data.id, ROW) if earlier else ()
        self._marks = [mark for mark in marks if earlier and mark.step >= earlier.start]
        self._stored: dict[str, set[tuple[int, int]]] = {}

    @property
    def incomplete(self) -> list[int]:
        return [int(mark.value) for mark in self._marks[:_ROWS_AT_ONCE]]

    @property
    def set_aside(self) -> dict[str, str]:
        if not (record := self._recorded):
            return {}
        parts = [f"the metric {key!r}" for key in sorted(record.keys or ())] or ["many metrics"]
        return {f"values of {part}": record.cause for part in parts}

    def add(self, position: int, refused: Mapping[Point, str]) -> None:
        """Call it before the row is vouched for."""
        keys = frozenset(point.key for point in refused)
        self._lasting = _Record(position, keys, next(iter(refused.values()))) | self._lasting
        self._record()

    def mend(self, rows: Mapping[int, Sequence[Point]]) -> None:
        """Offer what is missing of the next rows. `rows` has the values of those that are known."""
        if not (earlier := self._earlier):
            return
        for mark in self._marks[:_ROWS_AT_ONCE]:
            if (row := rows.get(int(mark.value))) is None:
                self._lasting = earlier | self._lasting  # another node may have that row
                continue
            points = (point._replace(timestamp=mark.timestamp) for point in row)
            missing = [named for point in points if (named := self._if_missing(point, earlier))]
            if missing and (refused := self._writer.log_values(missing)):
                self.add(mark.step, refused)
        del self._marks[:_ROWS_AT_ONCE]
        if not self._marks:
            self._earlier, self._stored = None, {}
            self._record()

    def _if_missing(self, point: Point, earlier: _Record) -> Point | None:
        """Under its name on the run. The file store would keep a second copy of one that it has."""
        names = (point.key, self._writer.name("metric", point.key))
        if earlier.keys and earlier.keys.isdisjoint(names):
            return None
        point = point._replace(key=names[1])
        if point.key not in self._stored:
            is_known = self._writer.has_metric(point.key)
            history = self._api.history(self._id, point.key) if is_known else ()
            self._stored[point.key] = {(each.timestamp, each.step) for each in history}
        return None if (point.timestamp, point.step) in self._stored[point.key] else point

    def _record(self) -> None:
        record = self._earlier | self._lasting if self._earlier else self._lasting
        if record != self._recorded:
            text = msgspec.json.encode(record).decode() if record else UNSET
            self._writer.log_pairs("tag", [(INCOMPLETE, text)])
            self._recorded = record
