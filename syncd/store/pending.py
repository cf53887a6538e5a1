"""The extents that a writer has uploaded and no snapshot names yet, and how long it may."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from syncd.base.sqlite import discard_database, open_database
from syncd.errors import SyncdError
from syncd.store.entries import Extent
from syncd.store.errors import DamageError
from syncd.store.format import decode, encode

log = logging.getLogger(__name__)

# Each is half of the time that prune leaves such a pack alone.
NEVER_OFFERED = 12 * 3600
ONCE_OFFERED = 30 * 60

_SCHEMA = "CREATE TABLE chunks (pack BLOB PRIMARY KEY, extent BLOB, sent REAL, expires REAL)"


class PendingPacks:
    """Thread-safe. Chunks are also noted in a memo on disk, for the writer's next start."""

    def __init__(self, memo: Path | None) -> None:
        self._extents: dict[bytes, set[Extent]] = {}
        self._periods: dict[bytes, tuple[float, float]] = {}
        self._offered: set[bytes] = set()
        self._by_hash: dict[bytes, Extent] = {}
        self._lock = threading.RLock()
        self._memo: sqlite3.Connection | None = None
        self._memo_path = memo
        if memo:
            self._load(memo)

    def __contains__(self, extent: Extent) -> bool:
        with self._lock:
            return extent in self._extents.get(extent.pack, ()) and self._is_current(extent.pack)

    def packs(self) -> set[bytes]:
        with self._lock:
            return {*self._periods}

    def extents(self) -> list[Extent]:
        with self._lock:
            return [extent for extents in self._extents.values() for extent in extents]

    def find(self, digest: bytes) -> Extent | None:
        extent = self._by_hash.get(digest)
        return extent if extent and extent in self else None

    def add(self, extent: Extent, *, durable: bool = False) -> None:
        """`durable` says that the extent is a pack of its own, which the store has."""
        with self._lock:
            now = time.time()
            self._note(extent, self._periods.get(extent.pack, (now, now + NEVER_OFFERED)))
            if durable:
                row = extent.pack, encode(extent), *self._periods[extent.pack]
                self._execute("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?)", [row])

    def offer(self, packs: Collection[bytes]) -> None:
        """A snapshot may name these from now on, be pruned, and take them with it an hour later."""
        with self._lock:
            packs = [pack for pack in packs if pack in self._periods]
            for pack in packs:
                start, end = self._periods[pack]
                self._periods[pack] = start, min(end, time.time() + ONCE_OFFERED)
            self._offered.update(packs)
            rows = [(self._periods[pack][1], pack) for pack in packs]
            self._execute("UPDATE chunks SET expires = ? WHERE pack = ?", rows)

    def discard(self, extents: Iterable[Extent]) -> None:
        """Forget these, whose fate now rests with the snapshots, and all that have expired."""
        with self._lock:
            for extent in extents:
                self._extents.get(extent.pack, set()).discard(extent)
                if self._by_hash.get(extent.hash) == extent:
                    del self._by_hash[extent.hash]
            self._drop([p for p, e in self._extents.items() if not (e and self._is_current(p))])

    def keep_only(self, intact: Callable[[set[bytes]], set[bytes]]) -> None:
        """A memo can be out of date, after a power cut or from a backup, so the store is asked."""
        with self._lock:
            if packs := {*self._periods}:
                self._drop([*(packs - intact(packs))])

    def discard_offered(self) -> None:
        with self._lock:
            self._drop([*self._offered])

    def close(self) -> None:
        with self._lock:
            if self._memo:
                self._memo.close()
                self._memo = None

    def _is_current(self, pack: bytes) -> bool:
        start, end = self._periods[pack]
        return start - 60 <= time.time() < end  # a clock that was set back proves nothing

    def _note(self, extent: Extent, period: tuple[float, float]) -> None:
        self._extents.setdefault(extent.pack, set()).add(extent)
        self._periods[extent.pack] = period
        self._by_hash[extent.hash] = extent

    def _drop(self, packs: list[bytes]) -> None:
        for pack in packs:
            for extent in self._extents.pop(pack):
                if self._by_hash.get(extent.hash) == extent:
                    del self._by_hash[extent.hash]
            del self._periods[pack]
            self._offered.discard(pack)
        self._execute("DELETE FROM chunks WHERE pack = ?", [(pack,) for pack in packs])

    def _load(self, path: Path) -> None:
        try:
            self._memo = open_database(path, _SCHEMA, version=1)
            rows = self._memo.execute("SELECT extent, sent, expires FROM chunks").fetchall()
            for extent, *period in rows:
                self._note(decode(extent, Extent), (period[0], period[1]))
            self._offered.update(self._periods)  # for all we know
            self.discard(())
        except (SyncdError, DamageError, sqlite3.Error) as error:
            self._abandon_memo(error)

    def _execute(self, statement: str, rows: Collection[tuple[object, ...]]) -> None:
        if self._memo and rows:
            try:
                with self._memo:
                    self._memo.executemany(statement, rows)
            except sqlite3.Error as error:
                self._abandon_memo(error)

    def _abandon_memo(self, error: Exception) -> None:
        log.warning("an upload will start over after a restart: %s: %s", self._memo_path, error)
        self.close()
        if self._memo_path:
            with contextlib.suppress(OSError):  # then nothing can read it either
                discard_database(self._memo_path)
