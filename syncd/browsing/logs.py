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
from syncd.browsing.keys import distance_of, key_shown_as
from syncd.errors import StoreError, SyncdError
from syncd.metrics.readers import Catalog, Reader, ReadRequest, Record, Source, axis, names
from syncd.metrics.readers.csv import CsvReader
from syncd.metrics.readers.history import HistoryReader
from syncd.metrics.readers.jsonl import JsonLinesReader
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

    by_key: dict[str, list[Point]] = field(default_factory=dict)
    """Of each key that may be the metric. `points` are those of the likeliest."""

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
        # One log's `loss` is not the `train/loss` that another has under that very name.
        meant = key_shown_as(self.metric, {key for each in logs.values() for key in each.by_key})
        return {p: each for p, each in logs.items() if meant in each.by_key or not each.by_key}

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
                    for record in read_records(self._reader(path), file, ReadRequest(path)):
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
        reader = HistoryReader() if self._is_history(path) else self._catalog.reader(path)
        return _RayReaderWithCheckpoints() if isinstance(reader, RayReader) else reader

    def _is_history(self, path: str) -> bool:
        """Whether it may be one JSON document with all rows, which only its content would prove."""
        is_own = not (names.is_tracker_copy(path) or names.is_named_as_examples(path))
        return is_own and HistoryReader().claims(path) and not self._catalog.is_metrics(path)

    def _add(self, series: Series, record: Record, prefix: str) -> None:
        numbers = {k: v for k, v in record.values.items() if isinstance(v, int | float)}
        self.keys.update(numbers)
        epoch = numbers.get(f"{prefix}epoch", numbers.get("epoch"))
        if epoch is not None:
            series.epochs[record.step] = epoch
        series.last_step = max(series.last_step, record.step or 0)
        series.counts_epochs |= "epoch" in (record.step_key or "").lower()
        for key in (key for key in numbers if distance_of(key, self.metric) is not None):
            if key not in series.by_key:
                series.by_key[key] = []
                series.points = series.by_key.get(
                    key_shown_as(self.metric, series.by_key) or "", []
                )
            name = record.values.get(prefix + _RAY_CHECKPOINT)
            finite = numbers[key] if math.isfinite(numbers[key]) else None
            series.by_key[key].append(
                Point(record.step, epoch, finite, str(name) if name else None)
            )

    def _files(self, snapshot: Snapshot, trial: str) -> dict[str, File]:
        """Without the copies in checkpoints, and the logs of trials nested in this one."""
        if (snapshot.id, trial) not in self._found:
            record = snapshot.trial(trial)
            apart = {*snapshot.trials(below=trial), *(record.checkpoints if record else ())}
            apart.discard(trial)
            files = {
                path[len(trial) :].lstrip("/"): entry
                for path, entry in snapshot.walk(trial)
                if isinstance(entry, File) and apart.isdisjoint(paths.ancestors(path))
            }
            logs = [*filter(self._catalog.is_metrics, files)] or filter(self._is_history, files)
            self._found[snapshot.id, trial] = {path: files[path] for path in logs}
        return self._found[snapshot.id, trial]


class _RayReaderWithCheckpoints(RayReader):
    def record(self, row: dict[str, Any], place: Place, step_key: str | None) -> Record:
        record = super().record(row, place, step_key)
        if not isinstance(name := row.get(_RAY_CHECKPOINT), str):
            return record
        return dataclasses.replace(record, values={**record.values, _RAY_CHECKPOINT: name})


def read_records(reader: Reader, file: BinaryIO, request: ReadRequest) -> Iterator[Record]:
    """To the end of a file that no one writes, with the steps that a tracker would get."""
    request, has_steps = dataclasses.replace(request, closed=True), False
    while True:
        file.seek(request.offset)
        if (batch := reader.read(file, request)).offset == request.offset:
            return
        if not (has_steps or request.step_key) and type(reader) in (CsvReader, JsonLinesReader):
            better = axis.better_step_key(batch.records, batch.step_key)
            if better not in (None, axis.ROW_NUMBER):
                request = dataclasses.replace(request, step_key=better)
                continue
        has_steps = has_steps or any(record.step is not None for record in batch.records)
        if batch.records and not has_steps:
            return  # a table of data, which may be huge
        yield from batch.records
        request = dataclasses.replace(request, offset=batch.offset, memo=batch.memo)


def _plainly_extends(later: File | None, earlier: File) -> bool:
    start = [extent.hash for extent in earlier.content.extents]
    return later is not None and [e.hash for e in later.content.extents[: len(start)]] == start
