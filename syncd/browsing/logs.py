"""One metric's values in the logs that a store holds."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from syncd.base import paths
from syncd.errors import StoreError, SyncdError
from syncd.metrics.readers import Catalog, Reader, ReadRequest, Record, Source, names
from syncd.metrics.readers.lines import Place
from syncd.metrics.readers.ray import RayReader
from syncd.metrics.readers.values import find_step_key, flatten, make_record
from syncd.store import Content, File, Snapshot

log = logging.getLogger(__name__)

_RAY_CHECKPOINT = "checkpoint_dir_name"
_RAY_TRAIN_STATE = "checkpoint_manager_snapshot.json"


class Point(NamedTuple):
    step: int | None
    epoch: float | None

    value: float | None
    """None for NaN and infinity."""

    checkpoint: str | None
    """The checkpoint that Ray saved with this row."""


@dataclass(slots=True)
class Series:
    """What one version of a log says."""

    points: list[Point] = field(default_factory=list)

    epochs: dict[int | None, float] = field(default_factory=dict)
    """By step, from all rows: event files have the epoch in a row of its own."""

    last_step: int = 0
    counts_epochs: bool = False


class Logs:
    """Reads each version of a log once."""

    def __init__(self, metric: str, catalog: Catalog) -> None:
        self.metric = metric
        self.keys: set[str] = set()
        """The names of all numbers that were seen."""

        self._catalog = catalog
        self._series: dict[tuple[str, Content], Series] = {}
        self._found: dict[tuple[int, str], dict[str, File]] = {}

    def of_trial(self, trial: str, then: Snapshot, now: Snapshot) -> dict[str, Series]:
        """The logs that `then` had, by path under the trial, with the rows added up to `now`.

        Trainers flush late, so later rows count. Those of a log that was begun anew do not.
        """
        earlier, later = self._files(then, trial), self._files(now, trial)
        logs = {}
        for path in sorted(earlier | later, key=lambda p: (self._catalog.reader(p).rank, p)):
            if path in later:
                logs[path] = self.read(now, trial, path)
            if path in earlier and not _plainly_extends(later.get(path), earlier[path]):
                old = self.read(then, trial, path)
                if path not in later or logs[path].points[: len(old.points)] != old.points:
                    logs[path] = old
        return logs

    def read(self, snapshot: Snapshot, top: str, path: str) -> Series:
        """`top` is the directory that `path` is under."""
        stored = f"{top}/{path}".lstrip("/")
        if not isinstance(entry := snapshot.lookup(stored), File):
            return Series()
        if (path, entry.content) not in self._series:
            series, source = Series(), Source(path, names.prefix(path))
            apart = Source(path, f"{source.prefix}{names.subject(path)}/")
            try:
                with snapshot.open(stored) as file:
                    for record in _records(self._reader(path), file, path):
                        # Trackers show "critic/loss" if a log beside critic.csv has a loss too.
                        is_meant = any(apart.prefix + key == self.metric for key in record.values)
                        named = apart if is_meant else source
                        self._add(series, self._catalog.tidy(record, named), named.prefix)
            except StoreError:
                raise
            except SyncdError as error:
                log.warning("going on without %s: %s", stored, error.problem)
                series = Series()
            self._series[path, entry.content] = series
        return self._series[path, entry.content]

    def of_ray_train(self, snapshot: Snapshot, directory: str) -> Series:
        """Ray Train writes no log, and keeps each checkpoint's row in its state."""
        series, path = Series(), f"{directory}/{_RAY_TRAIN_STATE}".lstrip("/")
        if isinstance(snapshot.lookup(path), File):
            with snapshot.open(path) as file, suppress(ValueError, LookupError, TypeError):
                for result in json.load(file)["checkpoint_results"]:
                    row = {**result["metrics"], _RAY_CHECKPOINT: result[_RAY_CHECKPOINT]}
                    self._add(series, make_record(flatten(row), find_step_key(row)), "")
        return series

    def _reader(self, path: str) -> Reader:
        reader = self._catalog.reader(path)
        return _RayReaderWithCheckpoints() if isinstance(reader, RayReader) else reader

    def _add(self, series: Series, record: Record, prefix: str) -> None:
        numbers = {k: v for k, v in record.values.items() if isinstance(v, int | float)}
        self.keys.update(numbers)
        epoch = numbers.get(f"{prefix}epoch", numbers.get("epoch"))
        if epoch is not None:
            series.epochs[record.step] = epoch
        series.last_step = max(series.last_step, record.step or 0)
        series.counts_epochs |= "epoch" in (record.step_key or "").lower()
        if (value := numbers.get(self.metric)) is not None:
            name = record.values.get(prefix + _RAY_CHECKPOINT)
            finite = value if math.isfinite(value) else None
            series.points.append(Point(record.step, epoch, finite, str(name) if name else None))

    def _files(self, snapshot: Snapshot, trial: str) -> dict[str, File]:
        """Without the copies in checkpoints, and the logs of trials nested in this one."""
        if (snapshot.id, trial) not in self._found:
            record = snapshot.trial(trial)
            apart = {*snapshot.trials(below=trial), *(record.checkpoints if record else ())}
            apart.discard(trial)
            self._found[snapshot.id, trial] = {
                inner: entry
                for path, entry in snapshot.walk(trial)
                if isinstance(entry, File)
                and self._catalog.is_metrics(inner := path[len(trial) :].lstrip("/"))
                and apart.isdisjoint(paths.ancestors(path))
            }
        return self._found[snapshot.id, trial]


class _RayReaderWithCheckpoints(RayReader):
    def record(self, row: dict[str, Any], place: Place, step_key: str | None) -> Record:
        record = super().record(row, place, step_key)
        if not isinstance(name := row.get(_RAY_CHECKPOINT), str):
            return record
        return dataclasses.replace(record, values={**record.values, _RAY_CHECKPOINT: name})


def _records(reader: Reader, file: BinaryIO, path: str) -> Iterator[Record]:
    request, has_steps = ReadRequest(path, closed=True), False
    while (batch := reader.read(file, request)).offset != request.offset:
        has_steps = has_steps or any(record.step is not None for record in batch.records)
        if batch.records and not has_steps:
            return  # a table of data, which may be huge
        yield from batch.records
        request = ReadRequest(path, batch.offset, batch.memo, closed=True)


def _plainly_extends(later: File | None, earlier: File) -> bool:
    start = [extent.hash for extent in earlier.content.extents]
    return later is not None and [e.hash for e in later.content.extents[: len(start)]] == start
