"""Turns sources into extents, and sends each distinct piece once."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Set
from functools import partial
from itertools import accumulate

from syncd.base.parallel import FairSlots, run_all
from syncd.base.priority import WORTH_A_THREAD, Background
from syncd.config.units import KIB
from syncd.store import format as layout
from syncd.store.cutting import chunks, extents_to_keep
from syncd.store.entries import Content, Extent, Source, hash_of
from syncd.store.errors import DamageError
from syncd.store.history import History
from syncd.store.packs import Pack, compress_if_it_pays
from syncd.store.pending import PendingPacks
from syncd.store.snapshot import Snapshot

# Looking for smaller pieces in other files would cost more memory than it saves bytes.
_SMALLEST_SHARED = 64 * KIB
_NO_TURN = contextlib.nullcontext()


class Uploader:
    def __init__(
        self, history: History, pending: PendingPacks, background: Background, lost: Set[bytes]
    ) -> None:
        self._lost = lost
        self._background = background
        self._history = history
        self._pending = pending
        self._chunk_size = history.limits.chunk_size
        self._slots = FairSlots(history.limits.concurrency)
        # What is smaller, such as a log's new lines, must not queue behind chunks.
        self._smallest_in_a_slot = min(2 * WORTH_A_THREAD, self._chunk_size // 2)
        self._smallest_shared = min(_SMALLEST_SHARED, self._chunk_size)
        self._in_head = _HeadExtents(self._smallest_shared)
        self._open = Pack()
        self._sealed: dict[bytes, Pack] = {}  # full or flushed, and not in the store yet
        self._lock = threading.Lock()
        self._turns = _Turns()

    def upload(self, source: Source, previous: Content, *, append: bool) -> Content:
        size = source.size
        if not previous.extents and 0 < size < self._smallest_in_a_slot:  # the most common by far
            return Content((self._place(source, 0, size, {}),))
        old = previous.extents
        sizes = [extent.size for extent in old]
        if append and size >= previous.size:
            kept = extents_to_keep(sizes, size - previous.size, self._chunk_size)
        elif size == previous.size and sizes != chunks(size, self._chunk_size):
            # A log that was cut as it grew must keep its cuts, or its version would change.
            is_same = self._background.run(size, partial(previous.is_prefix_of, source))
            kept = len(old) if is_same else 0
        else:
            kept = 0
        sizes = sizes[:kept] + chunks(size - sum(sizes[:kept]), self._chunk_size)
        offsets = [0, *accumulate(sizes)]
        by_hash = {extent.hash: extent for extent in old}

        def place(number: int) -> Extent:
            work = partial(self._place, source, offsets[number], sizes[number], by_hash)
            if sizes[number] < self._smallest_in_a_slot:
                return work()
            with self._slots:
                return self._background.run(sizes[number], work)

        extents = {n: old[n] for n in range(kept) if self._may_name(old[n])}
        missing = [number for number in range(len(sizes)) if number not in extents]
        placed = run_all(place, missing, self._history.limits.concurrency)
        extents.update(zip(missing, placed, strict=True))
        return Content(tuple(extents[number] for number in range(len(sizes))))

    def flush(self, packs: Collection[bytes]) -> None:
        """Return once the store has these packs. After a failure they can be flushed again."""
        with self._lock:
            if self._open.id in packs:
                self._seal()
            waiting = [pack for pack in self._sealed if pack in packs]
        run_all(self._send, waiting, self._history.limits.concurrency)

    def sent_packs(self) -> set[bytes]:
        """Those that the store has been given, and that no snapshot names yet."""
        with self._lock:
            return self._pending.packs() - {self._open.id, *self._sealed}

    def _place(
        self, source: Source, offset: int, size: int, previous: dict[bytes, Extent]
    ) -> Extent:
        data = source.read(offset, size)
        if len(data) != size:
            raise EOFError(f"the source gave {len(data)} bytes for {size}")
        digest = hash_of(data)
        if (extent := previous.get(digest)) and self._may_name(extent):
            return extent
        # Two copies of a small piece cost less than the turns that would prevent them.
        with self._turns.take(digest) if size >= self._smallest_shared else _NO_TURN:
            if extent := self._find(digest, size):
                return extent
            data = compress_if_it_pays(data)
            if size < self._chunk_size // 2:
                return self._gather(data, size, digest)
            pack = Pack()
            extent = pack.add(data, size, digest)
            del data  # padding makes a copy
            pack.send(self._history.backend)
            self._pending.add(extent, durable=True)
            return extent

    def _gather(self, stored: bytes, size: int, digest: bytes) -> Extent:
        while True:
            with self._lock:
                # While the store is down, callers wait or fail here, and memory stays bounded.
                full = next(iter(self._sealed), None) if len(self._sealed) > 1 else None
                if full is None:
                    if self._open.length + len(stored) <= self._chunk_size:
                        extent = self._open.add(stored, size, digest)
                        self._pending.add(extent)
                        return extent
                    full = self._open.id
                    self._seal()
            self._send(full)

    def _seal(self) -> None:
        self._sealed[self._open.id] = self._open
        self._open = Pack()

    def _send(self, pack_id: bytes) -> None:
        with self._turns.take(pack_id):
            if pack := self._sealed.get(pack_id):
                self._background.run(pack.length, partial(pack.send, self._history.backend))
                with self._lock:
                    del self._sealed[pack_id]

    def _find(self, digest: bytes, size: int) -> Extent | None:
        if extent := self._pending.find(digest):
            return extent
        try:
            extent = self._in_head.find(self._history.head, digest, size)
        except DamageError:  # the head that we knew was pruned long ago
            extent = self._in_head.find(self._history.refresh(), digest, size)
        return extent if extent and self._may_name(extent) else None

    def _may_name(self, extent: Extent) -> bool:
        if extent.pack in self._lost:
            return False
        try:
            return extent in self._pending or self._history.head.names_pack(extent.pack)
        except DamageError:  # as above
            return self._history.refresh().names_pack(extent.pack)


class _HeadExtents:
    """The larger extents of the head by hash. Only pages that are new are read."""

    def __init__(self, smallest: int) -> None:
        self._smallest = smallest
        self._head: Snapshot | None = None
        self._by_page: dict[bytes, list[Extent]] = {}
        self._paged: dict[bytes, Extent] = {}
        self._recent: dict[bytes, Extent] = {}
        self._lock = threading.Lock()

    def find(self, head: Snapshot, digest: bytes, size: int) -> Extent | None:
        if size < self._smallest:
            return None
        with self._lock:
            if head is not self._head:
                if not self._head or head.table.index != self._head.table.index:
                    self._read_pages(head)
                rows = head.table.recent.items()
                self._recent = {e.hash: e for key, row in rows for e in self._extents(key, row)}
                self._head = head
            return self._recent.get(digest) or self._paged.get(digest)

    def _read_pages(self, head: Snapshot) -> None:
        by_page = {}
        directory = head.table.directory()
        for position, place in enumerate(directory.values):
            if place.hash in self._by_page:
                by_page[place.hash] = self._by_page[place.hash]
            elif directory.keys[position].startswith(layout.ENTRIES):
                page = head.table.page(position)
                rows = zip(page.keys, page.values, strict=True)
                by_page[place.hash] = [e for key, row in rows for e in self._extents(key, row)]
        self._by_page = by_page
        self._paged = {extent.hash: extent for extents in by_page.values() for extent in extents}

    def _extents(self, key: bytes, row: bytes | None) -> list[Extent]:
        extents = layout.decode_extents(row) if row and key.startswith(layout.ENTRIES) else ()
        return [extent for extent in extents if extent.size >= self._smallest]


class _Turns:
    """A lock for each key, so that two threads do not send the same bytes at once."""

    def __init__(self) -> None:
        self._taken: set[bytes] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, key: bytes) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: key not in self._taken)
            self._taken.add(key)
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(key)
                self._changed.notify_all()
