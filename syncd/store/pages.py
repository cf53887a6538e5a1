"""Reads the pages of tables, through a cache that all snapshots of a store share."""

import operator
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from syncd.store import packs
from syncd.store.backends import Backend
from syncd.store.entries import Extent, hash_of
from syncd.store.errors import DamageError
from syncd.store.format import decode, encode
from syncd.store.limits import Limits

Value = TypeVar("Value")

_ROW_OVERHEAD = 100  # bytes of Python objects
_READ_AHEAD = 128  # pages


class Page(msgspec.Struct, Generic[Value], array_like=True):
    """Sorted rows. An index is a page too: its rows are the first key and place of each page."""

    keys: list[bytes]
    values: list[Value]


class Pages:
    """Pages are kept as they are stored. Decoded they take five times as much, so few are."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.limits = limits
        self._stored: _Cache[bytes] = _Cache(limits.cache_size * 7 // 8)
        self._decoded: _Cache[Page[Any]] = _Cache(limits.cache_size // 8)

    def index(self, extent: Extent) -> Page[Extent]:
        key = extent.hash + b"i"
        return self._decoded.get(key) or self._load(extent, (), Page[Extent], key)

    def page(self, places: Sequence[Extent], position: int) -> Page[bytes]:
        """A request for the page also brings the neighbours that lie close to it in its pack."""
        extent = places[position]
        if page := self._decoded.get(extent.hash):
            return page
        start = position - position % _READ_AHEAD
        return self._load(extent, places[start : start + _READ_AHEAD], Page[bytes], extent.hash)

    def write(self, page: Page[Any], series: packs.PackSeries) -> Extent:
        data = encode(page)
        stored = packs.compress_if_it_pays(data)
        extent = series.add(stored, len(data), hash_of(data))
        self._stored.put(extent.hash, stored, len(stored))
        return extent

    def demote(self, extent: Extent) -> None:
        """A newer page has replaced this one, so it is the first to leave the cache."""
        self._stored.demote(extent.hash)
        self._decoded.demote(extent.hash)

    def _load(
        self, extent: Extent, neighbours: Sequence[Extent], kind: type[Page[Value]], key: bytes
    ) -> Page[Value]:
        try:
            stored = self._stored.get(extent.hash) or self._fetch(extent, neighbours)
            data = packs.unpack(extent, stored)
        except DamageError:  # never trust a bad copy in the cache
            stored = self._fetch(extent, ())
            data = packs.unpack(extent, stored)
        page = decode(data, kind)
        if len(page.keys) != len(page.values) or any(map(operator.ge, page.keys, page.keys[1:])):
            raise DamageError("a page of its table is out of order")
        self._decoded.put(key, page, extent.size + _ROW_OVERHEAD * len(page.keys))
        return page

    def _fetch(self, extent: Extent, neighbours: Sequence[Extent]) -> bytes:
        wanted = [e for e in neighbours if e.pack == extent.pack and e.hash not in self._stored]
        groups = packs.group_reads([extent, *wanted], self.limits.chunk_size)
        fetched = dict(packs.fetch(self.backend, next(g for g in groups if extent in g)))
        for place, stored in fetched.items():
            self._stored.put(place.hash, stored, len(stored))
        return fetched[extent]


class _Cache(Generic[Value]):
    """By hash. What was used longest ago leaves first."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._items

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: bytes, value: Value, size: int) -> None:
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1] - size
            self._items[key] = value, size
            while self._room < 0 and len(self._items) > 2:
                self._room += self._items.popitem(last=False)[1][1]

    def demote(self, key: bytes) -> None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key, last=False)
