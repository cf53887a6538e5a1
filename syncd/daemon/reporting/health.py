"""Tells a daemon that is stuck, and work that is stuck, from those that are only slow."""

import time
from collections.abc import Hashable, Iterator

from syncd.daemon.components import Components
from syncd.status import Status

SECONDS_UNTIL_STUCK = 300.0
"""Longer than a request can take with all its retries."""

LEAST_STALL_SECONDS = 10.0

_MOST_STALL_SECONDS = 90.0
_SCAN_SECONDS = 5.0
_UPLOADING = "is being uploaded"


class Health:
    """`first_scan` is how long the start took, which tells how slow this root can be."""

    def __init__(self, parts: Components, first_scan: float) -> None:
        interval = parts.settings.interval
        self._components = parts
        self._patience = max(SECONDS_UNTIL_STUCK, 5 * first_scan)
        self._stall = interval + max(LEAST_STALL_SECONDS, min(_MOST_STALL_SECONDS, 3 * interval))
        self._scanned_at = time.monotonic()
        self._last_pass: tuple[object, int, float] = None, 0, time.monotonic()
        self._unmoved: dict[Hashable, tuple[str, float]] = {}

    def try_a_scan(self) -> float:
        """Hangs if the root or the scanner does, so it needs a thread of its own."""
        self._components.scanner.scan()
        self._scanned_at = time.monotonic()
        return min(_SCAN_SECONDS, self._patience / 4)

    def why_stuck(self) -> str | None:
        """A fault of the daemon itself, which a restart may mend. An outage is none."""
        now, service = time.monotonic(), self._components.snapshots
        if now - self._scanned_at > self._patience:
            return "a scan of the root does not end"
        if service:
            plan = service.snapshotter.last_plan if service.snapshotter else None
            last_plan, progress, seen_at = self._last_pass
            if service.error or plan is not last_plan or service.progress != progress:
                self._last_pass = plan, service.progress, now
            elif now - seen_at > self._components.settings.interval + self._patience:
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
        parts = self._components
        error = parts.snapshots.error if parts.snapshots else None
        gone = None if parts.scanner.views else "the root is gone"
        return [str(alarm) for alarm in (self.why_stuck(), error, gone) if alarm] + self.stalls()

    def _in_flight(self, status: Status) -> Iterator[tuple[Hashable, str]]:
        """For each piece of work, a key that changes as it moves, and what to say otherwise."""
        service = self._components.snapshots
        if service and (snapshotter := service.snapshotter):
            if snapshotter.upload_progress()[1]:
                yield service.progress, "nothing is reaching the store"
            # One upload can hang while the logs beside it go on arriving.
            tasks = snapshotter.last_plan[1]
            for item in status.waiting:
                if item.reason == _UPLOADING and (task := tasks.get(item.path)):
                    yield (item.path, task.bytes_read), f"the upload of {item.path} is stuck"
        progress = self._components.metrics.progress
        for trial, runs in status.runs.items():
            for run in runs:
                if run.pending and not run.displaced:
                    # A run without an error may only be waiting for its turn.
                    key = (
                        (trial, run.tracker, run.delivered)
                        if run.error
                        else (run.tracker, progress)
                    )
                    yield key, f"rows are not reaching {run.tracker}"
