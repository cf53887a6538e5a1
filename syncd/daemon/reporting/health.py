"""Tells a daemon that is stuck, and work that is stuck, from those that are only slow."""

import time
from collections.abc import Hashable, Iterator

from syncd.capture.scanner import Scanner
from syncd.config.settings import Settings
from syncd.metrics import MetricsPipeline
from syncd.snapshotter import SnapshotPipeline
from syncd.snapshotter.task import State
from syncd.status import Status

_MOST_STALL_SECONDS = 90.0


class Health:
    """`first_scan` is how long the start took, which tells how slow this root can be."""

    def __init__(
        self,
        settings: Settings,
        scanner: Scanner,
        snapshots: SnapshotPipeline | None,
        metrics: MetricsPipeline,
        first_scan: float,
    ) -> None:
        self._scanner, self._snapshots, self._metrics = scanner, snapshots, metrics
        self._interval, timings = settings.interval, settings.timings
        self._patience = max(timings.stuck, 5 * first_scan)
        stall = max(timings.least_stall, min(_MOST_STALL_SECONDS, 3 * self._interval))
        self._stall = self._interval + stall
        self._last_turn: tuple[object, float] = None, time.monotonic()
        self._unmoved: dict[Hashable, tuple[str, float]] = {}

    def why_stuck(self) -> str | None:
        """A fault of the daemon itself, which a restart may mend. An outage is none."""
        now = time.monotonic()
        if now - self._scanner.scanned_at > self._patience:
            return "a scan of the root does not end"
        if snapshots := self._snapshots:
            moves = snapshots.turns, snapshots.progress
            if snapshots.error or moves != self._last_turn[0]:
                self._last_turn = moves, now
            elif now - self._last_turn[1] > self._interval + self._patience:
                return "a pass does not end"
        return None

    def observe(self, status: Status) -> None:
        now, earlier = time.monotonic(), self._unmoved
        self._unmoved = {
            key: earlier.get(key, (alarm, now)) for key, alarm in self._in_flight(status)
        }

    def stalls(self) -> list[str]:
        """The work that should have moved by now, as of the last `observe`."""
        before = time.monotonic() - self._stall
        return sorted({alarm for alarm, since in self._unmoved.values() if since < before})

    def alarms(self) -> list[str]:
        """Why the daemon is not healthy."""
        error = self._snapshots and self._snapshots.error
        gone = None if self._scanner.views else "the root is gone"
        return [str(alarm) for alarm in (self.why_stuck(), error, gone) if alarm] + self.stalls()

    def _in_flight(self, status: Status) -> Iterator[tuple[Hashable, str]]:
        """For each piece of work, a key that changes as it moves, and what to say otherwise."""
        if snapshots := self._snapshots:
            if snapshots.upload_progress()[1]:
                yield snapshots.progress, "nothing is reaching the store"
            # One upload can hang while the logs beside it go on arriving.
            for task in snapshots.tasks():
                if task.state is State.RUNNING and task.bytes_read:
                    yield (task.path, task.bytes_read), f"the upload of {task.path} is stuck"
        progress = self._metrics.progress
        for trial, runs in status.runs.items():
            for run in (run for run in runs if run.pending and not run.displaced):
                # A run without an error may only be waiting for its turn.
                key = (trial, run.tracker, run.delivered) if run.error else (run.tracker, progress)
                yield key, f"rows are not reaching {run.tracker}"
