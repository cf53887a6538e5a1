"""Finds a piece in the head by its hash, so that it is not sent again."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from syncd.store import format as layout
from syncd.store.entries import Extent
from syncd.store.snapshot import Snapshot

_PREFIX = 8
"""Bytes of each hash that are kept. A sweep's tensors can run to millions."""


class HeadExtents:
    """Thread-safe. Only pages that are new are read, and the one that has a piece that is found."""

    def __init__(self, smallest: int) -> None:
        self._smallest = smallest
        self._head: Snapshot | None = None
        self._by_page: dict[bytes, bytes] = {}
        self._prefixes = b""
        self._ends: list[int] = []
        """Of each page's part of `_prefixes`."""
        self._recent: dict[bytes, Extent] = {}
        self._last_page: tuple[bytes, dict[bytes, Extent]] = b"", {}
        self._lock = threading.Lock()

    def find(self, head: Snapshot, digest: bytes, size: int) -> Extent | None:
        if size < self._smallest:
            return None
        with self._lock:
            if head is not self._head:
                if not self._head or head.table.index != self._head.table.index:
                    self._read_pages(head)
                self._recent = {e.hash: e for e in self._extents(head.table.recent.items())}
                self._head = head
            return self._recent.get(digest) or self._find_in_pages(head, digest)

    def _find_in_pages(self, head: Snapshot, digest: bytes) -> Extent | None:
        if (at := self._prefixes.find(digest[:_PREFIX])) < 0:
            return None
        position = bisect_right(self._ends, at)
        if (page := head.table.directory().values[position].hash) != self._last_page[0]:
            self._last_page = page, {e.hash: e for e in self._in_page(head, position)}
        return self._last_page[1].get(digest)

    def _read_pages(self, head: Snapshot) -> None:
        directory, by_page = head.table.directory(), {}
        for position, place in enumerate(directory.values):
            if (prefixes := self._by_page.get(place.hash)) is None:
                has_entries = directory.keys[position].startswith(layout.ENTRIES)
                extents = self._in_page(head, position) if has_entries else ()
                prefixes = b"".join({extent.hash[:_PREFIX] for extent in extents})
            by_page[place.hash] = prefixes
        parts = [by_page[place.hash] for place in directory.values]
        self._by_page, self._prefixes = by_page, b"".join(parts)
        self._ends = [*accumulate(map(len, parts))]

    def _in_page(self, head: Snapshot, position: int) -> Iterator[Extent]:
        page = head.table.page(position)
        return self._extents(zip(page.keys, page.values, strict=True))

    def _extents(self, rows: Iterable[tuple[bytes, bytes | None]]) -> Iterator[Extent]:
        for key, row in rows:
            if row and key.startswith(layout.ENTRIES):
                yield from (e for e in layout.decode_extents(row) if e.size >= self._smallest)
