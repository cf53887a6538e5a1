"""Writes to a run, and sorts out what the server refuses so that the rest gets through."""

import math
from collections.abc import Callable, Collection, Sequence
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
from syncd_mlflow.names import KEY, distinct_name, may_collide

Pair = tuple[str, str]

_POINTS_PER_REQUEST = 1000
_PAIRS_PER_REQUEST = 25  # of at most 5,000 characters, to stay below a megabyte


class Writer:
    def __init__(self, api: Api, data: RunData, refresh: Callable[[], None]) -> None:
        """`refresh` calls `see`, or raises if the run is gone."""
        self.set_aside: dict[str, str] = {}
        self._api = api
        self._id = data.id
        self._refresh = refresh
        self._names: dict[str, set[str]] = {"metric": set(), "param": set(), "tag": set()}
        self._refused_pairs: set[tuple[str, Pair]] = set()
        self._refused_keys: set[str] = set()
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

    def log_pairs(self, kind: Literal["param", "tag"], pairs: Sequence[Pair]) -> None:
        def write(some: Sequence[Pair]) -> None:
            self.log(params=some) if kind == "param" else self.log(tags=some)

        def write_alone(name: str, value: str) -> None:
            if refusal := self._offer(kind, name, lambda name: write([(name, value)])):
                self._refused_pairs.add((kind, (name, value)))
                self.set_aside[f"the {kind} {name!r}"] = refusal.problem

        pairs = [pair for pair in pairs if (kind, pair) not in self._refused_pairs]
        for start in range(0, len(pairs), _PAIRS_PER_REQUEST):
            some = pairs[start : start + _PAIRS_PER_REQUEST]
            try:
                write(some)
            except (InvalidError, UnclearError):
                for pair in some:
                    write_alone(*pair)

    def log_rows(self, rows: Sequence[Sequence[Point]], ours: Collection[str]) -> int:
        """Log as many whole rows as one request holds, and tell how many those were.

        A row ends with the points named in `ours`, which vouch for it.
        """
        batch: list[list[Point]] = []
        size, names = 0, set(self._names["metric"])
        for row in rows:
            points = self._wanted(row, ours)
            size += len(points)
            # The file store keeps half of a failed batch, and would get that half again.
            if _colliding(points, names) or (batch and size > _POINTS_PER_REQUEST):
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
        self._log_in_parts(self._wanted(rows[0], ours), ours)
        return 1

    def _wanted(self, row: Sequence[Point], ours: Collection[str]) -> list[Point]:
        kept = [point for point in row if point.key not in self._refused_keys]
        if all(point.key in ours for point in kept):
            kept = list(row)  # so that the whole row counts as refused, and is offered again
        return [point._replace(key=self.name("metric", point.key)) for point in kept]

    def _log_points(self, points: Sequence[Point]) -> None:
        # Only a row too wide for one request takes several. Its id comes last.
        for start in range(0, len(points), _POINTS_PER_REQUEST):
            self.log(points[start : start + _POINTS_PER_REQUEST])

    def _log_in_parts(self, row: Sequence[Point], ours: Collection[str]) -> None:
        values = [point for point in row if point.key not in ours]
        doubtful = _colliding(values, set(self._names["metric"]))
        refused = self._sift([point for point in values if point.key not in doubtful])
        for point in values:
            if point.key in doubtful:
                refused |= self._offer_point(point)
        if refused and len(refused) == len(values):
            raise RowRefusedError(next(iter(refused.values())))
        try:
            self.log([point for point in row if point.key in ours])
        except InvalidError as error:
            raise RowRefusedError(error.problem) from error
        for point, cause in refused.items():
            self.set_aside[f"values of the metric {point.key!r}"] = cause
            if point.key not in self._names["metric"] and math.isfinite(point.value):
                self._refused_keys.add(point.key)  # it is the key, so spare the later rows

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
