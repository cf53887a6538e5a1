"""Whether a file is at rest: no one is writing it or, where that is unknown, it has settled."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from syncd.base import linux
from syncd.capture.trial import Stamp

_PROC_SCAN_SECONDS = 1.0
_MOST_OBSERVATIONS = 200_000


class NotReadyError(Exception):
    """A path cannot be taken yet, which is normal. `reason` is worded to follow its name."""

    def __init__(self, reason: str, *, ready_in: float | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.ready_in = ready_in
        """Seconds after which it will be ready if nothing touches it; None if time will not do."""


class Readiness:
    def __init__(self, root: Path, settle: float) -> None:
        self.settle = settle
        self.rests_on_settle_time = False
        """For some file the kernel could not say whether it has a writer."""
        self._root = root
        self._is_remote: dict[int, bool] = {}
        self._proc_scan: tuple[float, set[tuple[int, int]]] = (-_PROC_SCAN_SECONDS, set())
        self._observed: dict[str, tuple[int, float]] = {}

    @property
    def has_met_remote_files(self) -> bool:
        return True in self._is_remote.values()

    def is_remote(self, path: str, descriptor: int) -> bool:
        """Whether other hosts can write to the filesystem of this file."""
        device = os.fstat(descriptor).st_dev
        if device not in self._is_remote:
            self._is_remote[device] = bool(linux.network_filesystem(self._root / path))
        return self._is_remote[device]

    def has_writer(self, path: str, descriptor: int) -> bool | None:
        """None if there may be one that we cannot see."""
        # A lease knows nothing of other hosts, and NFS refuses it to files that no one writes.
        if not self.is_remote(path, descriptor):
            answer = linux.has_writer(descriptor)
            if answer is not None:
                return answer
        self.rests_on_settle_time = True
        status = os.fstat(descriptor)
        return True if (status.st_dev, status.st_ino) in self._written_here() else None

    def still_for(self, path: str, stamps: Iterable[Stamp]) -> float:
        """For how many seconds, at least, nothing in `stamps` has changed."""
        stamps = frozenset(stamps)
        # A file server's clock is not ours, so there only what we saw ourselves counts.
        by_clock = 0.0
        if not self.has_met_remote_files:
            by_clock = (time.time_ns() - max(stamp.ctime_ns for stamp in stamps)) / 1e9
        return max(by_clock, self.since(path, stamps))

    def require_settled(self, path: str, stamps: Iterable[Stamp]) -> None:
        if (left := self.settle - self.still_for(path, stamps)) > 0:
            raise NotReadyError("has not settled yet", ready_in=left)

    def since(self, key: str, state: object = None) -> float:
        """Seconds since this `state` was first seen under `key`."""
        now = time.monotonic()
        seen, first = self._observed.get(key, (None, now))
        if seen != hash(state):
            if len(self._observed) >= _MOST_OBSERVATIONS:
                self._observed.clear()  # the waits start again, which is safe
            self._observed[key], first = (hash(state), now), now
        return now - first

    def forget(self, key: str) -> None:
        self._observed.pop(key, None)

    def _written_here(self) -> set[tuple[int, int]]:
        if time.monotonic() - self._proc_scan[0] >= _PROC_SCAN_SECONDS:
            files = linux.files_open_for_writing(self._root)
            self._proc_scan = (time.monotonic(), files)
        return self._proc_scan[1]
