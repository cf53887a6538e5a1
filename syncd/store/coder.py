"""Chooses how each piece is stored: as it is, compressed, in byte planes, or as a delta."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal, NamedTuple

from blake3 import blake3

from syncd.base import linux
from syncd.base.parallel import FairSlots
from syncd.store.bases import Bases
from syncd.store.entries import Extent, Width
from syncd.store.packs import compress_if_it_pays
from syncd.store.sampling import Floats, floats_in, sample_of
from syncd.store.tradeoff import Tradeoff

Compress = Literal["auto", "on", "off"]

# Both are shares of what byte planes alone would leave. Between them, the piece is the new base.
_WORTH_A_DELTA = 0.8
_FUTILE = 0.9
_RETRY_ONE_IN = 8  # of the slots where deltas were futile, since a learning rate falls


class Coded(NamedTuple):
    stored: bytes
    width: Width = 0
    base: Extent | None = None


class Coder:
    """Thread-safe. `find` gives the stored piece with a hash and a size, if it may be named."""

    def __init__(
        self,
        compress: Compress,
        tradeoff: Tradeoff,
        bases: Bases | None,
        find: Callable[[bytes, int], Extent | None],
    ) -> None:
        self._compress = compress
        self._tradeoff = tradeoff
        self._turns = FairSlots(tradeoff.coders)
        self._bases = bases
        self._find = find

    def plain(self, data: bytes) -> Coded:
        """As format 1 allows."""
        return Coded(data if self._compress == "off" else compress_if_it_pays(data))

    def code(self, data: bytes, digest: bytes, slot: str) -> Coded:
        """With no `slot`, the piece neither gets a base nor becomes one."""
        if self._is_wanted():
            sample = sample_of(lambda at, length: data[at : at + length], len(data))
            if floats := floats_in(sample):
                # More threads than cores would all finish late, with the link idle until then.
                with self._turns:
                    if self._is_wanted():
                        return self._code_floats(data, digest, slot, sample, floats)
        return self.plain(data)

    def _is_wanted(self) -> bool:
        return self._compress == "on" or (self._compress == "auto" and self._tradeoff.pays())

    def _code_floats(
        self, data: bytes, digest: bytes, slot: str, sample: bytes, floats: Floats
    ) -> Coded:
        from syncd.store import planes  # NumPy is slow to import

        started, bases, coded = time.monotonic(), self._bases if slot else None, None
        is_futile = bool(bases and bases.has_given_up(slot) and digest[0] % _RETRY_ONE_IN)
        if bases and (base := bases.open(slot, len(data))):
            with contextlib.suppress(OSError, ValueError), base:  # or the copy is cut short
                share = _share_left_by_a_delta(sample, floats, base, len(data))
                coded = self._delta(data, floats.width, base) if share < _WORTH_A_DELTA else None
                is_futile = share > _FUTILE
        if not coded:
            coded = Coded(planes.encode(data, floats.width), floats.width)
            if bases:
                bases.hold(slot, b"" if is_futile else data)
        self._tradeoff.note(len(data) - len(coded.stored), time.monotonic() - started)
        return coded if len(coded.stored) < len(data) else Coded(data)

    def _delta(self, data: bytes, width: Width, base: BinaryIO) -> Coded | None:
        from syncd.store import planes

        digest = blake3()

        def blocks() -> Iterator[bytes]:
            # The very bytes that are subtracted are hashed, whatever happens to the copy.
            for start in range(0, len(data), planes.BLOCK):
                digest.update(block := os.pread(base.fileno(), planes.BLOCK, start))
                yield block

        stored = planes.encode(data, width, blocks())
        linux.drop_from_cache(base.fileno())
        extent = self._find(digest.digest(), len(data))
        return Coded(stored, width, extent) if extent and not extent.base else None


def _share_left_by_a_delta(sample: bytes, floats: Floats, base: BinaryIO, size: int) -> float:
    from syncd.store import planes

    old = sample_of(lambda at, length: os.pread(base.fileno(), length, at), size)
    return len(planes.encode(sample, floats.width, [old])) / len(sample) / floats.share
