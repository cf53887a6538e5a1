"""How far trials have come, by the ends of their logs. The cost is that of no whole log."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from syncd.base import paths
from syncd.base.parallel import run_all
from syncd.browsing.keys import key_shown_as
from syncd.browsing.logs import read_records
from syncd.config.units import KIB, MIB
from syncd.errors import StoreError, SyncdError
from syncd.metrics.readers import Catalog, ReadRequest, Record, axis, names
from syncd.metrics.readers.csv import CsvReader
from syncd.metrics.readers.huggingface import STATE_FILE
from syncd.metrics.readers.jsonl import JsonLinesReader
from syncd.metrics.readers.tensorboard import TensorBoardReader
from syncd.store import Directory, File, Snapshot, packs
from syncd.store.entries import Extent

CURVE_POINTS = 12

# What all the logs of one call share, and the least and the most that one gets.
_BYTES, _LEAST_BYTES, _MOST_BYTES = 512 * KIB, 512, 128 * KIB
_PIECES, _MOST_PIECES = 400, 24
_ENOUGH_BYTES = 2 * KIB
_HEADER_BYTES, _HEADER_LINES = 64 * KIB, 5
_LOGS_TRIED = 3
_SECONDS_OF_ONE_ATTEMPT = 300
_LOSS = re.compile("loss", re.IGNORECASE)
_REWARD = re.compile("reward|return|rew_mean", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(e?val(id)?(ation)?|test)(?![a-z])", re.IGNORECASE)


class Log(NamedTuple):
    path: str
    """Under its trial."""

    file: File


@dataclass(frozen=True, slots=True)
class Progress:
    step: int | None = None
    counts_epochs: bool = False

    time: float | None = None
    """When the log was last written, by its node's clock."""

    metric: str | None = None

    curve: tuple[float | None, ...] = ()
    """Means of the last rows, and at the end the very last value. None is NaN or infinity."""


def logs_of(snapshot: Snapshot, trial: str, apart: Collection[str], catalog: Catalog) -> list[Log]:
    """The likeliest to have the newest step first. `apart` are checkpoints and other trials."""
    found, unlisted = [], [""]
    while unlisted:
        folder = unlisted.pop()
        for name, entry in snapshot.list(paths.join(trial, folder)).items():
            inner = paths.join(folder, name)
            if isinstance(entry, Directory) and paths.join(trial, inner) not in apart:
                unlisted.append(inner)
            elif isinstance(entry, File) and entry.size and catalog.is_metrics(inner):
                found.append(Log(inner, entry))
    lately = max((log.file.mtime_ns for log in found), default=0) - _SECONDS_OF_ONE_ATTEMPT * 10**9

    def place(log: Log) -> tuple[bool, bool, int, int]:
        is_old, is_aside = log.file.mtime_ns < lately, bool(names.prefix(log.path))
        return is_old, is_aside, catalog.reader(log.path).rank, -log.file.mtime_ns

    return sorted(found, key=place)


