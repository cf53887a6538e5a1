"""A stored file as a seekable stream."""

import errno
import io
import os
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

from syncd.base.parallel import run_all
from syncd.store import packs
from syncd.store.backends import Backend
from syncd.store.entries import Content, Extent
from syncd.store.errors import DamageError
from syncd.store.limits import Limits


class ContentReader(io.RawIOBase):
    """Fetches only what is read, until reading proves sequential, and then ahead in parallel."""

    def __init__(self, content: Content, backend: Backend, limits: Limits) -> None:
        self._backend = backend
        self._limits = limits
        self._extents = content.extents
        self._starts = [0, *accumulate(extent.size for extent in content.extents)]
        self._position = 0
        self._loaded: dict[Extent, bytes] = {}
        self._current = -1
        self._in_a_row = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        number = bisect_right(self._starts, self._position) - 1
        if number == len(self._extents):
            return 0
        if number != self._current:
            self._in_a_row = self._in_a_row + 1 if number == self._current + 1 else 1
            self._current = number
        if self._extents[number] not in self._loaded:
            self._load(number)
        start = self._position - self._starts[number]
        part = memoryview(self._loaded[self._extents[number]])[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._loaded = {}
        super().close()

    def _load(self, number: int) -> None:
        limits, extent = self._limits, self._extents[number]
        chunks_ahead = min(self._in_a_row, limits.concurrency) if self._in_a_row > 2 else 0
        # One tensor and the headers around it are three extents in a row too.
        run = self._starts[number] - self._starts[number + 1 - self._in_a_row]
        ahead = min(chunks_ahead * limits.chunk_size, max(2 * run, limits.chunk_size // 8))
        end = bisect_left(self._starts, self._starts[number] + ahead)
        groups = packs.group_reads([extent, *self._extents[number:end]], limits.chunk_size)

        def fetch(group: list[Extent]) -> dict[Extent, bytes]:
            return dict(packs.read_group(self._backend, group))

        self._loaded = {}
        try:
            for fetched in run_all(fetch, groups, limits.concurrency):
                self._loaded |= fetched
        except DamageError:  # perhaps in bytes that no one will ask for
            self._loaded = fetch([extent])
