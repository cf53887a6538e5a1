"""The one probe of whether a process has a file open for writing."""

import os
import time
from pathlib import Path

from syncd.base import linux
from syncd.capture.root import Root, VanishedError

_PROC_SCAN_SECONDS = 1.0


class Writers:
    def __init__(self, root: Path) -> None:
        self.rests_on_settle_time = False
        """For some file the kernel could not say whether it has a writer."""
        self._root = root
        self._is_remote: dict[int, bool] = {}
        self._proc_scan: tuple[float, set[tuple[int, int]]] = (-_PROC_SCAN_SECONDS, set())

    @property
    def has_met_remote_files(self) -> bool:
        return True in self._is_remote.values()

    def is_remote(self, path: str | Path, device: int) -> bool:
        """Whether other hosts can write to the filesystem of this file."""
        if device not in self._is_remote:
            self._is_remote[device] = bool(linux.network_filesystem(self._root / path))
        return self._is_remote[device]

    def has_writer(
        self, path: str | Path, descriptor: int, device: int | None = None
    ) -> bool | None:
        """None if there may be one that we cannot see."""
        # A lease knows nothing of other hosts, and NFS refuses it to files that no one writes.
        if not self.is_remote(path, device or os.fstat(descriptor).st_dev):
            answer = linux.has_writer(descriptor)
            if answer is not None:
                return answer
        self.rests_on_settle_time = True
        status = os.fstat(descriptor)
        return True if (status.st_dev, status.st_ino) in self._written_here() else None

    def is_written(self, root: Root, path: str) -> bool | None:
        """The same for a file that we do not have open. One that we cannot open has none."""
        try:
            descriptor = root.open(path)
        except (OSError, VanishedError):
            return False
        try:
            return self.has_writer(path, descriptor)
        finally:
            os.close(descriptor)

    def _written_here(self) -> set[tuple[int, int]]:
        if time.monotonic() - self._proc_scan[0] >= _PROC_SCAN_SECONDS:
            files = linux.files_open_for_writing(self._root)
            self._proc_scan = (time.monotonic(), files)
        return self._proc_scan[1]
