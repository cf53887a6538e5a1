"""Writes to a run, and sorts out what the server refuses so that the rest gets through."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from syncd.errors import TrackerError
from syncd.metrics import RowRefusedError
from syncd_mlflow.api import (
    Api,
    InternalError,
    InvalidError,
    MissingError,
    Point,
    RunData,
    UnclearError,
)
from syncd_mlflow.names import ATTEMPT, KEY, ROW, distinct_name, may_collide

Pair = tuple[str, str]

_OURS = (ATTEMPT, ROW)
POINTS_PER_REQUEST = 1000
_PAIRS_PER_REQUEST = 25  # of at most 5,000 characters, to stay below a megabyte


class Writer:
    def __init__(self, api: Api, data: RunData, refresh: Callable[[], None]) -> None:
        """`refresh` calls `see`, or raises if the run is gone."""
        self._api = api
        self._id = data.id
        self._refresh = refresh
        self._names: dict[str, set[str]] = {"metric": set(), "param": set(), "tag": set()}
        self._refused_pairs: dict[tuple[str, Pair], str] = {}
        self._refused_keys: dict[str, str] = {}
        self.see(data)

    def see(self, data: RunData) -> None:
        self._key = data.tags.get(KEY, "")
        for kind, names in (("metric", data.latest), ("param", data.params), ("tag", data.tags)):
            self._names[kind].update(names)

    def name(self, kind: str, name: str) -> str:
        """The name on this run. The run itself tells, so every node gives the same answer."""
        names = self._names[kind]
        if name not in names and (other := distinct_name(name)) in names:
            return other
        return name

    def has_metric(self, name: str) -> bool:
        return name in self._names["metric"]

    def log(
        self, points: Sequence[Point] = (), params: Sequence[Pair] = (), tags: Sequence[Pair] = ()
    ) -> None:
        """All or an error."""
        try:
            self._api.log(self._id, points, params, tags)
        except (InvalidError, MissingError):
            self._refresh()  # a deleted run is refused with the same code as bad data
            raise
        self._names["metric"].update(point.key for point in points)
        self._names["param"].update(name for name, _ in params)
        self._names["tag"].update(name for name, _ in tags)

    def log_pairs(self, kind: Literal["param", "tag"], pairs: Sequence[Pair]) -> dict[str, str]:
        """Returns the names of those that the server refuses, each with its cause."""

        def write(some: Sequence[Pair]) -> None:
            self.log(params=some) if kind == "param" else self.log(tags=some)

        def write_alone(name: str, value: str) -> None:
            if refusal := self._offer(kind, name, lambda name: write([(name, value)])):
                refused[kind, (name, value)] = refusal.problem

        refused = self._refused_pairs
        new = [pair for pair in pairs if (kind, pair) not in refused]
        for start in range(0, len(new), _PAIRS_PER_REQUEST):
            some = new[start : start + _PAIRS_PER_REQUEST]
            try:
                write(some)
            except (InvalidError, UnclearError):
                for pair in some:
                    write_alone(*pair)
                if all((kind, pair) in refused for pair in some):  # a quota, so spare the rest
                    rest = ((kind, pair) for pair in new[start + len(some) :])
                    refused.update(dict.fromkeys(rest, refused[kind, some[-1]]))
                    break
        return {pair[0]: refused[kind, pair] for pair in pairs if (kind, pair) in refused}

    def log_rows(
        self, rows: Sequence[Sequence[Point]], omit: Callable[[int, Mapping[Point, str]], None]
    ) -> int:
        """Log as many whole rows as one request holds, and tell how many those were.

        A row ends with syncd's own points, which vouch for it. Before they are logged, `omit`
        hears of a position at which values were refused. It may not hear of later ones.
        """
        batch: list[list[Point]] = []
        size, names = 0, set(self._names["metric"])
        for row in rows:
            points = self._wanted(row)
            size += len(points)
            # The file store keeps half of a failed batch, and would get that half again.
            if _colliding(points, names) or (batch and size > POINTS_PER_REQUEST):
                break
            batch.append(points)
        while batch:
            try:
                self._log_points([point for points in batch for point in points])
            except (InvalidError, UnclearError) as error:
                self._raise_if_outage(error)
                batch = batch[: len(batch) // 2]
            else:
                return len(batch)
        self._log_in_parts(self._wanted(rows[0]), omit)
        return 1

    def _wanted(self, row: Sequence[Point]) -> list[Point]:
        kept = [point for point in row if point.key not in self._refused_keys]
        if all(point.key in _OURS for point in kept):
            kept = list(row)  # so that the whole row counts as refused, and is offered again
        return [point._replace(key=self.name("metric", point.key)) for point in kept]

    def _log_points(self, points: Sequence[Point]) -> None:
        # Only a row too wide for one request takes several. Its id comes last.
        for start in range(0, len(points), POINTS_PER_REQUEST):
            self.log(points[start : start + POINTS_PER_REQUEST])

    def log_values(self, values: Sequence[Point]) -> dict[Point, str]:
        """Log what the server takes of one row. Returns the rest, each with its cause."""
        keys = self._refused_keys
        known = {point: keys[point.key] for point in values if point.key in keys}
        refused = self._offer_values([point for point in values if point not in known])
        self._remember(refused)
        return known | refused

    def _log_in_parts(
        self, row: Sequence[Point], omit: Callable[[int, Mapping[Point, str]], None]
    ) -> None:
        values = [point for point in row if point.key not in _OURS]
        refused = self._offer_values(values)
        if refused and len(refused) == len(values):
            raise RowRefusedError(next(iter(refused.values())))
        if refused:
            omit(row[-1].step, refused)
        try:
            self.log([point for point in row if point.key in _OURS])
        except InvalidError as error:
            raise RowRefusedError(error.problem) from error
        self._remember(refused)

    def _remember(self, refused: Mapping[Point, str]) -> None:
        for point, cause in refused.items():
            if not self.has_metric(point.key) and math.isfinite(point.value):
                self._refused_keys[point.key] = cause  # it is the key, so spare the later rows

    def _offer_values(self, values: Sequence[Point]) -> dict[Point, str]:
        doubtful = _colliding(values, set(self._names["metric"]))
        refused = self._sift([point for point in values if point.key not in doubtful])
        for point in values:
            if point.key in doubtful:
                refused |= self._offer_point(point)
        return refused

    def _sift(self, points: Sequence[Point]) -> dict[Point, str]:
        """Log what the server takes. Returns the rest, each with its cause."""
        if len(points) == 1:
            return self._offer_point(points[0])
        try:
            self._log_points(points)
        except (InvalidError, UnclearError) as error:
            self._raise_if_outage(error)
            half = len(points) // 2
            return self._sift(points[:half]) | self._sift(points[half:])
        return {}

    def _offer_point(self, point: Point) -> dict[Point, str]:
        refusal = self._offer("metric", point.key, lambda key: self.log([point._replace(key=key)]))
        if isinstance(refusal, InternalError):  # it may pass, and a value set aside is lost
            raise TrackerError(refusal.problem) from refusal
        return {point: refusal.problem} if refusal else {}

    def _offer(self, kind: str, name: str, write: Callable[[str], None]) -> TrackerError | None:
        """Write one item, under another name if its own collides. Returns the refusal, if any."""
        refusal, names = self._refusal(write, name), self._names[kind]
        if refusal and name not in names and may_collide(name, names):
            return self._refusal(write, distinct_name(name))
        return refusal

    def _refusal(self, write: Callable[[str], None], name: str) -> TrackerError | None:
        for is_last in (False, True):
            try:
                write(name)
            except InvalidError as error:
                return error
            except UnclearError as error:
                self._raise_if_outage(error)
                if is_last:
                    return error
            else:
                break
        return None

    def _raise_if_outage(self, error: TrackerError) -> None:
        """A server that refuses even a write that it has taken before is refusing no item."""
        if isinstance(error, UnclearError):
            try:
                self._api.log(self._id, tags=[(KEY, self._key)])
            except TrackerError:
                raise TrackerError(error.problem) from error


def _colliding(points: Sequence[Point], names: set[str]) -> set[str]:
    """The new keys that some servers cannot keep beside `names`. Adds all keys to `names`."""
    found = set()
    for point in points:
        if point.key not in names:
            if may_collide(point.key, names):
                found.add(point.key)
            names.add(point.key)
    return found
