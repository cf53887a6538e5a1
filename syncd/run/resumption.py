"""Notices a trainer that was given a checkpoint, and started over all the same."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator
from typing import NamedTuple

from syncd.base.paths import join, name_of
from syncd.base.threads import spawn
from syncd.base.timing import Backoff
from syncd.capture.checkpoints.names import without_numbers
from syncd.capture.root import VanishedError
from syncd.capture.scanner import Scanner
from syncd.capture.view import TrialView
from syncd.config.settings import Settings
from syncd.errors import SyncdError
from syncd.metrics.readers import Catalog, ReadRequest, Record, Source

log = logging.getLogger(__name__)

_LOOKS = Backoff(1, 30)
_SECONDS_FOR_A_LAST_LOOK = 0.5


class ResumePoint(NamedTuple):
    path: str
    trial: str
    step: int | None

    target: str
    """What `SYNCD_RESUME_FROM` names."""


class ResumeCheck:
    """Make it before the command starts. Of each log it reads the start, and what is added."""

    def __init__(
        self, settings: Settings, scanner: Scanner, catalog: Catalog, point: ResumePoint
    ) -> None:
        self._settings, self._scanner, self._catalog = settings, scanner, catalog
        self._point = point
        view = scanner.views[point.trial]
        self._checkpoints = self._saves_in(view)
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
        watcher = spawn("resume-check", self._watch, is_over)
        try:
            yield
        finally:
            is_over.set()
            watcher.join(_SECONDS_FOR_A_LAST_LOOK)

    def _watch(self, is_over: threading.Event) -> None:
        looks, verdict, is_last = itertools.count(1), None, False
        while verdict is None and not is_last:
            is_last = is_over.wait(_LOOKS.pause(next(looks)))
            verdict = self._has_started_over()
        if verdict:
            log.warning(
                "THE TRAINER HAS STARTED OVER, though %s is there to resume from; "
                "have it load the checkpoint at $SYNCD_RESUME_FROM",
                self._point.path,
            )

    def _has_started_over(self) -> bool | None:
        """None while the trainer has written nothing that tells."""
        self._scanner.scan(all_logs=True)
        if not (view := self._scanner.views.get(self._point.trial)):
            return None
        if any(self._is_a_beginning(source, row) for source, row in self._first_new_rows(view)):
            return True
        saved = [step for _, step, _ in self._saves_in(view) - self._checkpoints]
        return min(saved) < (self._point.step or 0) if saved else None

    def _saves_in(self, view: TrialView) -> set[tuple[str, int, int]]:
        """The path, step and time of those that are named like the one to resume from."""
        pattern = without_numbers(name_of(self._point.path))
        alike = (i for i in view.checkpoints() if without_numbers(name_of(i.path)) == pattern)
        return {(item.path, item.step or 0, item.stamp.mtime_ns) for item in alike if item.size}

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
        trial = view.as_trial(self._settings.root, self._settings.trial)
        sources = self._catalog.sources(trial, None)
        files = sources.files if sources else ()
        return [(s, trial.files[s.path].size) for s in files if s.path in trial.files]

    def _first_row(
        self, view: TrialView, source: Source, offset: int = 0, memo: bytes = b""
    ) -> tuple[Record | None, bytes]:
        settings, reader = self._settings, self._catalog.reader(source.path)
        request = ReadRequest(source.path, offset, memo, settings.step_key)
        with (
            contextlib.suppress(OSError, VanishedError, SyncdError),  # the daemon reports these
            open(self._scanner.root.open(join(view.directory, source.path)), "rb") as file,
        ):
            file.seek(offset)
            batch = reader.read(file, request)
            return next((row for row in batch.records if row.step is not None), None), batch.memo
        return None, b""
