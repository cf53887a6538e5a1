"""Bounds what capture holds on the trainer's machine: descriptors, deleted files and the spool."""

import logging
import os
import resource
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from syncd.capture.open_file import OpenFile

log = logging.getLogger(__name__)

_COPY_BYTES = 1 << 19
_FREE_FLOOR_BYTES = 2 << 30
_FREE_FLOOR_SHARE = 0.1
_BASES_SHARE = 0.1


class FileBudget:
    """`limit` caps the spool and deleted files together; None allows half of the free space."""

    def __init__(self, root: Path, spool: Path, limit: int | None = None) -> None:
        self._root = root
        self._spool = spool
        self._limit = limit
        self._lock = threading.Lock()
        self._files: dict[OpenFile, None] = {}  # oldest first
        self._held_lately = 0

    def can_pin(self, count: int) -> bool:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return limit < 0 or len(self._files) + count <= limit // 2

    def hold(self, file: OpenFile) -> None:
        with self._lock:
            self._files[file] = None

    def release(self, files: Sequence[OpenFile]) -> None:
        for file in files:
            file.abandon("was closed")
            with self._lock:
                self._files.pop(file, None)

    def room_for(self, size: int) -> Path | None:
        """The spool's directory, if a copy of this size may be made there."""
        self._spool.mkdir(parents=True, exist_ok=True)
        return self._spool if self._allows(self._spool, sum(self._held().values()), size) else None

    def room_for_bases(self, held: int) -> float:
        """Bases only save bytes, so they get what the spool leaves, and never much of the disk."""
        try:
            usage = shutil.disk_usage(self._spool.parent)
        except OSError:
            return 0
        spare = max(0, usage.free + held - _floor(usage.total))
        if self._limit is None:
            return spare * _BASES_SHARE
        return min(self._limit - self._held_lately, spare / 2)

    def spool(self, file: OpenFile) -> None:
        """Move reading to a private copy. With no room for one, it stays with the original."""
        try:
            if not self.room_for(file.size):
                return
            # The copy has no name, so no crash of ours leaves it behind.
            with tempfile.TemporaryFile(dir=self._spool) as copy:
                for offset in range(0, file.size, _COPY_BYTES):
                    copy.write(file.read(offset, _COPY_BYTES))
                copy.flush()
                file.switch_to(os.dup(copy.fileno()))
        except OSError as error:
            log.warning("cannot copy %r to the spool in %s: %s", file.path, self._spool, error)

    def enforce(self) -> bool:
        """Let go of deleted files and copies, newest first, until there is room again.

        Tells whether any file is open.
        """
        held = self._held()
        total = self._held_lately = sum(held.values())
        for file, size in reversed(held.items()):
            with suppress(OSError):  # a root that is gone has no space to free
                if self._allows(self._spool if file.is_spooled else self._root, total, 0):
                    continue
            file.abandon("was let go before it was stored, to keep the disk from filling")
            total -= size
        return bool(self._files)

    def _held(self) -> dict[OpenFile, int]:
        with self._lock:
            files = list(self._files)
        return {file: size for file in files if (size := file.bytes_held())}

    def _allows(self, disk: Path, held: int, more: int) -> bool:
        usage = shutil.disk_usage(disk)
        limit = (usage.free + held) // 2 if self._limit is None else self._limit
        return held + more <= limit and usage.free - more >= _floor(usage.total)


def _floor(total: int) -> float:
    return min(_FREE_FLOOR_BYTES, total * _FREE_FLOOR_SHARE)
