"""Keeps the report in the state directory true, and does next to nothing while nothing changes."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from syncd.base.records import write_record
from syncd.base.threads import spawn
from syncd.daemon.reporting.builder import ReportBuilder
from syncd.daemon.reporting.health import Health
from syncd.daemon.reporting.history import TrialHistory
from syncd.daemon.reporting.report import REPORT_FILE, Report
from syncd.errors import SyncdError
from syncd.snapshotter import SnapshotPipeline

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_BUSY_SHARE_OF_A_CORE = 0.02
_IDLE_SHARE_OF_A_CORE = 0.001
_LONGEST_PAUSE_SECONDS = 30.0
_HISTORY_SECONDS = 1.0
_MOST_LINES_AT_ONCE = 20
_RESTS_ON_SETTLE_TIME = (
    "cannot see whether files are open for writing, so they count as whole after the "
    "settle time; run syncd as the trainer's user on its node, or raise --settle"
)


class ReportWriter:
    """Thread-safe."""

    def __init__(
        self,
        state_dir: Path,
        builder: ReportBuilder,
        history: TrialHistory,
        health: Health,
        snapshots: SnapshotPipeline | None,
        news: Callable[[], object],
    ) -> None:
        """`news` is cheap to take and to compare. While all is safe, it alone prompts a report."""
        self.state_dir = state_dir
        self.is_safe = False
        self._snapshots = snapshots
        self._news = news
        self._health = health
        self._path = state_dir / REPORT_FILE
        self._history = history
        self._builder = builder
        self._lock = threading.Lock()
        self._following = threading.Lock()
        self._signature: object = None
        self._published_at, self._cost = -math.inf, 0.0
        self._written: Report | None = None
        self._warned: set[str] = set()
        self._has_ended = False
        self.report = self.publish()

    def tick(self) -> float:
        """Publish if there can be news, within a small share of a core."""
        rested = time.monotonic() - self._published_at
        if rested < min(_LONGEST_PAUSE_SECONDS, self._cost / _BUSY_SHARE_OF_A_CORE):
            return _TICK_SECONDS
        # Why something waits can change while nothing moves.
        is_due = rested >= min(_LONGEST_PAUSE_SECONDS, self._cost / _IDLE_SHARE_OF_A_CORE)
        is_settled = self.is_safe and self._written is not None
        if (is_due and not is_settled) or (self._news(), self._history.head) != self._signature:
            self.publish()
        elif is_settled:
            return 2 * _TICK_SECONDS
        return _TICK_SECONDS

    def publish(self, *, has_ended: bool = False) -> Report:
        self._follow_the_store()
        with self._lock:
            if self._has_ended:
                return self.report
            started = time.thread_time()
            self._has_ended = has_ended
            self._signature = (self._news(), self._history.head)
            status, report = self._builder.compile()
            self._health.observe(status)
            stalls = self._health.stalls()
            self.report = replace(report, has_ended=has_ended, problems=(*stalls, *report.problems))
            self.is_safe = self.report.status().is_safe
            warnings = {
                *stalls,
                *status.warnings,
                *(str(item) for item in status.waiting if item.is_alarming),
            }
            self._warn(warnings | self._write(self.report))
            self._published_at, self._cost = time.monotonic(), time.thread_time() - started
            return self.report

    def beat(self) -> None:
        """Vouch for the report, if it is the one in the file."""
        try:
            if self._written:
                os.utime(self._path)
        except OSError:
            self._written = None

    def _follow_the_store(self) -> None:
        """Reading the head seldom takes a request, and the report does not wait long for one."""
        writer = self._snapshots and self._snapshots.writer
        if not writer or writer.head is self._history.head:
            return

        def follow() -> None:
            try:
                self._history.follow(writer.head)
            except SyncdError as error:
                log.debug("the report is behind the store: %s", error)
            finally:
                self._following.release()

        if self._following.acquire(timeout=_HISTORY_SECONDS / 4):
            spawn("history", follow).join(_HISTORY_SECONDS)

    def _write(self, report: Report) -> set[str]:
        if report != self._written:
            try:
                write_record(self._path, report)
            except OSError as error:
                self._written = None
                return {f"cannot write {self._path}, which `syncd status` reads: {error.strerror}"}
            self._written = report
        return set()

    def _warn(self, warnings: set[str]) -> None:
        """Log each new failure of the store or of a file, once. Trackers report their own."""
        if self._has_ended:
            return  # whoever stops the daemon is given what is left
        if error := self._snapshots and self._snapshots.error:
            warnings.add(str(error))
        if self.report.rests_on_settle_time:
            warnings.add(_RESTS_ON_SETTLE_TIME)
        for line in sorted(warnings - self._warned)[:_MOST_LINES_AT_ONCE]:
            log.warning("%s", line)
        self._warned = warnings
