"""Chooses the checkpoint to resume from, and notices a trainer that did not."""

import contextlib
import logging
import re
import stat
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from syncd.capture.kind import without_numbers
from syncd.capture.recognition import series_of
from syncd.capture.root import VanishedError, join, name_of
from syncd.capture.view import Role, TrialView
from syncd.daemon.components import Components
from syncd.errors import SyncdError
from syncd.metrics.readers import ReadRequest, Record, Source

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30.0
_SECONDS_FOR_A_LAST_LOOK = 0.5
_SAVED_TO_RESUME = re.compile(r"last|latest|checkpoint|ckpt|snapshot", re.IGNORECASE)


class ResumePoint(NamedTuple):
    path: str
    trial: str
    step: int | None
    saved_ns: int


def newest_checkpoint(parts: Components, without: Collection[str]) -> ResumePoint | None:
    """The highest step of the series saved last. An exported or best model is the last resort."""
    found = [
        point
        for view in parts.scanner.views.values()
        for point in _checkpoints(parts, view)
        if point.path not in without
    ]
    found.sort(key=lambda point: (point.step or 0, point.saved_ns))
    heads = {series_of(point.path): point for point in found}
    return max(
        heads.values(), key=lambda p: (is_to_resume(p.path, p.step), p.saved_ns), default=None
    )


def is_to_resume(path: str, step: int | None) -> bool:
    """Whether a checkpoint looks saved to go on from, and not exported or downloaded."""
    name = name_of(path)
    return "best" not in name and (step is not None or bool(_SAVED_TO_RESUME.search(name)))


def _checkpoints(parts: Components, view: TrialView) -> Iterator[ResumePoint]:
    for item in view.items():
        if item.role is Role.CHECKPOINT and item.size:
            step = parts.capturer.kinds.step(item.kind, item.path)
            saved = max(s.mtime_ns for s in item.stamps.values() if stat.S_ISREG(s.mode))
            yield ResumePoint(item.path, view.directory, step, saved)


class ResumeCheck:
    """Make it before the command starts. Of each log it reads the start, and what is added."""

    def __init__(self, parts: Components, point: ResumePoint) -> None:
        self._components = parts
        self._point = point
        view = parts.scanner.views[point.trial]
        self._checkpoints = set(_checkpoints(parts, view))
        self._beginnings: list[tuple[str, Record]] = []
        self._ends: dict[str, tuple[int, bytes]] = {}
        for source, size in self._sources(view):
            first, memo = self._first_row(view, source)
            if first:
                self._beginnings.append((source.prefix, first))
                self._ends[source.path] = size, memo

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Says so in the log if the trainer starts over while the block runs."""
        is_over = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(is_over,), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join(_SECONDS_FOR_A_LAST_LOOK)

    def _watch(self, is_over: threading.Event) -> None:
        pause, verdict, is_last = 1.0, None, False
        while verdict is None and not is_last:
            is_last = is_over.wait(pause)
            verdict = self._has_started_over()
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        if verdict:
            log.warning(
                "THE TRAINER HAS STARTED OVER, though %s is there to resume from; "
                "have it load the checkpoint at $SYNCD_RESUME_FROM",
                self._point.path,
            )

    def _has_started_over(self) -> bool | None:
        """None while the trainer has written nothing that tells."""
        self._components.scanner.scan(all_logs=True)
        if not (view := self._components.scanner.views.get(self._point.trial)):
            return None
        if any(self._is_a_beginning(source, row) for source, row in self._first_new_rows(view)):
            return True
        name, step = without_numbers(name_of(self._point.path)), self._point.step or 0
        saved = [
            point.step or 0
            for point in set(_checkpoints(self._components, view)) - self._checkpoints
            if without_numbers(name_of(point.path)) == name
        ]
        return min(saved) < step if saved else None

    def _first_new_rows(self, view: TrialView) -> Iterator[tuple[Source, Record]]:
        for source, size in self._sources(view):
            row, _ = self._first_row(view, source)
            if (source.prefix, row) in self._beginnings:  # the old log, or a copy of it
                end, memo = self._ends.get(source.path, (size, b""))
                row = self._first_row(view, source, end, memo)[0] if size > end else None
            if row:
                yield source, row

    def _is_a_beginning(self, source: Source, row: Record) -> bool:
        step = row.step or 0
        return step < (2 if self._point.step is None else self._point.step) and any(
            (prefix, first.step_key) == (source.prefix, row.step_key) and step <= (first.step or 0)
            for prefix, first in self._beginnings
        )

    def _sources(self, view: TrialView) -> list[tuple[Source, int]]:
        trial = view.as_trial(self._components.settings.root, self._components.settings.trial)
        sources = self._components.catalog.sources(trial, None)
        return [(s, trial.files[s.path].size) for s in sources.files] if sources else []

    def _first_row(
        self, view: TrialView, source: Source, offset: int = 0, memo: bytes = b""
    ) -> tuple[Record | None, bytes]:
        settings, reader = self._components.settings, self._components.catalog.reader(source.path)
        request = ReadRequest(source.path, offset, memo, settings.step_key)
        with (
            contextlib.suppress(OSError, VanishedError, SyncdError),  # the daemon reports these
            open(
                self._components.scanner.root.open(join(view.directory, source.path)), "rb"
            ) as file,
        ):
            file.seek(offset)
            batch = reader.read(file, request)
            return next((row for row in batch.records if row.step is not None), None), batch.memo
        return None, b""
