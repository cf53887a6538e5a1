"""Waits for a trainer that was told to end at the same moment as we, and may yet save."""

import contextlib
import heapq
import os
import time
from collections.abc import Callable

from syncd.capture.exclusions import Reason
from syncd.capture.scanner import Scanner
from syncd.capture.trial import Stamp
from syncd.capture.writers import Writers

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_FILES_PROBED = 64


def wait_until_quiet(
    scanner: Scanner, writers: Writers, seconds: float, give_up: Callable[[], bool]
) -> None:
    """Return once no file has changed, or been open for writing, for that many seconds."""
    activity = _Activity(scanner, writers, seconds)
    active_at = look_at = time.monotonic()
    while not give_up() and (now := time.monotonic()) - active_at < seconds:
        if now >= look_at:
            active_at = now if activity.goes_on() else active_at
            look_at = time.monotonic() + _LOOK_SECONDS
        time.sleep(_POLL_SECONDS)


class _Activity:
    def __init__(self, scanner: Scanner, writers: Writers, seconds: float) -> None:
        self._scanner = scanner
        self._writers = writers
        self._since_ns = time.time_ns() - seconds * 1e9
        self._our_output = set()  # our own log may be in the root
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                self._our_output.add(os.fstat(descriptor).st_ino)
        self._newest = self._look()

    def goes_on(self) -> bool:
        earlier, self._newest = self._newest, self._look()
        return (
            self._newest != earlier
            or any(self._writers.is_written(self._scanner.root, path) for path, _ in self._newest)
            or self._has_a_new_temporary_file()
        )

    def _look(self) -> list[tuple[str, Stamp]]:
        self._scanner.scan(all_logs=True)
        files = (file for view in self._scanner.views.values() for file in view.files())
        theirs = (file for file in files if file[1].inode not in self._our_output)
        return heapq.nlargest(_FILES_PROBED, theirs, key=lambda file: (file[1].ctime_ns, file[0]))

    def _has_a_new_temporary_file(self) -> bool:
        return any(
            listing.stamp.mtime_ns > self._since_ns
            and Reason.TEMPORARY in listing.left_out.values()
            for view in self._scanner.views.values()
            for listing in view.listings.values()
        )
