"""Packs: how pieces go into them, and come out again in few requests and with hashes checked."""

import contextlib
import io
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

import zstandard

from syncd.config.units import KIB, MIB
from syncd.store.backends import Backend
from syncd.store.entries import Extent, Width, hash_of
from syncd.store.errors import DamageError
from syncd.store.format import decompress
from syncd.store.limits import LARGEST_EXTENT

_SAMPLE = 16 * KIB
# Floats shrink by a fifth at best this way, and are left to byte planes. Text does better.
_WORTHWHILE = 0.7
# Reading across a gap of this size is cheaper than another request.
_GAP = MIB

_this_thread = threading.local()


def name_of(pack: bytes) -> str:
    return f"packs/{pack.hex()}"


def compress_if_it_pays(data: bytes) -> bytes:
    if len(data) > 4 * _SAMPLE:
        middle = len(data) // 2
        if len(_compress(data[middle : middle + _SAMPLE])) > _WORTHWHILE * _SAMPLE:
            return data
    compressed = _compress(data)
    if len(compressed) > _WORTHWHILE * len(data):
        return data
    return bytes(memoryview(compressed))  # the library's has room for the whole input


def _compress(data: bytes) -> bytes:
    """Making a compressor takes longer than a small file does, and threads cannot share one."""
    if not hasattr(_this_thread, "compressor"):
        _this_thread.compressor = zstandard.ZstdCompressor(level=1)
    compressed: bytes = _this_thread.compressor.compress(data)
    return compressed


class Pack:
    """A pack that is being filled. Its extents are known before it is sent."""

    def __init__(self) -> None:
        # Starting with the time keeps the rows of recent packs on one page of the table.
        self.id = (time.time_ns() // 10**6).to_bytes(6) + secrets.token_bytes(10)
        self.length = 0
        self._pieces: list[bytes] = []

    def add(
        self, stored: bytes, size: int, digest: bytes, width: Width = 0, base: Extent | None = None
    ) -> Extent:
        extent = Extent(self.id, self.length, len(stored), size, digest, width, base)
        self._pieces.append(stored)
        self.length += len(stored)
        return extent

    def send(self, backend: Backend) -> None:
        # Multipart parsers can take a last carriage return for part of the boundary.
        padding = [b"\n"] if self._pieces[-1].endswith(b"\r") else []
        self._pieces = [b"".join(self._pieces + padding)]  # or we would hold it twice
        backend.write(name_of(self.id), self._pieces[0])


class PackSeries:
    """Fills packs in turn from one thread, and sends each when it is full."""

    def __init__(self, backend: Backend, pack_size: int) -> None:
        self._backend = backend
        self._pack_size = pack_size
        self._pack = Pack()

    def add(self, stored: bytes, size: int, digest: bytes, width: Width = 0) -> Extent:
        extent = self._pack.add(stored, size, digest, width)
        if self._pack.length >= self._pack_size:
            self.flush()
        return extent

    def flush(self) -> None:
        if self._pack.length:
            self._pack.send(self._backend)
            self._pack = Pack()


def group_reads(extents: Iterable[Extent], at_most: int) -> list[list[Extent]]:
    """Groups of distinct extents that one request of `at_most` bytes can fetch, or lone ones.

    The deltas of a group stand for no more than that either, since their bases come on top.
    """
    groups: list[list[Extent]] = []
    of_bases = 0
    for extent in sorted(set(extents), key=lambda extent: (extent.pack, extent.offset)):
        group, of_its_base = groups[-1] if groups else None, extent.size if extent.base else 0
        if (
            group
            and group[0].pack == extent.pack
            and extent.offset + extent.length - group[0].offset <= at_most
            and extent.offset - (group[-1].offset + group[-1].length) <= _GAP
            and of_bases + of_its_base <= at_most
        ):
            group.append(extent)
            of_bases += of_its_base
        else:
            groups.append([extent])
            of_bases = of_its_base
    return groups


def fetch(backend: Backend, group: Sequence[Extent]) -> Iterator[tuple[Extent, bytes]]:
    """Each extent of a group with its bytes as they are stored, unchecked."""
    start = group[0].offset
    end = max(extent.offset + extent.length for extent in group)
    try:
        data = backend.read(name_of(group[0].pack), (start, end))
    except FileNotFoundError:
        raise DamageError(f"{name_of(group[0].pack)} is missing") from None
    for extent in group:
        yield extent, data[extent.offset - start : extent.offset - start + extent.length]


def unpack(extent: Extent, stored: bytes, stored_base: bytes = b"") -> bytes:
    """The bytes that an extent stands for, checked against its hash."""
    with contextlib.suppress(DamageError):
        data = _decode(extent, stored, stored_base)
        if len(data) == extent.size and hash_of(data) == extent.hash:
            return data
    if extent.base:
        unpack(extent.base, stored_base)  # which may be the one to name
    raise DamageError(f"{name_of(extent.pack)} has wrong bytes at offset {extent.offset}")


def read_group(backend: Backend, group: Sequence[Extent]) -> Iterator[tuple[Extent, bytes]]:
    return ((extent, data) for extent, _, data in read_checked(backend, group))


def read_checked(
    backend: Backend, group: Sequence[Extent]
) -> Iterator[tuple[Extent, bytes, bytes]]:
    """Each extent, its stored bytes, and those that they stand for.

    One bad transfer is no damage, so wrong bytes are fetched once more.
    """
    of_bases = group_reads((extent.base for extent in group if extent.base), LARGEST_EXTENT)
    bases = dict(pair for bases in of_bases for pair in fetch(backend, bases))
    for extent, stored in fetch(backend, group):
        pieces = [stored, *([bases[extent.base]] if extent.base else ())]
        try:
            data = unpack(extent, *pieces)
        except DamageError:
            pieces = [next(fetch(backend, [needed]))[1] for needed in extent.needs]
            data = unpack(extent, *pieces)
        yield extent, pieces[0], data


def _decode(extent: Extent, stored: bytes, stored_base: bytes = b"") -> bytes:
    if not extent.width:
        return decompress(stored, extent.size) if extent.length < extent.size else stored
    from syncd.store import planes  # NumPy is slow to import

    old = None
    if base := extent.base:
        old = (
            planes.decode(stored_base, base.size, base.width)
            if base.width
            else planes.blocks_of(_decode(base, stored_base))
        )
    # Unlike a join it never holds the piece twice, and at its full size it never has to move.
    output = io.BytesIO(bytes(extent.size))
    output.writelines(planes.decode(stored, extent.size, extent.width, old))
    return output.getvalue()