class ProgressReader:
    """For one store. It reads no version of a log twice in a row."""

    def __init__(self, catalog: Catalog, metric: str | None = None) -> None:
        self._catalog, self._metric = catalog, metric
        self._known: dict[Log, Progress] = {}

    def read(
        self, snapshot: Snapshot, logs: Mapping[str, Sequence[Log]], among: int
    ) -> dict[str, Progress]:
        """By trial. These are some of `among` trials, which share one budget."""
        earlier, self._known = self._known, {}
        found = dict.fromkeys(logs, Progress())
        for turn in range(_LOGS_TRIED):
            wanted = {
                trial: of_trial[turn]
                for trial, of_trial in logs.items()
                if turn < len(of_trial) and not found[trial].curve
            }
            self._known |= {log: earlier[log] for log in wanted.values() if log in earlier}
            self._known |= self._read(snapshot, {*wanted.values()} - self._known.keys(), among)
            for trial, log in wanted.items():
                first, new = found[trial], self._known[log]
                if first.step is None:
                    found[trial] = new
                elif new.curve:
                    found[trial] = Progress(
                        first.step, first.counts_epochs, first.time, new.metric, new.curve
                    )
        return found

    def _read(self, snapshot: Snapshot, logs: Collection[Log], among: int) -> dict[Log, Progress]:
        size = min(max(_BYTES // among, _LEAST_BYTES), _MOST_BYTES)
        pieces = min(max(_PIECES // among, 1), _MOST_PIECES)
        ends = {log: _last_extents(log.file, size, pieces) for log in logs}
        wanted = {extent for end in ends.values() for extent in end}
        wanted |= {log.file.content.extents[0] for log in logs if self._needs_its_start(log)}
        fetched = _fetch(snapshot, wanted)
        found = {}
        for log, end in ends.items():
            start = fetched[log.file.content.extents[0]][0] if self._needs_its_start(log) else b""
            tail = b"".join(fetched[extent][1] for extent in end)
            # One row of RLlib's is longer than the least that is read.
            rows = self._rows(log, start, tail[-size:])
            rows = rows or (self._rows(log, start, tail) if len(tail) > size else [])
            found[log] = _summarize(log, rows, self._metric)
        return found

    def _needs_its_start(self, log: Log) -> bool:
        """For a header, or whatever a plugin's format may have there."""
        return not isinstance(self._catalog.reader(log.path), JsonLinesReader | TensorBoardReader)

    def _rows(self, log: Log, start: bytes, tail: bytes) -> list[Record]:
        """Those of the tail, which is read as if it came right after the file's first records."""
        reader, request = self._catalog.reader(log.path), ReadRequest(log.path)
        try:
            if len(tail) < log.file.size:
                if isinstance(reader, CsvReader):
                    start = b"".join(start.splitlines(keepends=True)[:_HEADER_LINES])
                batch = reader.read(io.BytesIO(start), request)
                is_state = names.file_name(log.path) == STATE_FILE
                boundary = tail.find(b"{") if is_state else tail.find(b"\n") + 1
                if not start:  # the cut may be at a record's start, and these readers find out
                    boundary = 0
                tail = start[: batch.offset] + tail[boundary:]
                request = ReadRequest(log.path, batch.offset, batch.memo)
            return [*read_records(reader, io.BytesIO(tail), request)]
        except StoreError:
            raise
        except SyncdError:  # not a log after all
            return []


def _last_extents(file: File, size: int, most: int) -> list[Extent]:
    """Only the last may be large: a piece is read whole, since it is checked whole."""
    taken: list[Extent] = []
    for extent in reversed(file.content.extents[-most:]):
        so_far = sum(piece.size for piece in taken)
        if so_far >= size or (so_far >= _ENOUGH_BYTES and extent.size > MIB):
            break
        taken.append(extent)
    return taken[::-1]


def _fetch(snapshot: Snapshot, extents: Iterable[Extent]) -> dict[Extent, tuple[bytes, bytes]]:
    """The start and the end of each. Those of one commit come in one request."""
    pages = snapshot.table.pages

    def edges(group: list[Extent]) -> dict[Extent, tuple[bytes, bytes]]:
        read = packs.read_group(pages.backend, group)
        return {extent: (data[:_HEADER_BYTES], data[-_MOST_BYTES:]) for extent, data in read}

    groups = packs.group_reads(extents, pages.limits.chunk_size)
    fetched = run_all(edges, groups, pages.limits.concurrency)
    return {extent: pair for group in fetched for extent, pair in group.items()}


def _summarize(log: Log, rows: Sequence[Record], wanted: str | None) -> Progress:
    if not (last := next((row for row in reversed(rows) if row.step is not None), None)):
        return Progress()
    series: dict[str, list[float]] = defaultdict(list)
    prefix = names.prefix(log.path)
    for row in rows:
        for key, value in row.values.items():
            if isinstance(value, int | float) and key != row.step_key:
                series[prefix + key].append(value)
    metric = key_shown_as(wanted, series) if wanted else _main_metric(series)
    curve = _curve(series[metric]) if metric else ()
    counts_epochs = axis.counts_rounds(last.step_key or "")
    return Progress(last.step, counts_epochs, log.file.mtime_ns / 1e9, metric, curve)


def _main_metric(series: Mapping[str, Sequence[float]]) -> str | None:
    """The training loss if there is one, else another loss, else a reward."""
    keys = [*filter(_LOSS.search, series)] or [*filter(_REWARD.search, series)]
    return min(
        keys, key=lambda k: (bool(_HELD_OUT.search(k)), len(series[k]) < 2, len(k), k), default=None
    )


def _curve(values: Sequence[float]) -> tuple[float | None, ...]:
    earlier, parts = values[:-1], min(len(values), CURVE_POINTS) - 1
    spans = (
        earlier[len(earlier) * i // parts : len(earlier) * (i + 1) // parts] for i in range(parts)
    )
    means = [*(sum(span) / len(span) for span in spans), values[-1]]
    return tuple(mean if math.isfinite(mean) else None for mean in means)
