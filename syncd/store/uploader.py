"""Turns sources into extents, and sends each distinct piece once."""

import contextlib
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Set
from functools import partial
from itertools import accumulate

from syncd.base import linux
from syncd.base.parallel import FairSlots, run_all
from syncd.base.priority import WORTH_A_THREAD, Background
from syncd.config.units import KIB
from syncd.store import format as layout
from syncd.store.bases import Bases
from syncd.store.coder import Coded, Coder, Compress
from syncd.store.cutting import around, chunks, extents_to_keep
from syncd.store.entries import Content, Extent, Source, hash_of, version_of
from syncd.store.errors import DamageError
from syncd.store.head_extents import HeadExtents
from syncd.store.history import History
from syncd.store.packs import Pack
from syncd.store.pending import PendingPacks
from syncd.store.tensors import tensors_in
from syncd.store.tradeoff import Tradeoff

# Looking for smaller pieces in other files would cost more memory than it saves bytes.
_SMALLEST_SHARED = 64 * KIB
_NO_TURN = contextlib.nullcontext()


class Uploader:
    def __init__(
        self,
        history: History,
        pending: PendingPacks,
        background: Background,
        lost: Set[bytes],
        compress: Compress,
        bases: Bases | None,
    ) -> None:
        self._lost = lost
        self._background = background
        self._history = history
        self._pending = pending
        self._chunk_size = history.limits.chunk_size
        self._in_flight = FairSlots(history.limits.concurrency)
        # What is smaller, such as a log's new lines, must not queue behind chunks.
        self._smallest_in_turn = min(2 * WORTH_A_THREAD, self._chunk_size // 2)
        self._smallest_shared = min(_SMALLEST_SHARED, self._chunk_size)
        self._in_head = HeadExtents(self._smallest_shared)
        self._open = Pack()
        self._sealed: dict[bytes, Pack] = {}  # full or flushed, and not in the store yet
        self._lock = threading.Lock()
        self._turns = _Turns()
        self._tradeoff = Tradeoff(min(history.limits.concurrency, linux.usable_cores()))
        self._coder = Coder(compress, self._tradeoff, bases, self._find)

    def upload(self, source: Source, previous: Content, *, append: bool, series: str) -> Content:
        size = source.size
        if not previous.extents and 0 < size < self._smallest_shared:  # the most common by far
            return Content((self._place(source, 0, size, {}, ""),))
        old, (sizes, kept) = previous.extents, self._cut(source, previous, append=append)
        offsets = [0, *accumulate(sizes)]
        slots = _slots(series, sizes) if series and not append else [""] * len(sizes)
        by_hash = {extent.hash: extent for extent in old}

        def place(n: int) -> Extent:
            work = partial(self._place, source, offsets[n], sizes[n], by_hash, slots[n])
            if sizes[n] < self._smallest_in_turn:
                return work()
            with self._in_flight:
                return self._background.run(sizes[n], work)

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

    def _cut(self, source: Source, previous: Content, *, append: bool) -> tuple[list[int], int]:
        """The sizes of the pieces, and how many of them are the first ones of `previous`."""
        size, old = source.size, [extent.size for extent in previous.extents]
        if append and size >= previous.size:
            kept = extents_to_keep(old, size - previous.size, self._chunk_size)
            return old[:kept] + chunks(size - sum(old[:kept]), self._chunk_size), kept
        find = partial(tensors_in, source, self._smallest_shared)
        tensors = self._background.run(size, find) if self._history.version > 1 else []
        sizes = around(tensors, size, self._chunk_size)
        # The same bytes must keep their cuts, as of a log that grew, or their version would change.
        is_same = partial(previous.is_prefix_of, source)
        if size == previous.size and sizes != old and self._background.run(size, is_same):
            return old, len(old)
        return sizes, 0

    def _place(
        self, source: Source, offset: int, size: int, previous: dict[bytes, Extent], slot: str
    ) -> Extent:
        data = source.read(offset, size)
        if len(data) != size:
            raise EOFError(f"the source gave {len(data)} bytes for {size}")
        digest, is_large = hash_of(data), size >= self._smallest_shared
        if (extent := previous.get(digest)) and self._may_name(extent):
            return extent
        # Two copies of a small piece cost less than the turns that would prevent them.
        with self._turns.take(digest) if is_large else _NO_TURN:
            if extent := self._find(digest, size):
                return extent
            may_be_floats = is_large and self._history.version > 1
            coded = (
                self._coder.code(data, digest, slot) if may_be_floats else self._coder.plain(data)
            )
            del data
            # Shared packs go two at a time, which the tensors of a large file would soon outrun.
            share = 8 if source.size > self._chunk_size else 2
            if (len(coded.stored) if coded.width else size) < self._chunk_size // share:
                return self._gather(coded, size, digest)
            pack = Pack()
            extent = pack.add(coded.stored, size, digest, coded.width, coded.base)
            del coded  # padding makes a copy
            self._transmit(pack)
            self._pending.add(extent, durable=True)
            return extent

    def _gather(self, coded: Coded, size: int, digest: bytes) -> Extent:
        while True:
            with self._lock:
                # While the store is down, callers wait or fail here, and memory stays bounded.
                full = next(iter(self._sealed), None) if len(self._sealed) > 1 else None
                if full is None:
                    if self._open.length + len(coded.stored) <= self._chunk_size:
                        extent = self._open.add(coded.stored, size, digest, coded.width, coded.base)
                        self._pending.add(extent)
                        return extent
                    full = self._open.id
                    self._seal()
            self._send(full)

    def _transmit(self, pack: Pack) -> None:
        is_a_measure = pack.length >= self._chunk_size // 8  # a small one shows only the latency
        with self._tradeoff.sending(pack.length) if is_a_measure else _NO_TURN:
            pack.send(self._history.backend)

    def _seal(self) -> None:
        self._sealed[self._open.id] = self._open
        self._open = Pack()

    def _send(self, pack_id: bytes) -> None:
        with self._turns.take(pack_id):
            if pack := self._sealed.get(pack_id):
                self._background.run(pack.length, partial(self._transmit, pack))
                with self._lock:
                    del self._sealed[pack_id]

    def _find(self, digest: bytes, size: int) -> Extent | None:
        if (extent := self._pending.find(digest)) and self._may_name(extent):
            return extent
        try:
            extent = self._in_head.find(self._history.head, digest, size)
        except DamageError:  # the head that we knew was pruned long ago
            extent = self._in_head.find(self._history.refresh(), digest, size)
        return extent if extent and self._may_name(extent) else None

    def _may_name(self, extent: Extent) -> bool:
        if extent.pack in self._lost or (extent.base and not self._may_name(extent.base)):
            return False
        if extent.width and self._history.version < 2:  # a memo from before the store was put back
            return False
        try:
            return extent in self._pending or self._history.head.names_pack(extent.pack)
        except DamageError:  # as above
            return self._history.refresh().names_pack(extent.pack)


def _slots(series: str, sizes: list[int]) -> list[str]:
    """Names that stay with the tensors when a header grows, or other pieces come and go."""
    seen, names = Counter[int](), []
    for size in sizes:
        seen[size] += 1
        names.append(version_of(layout.to_bytes(series), size, seen[size]))
    return names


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
