"""Tells from a sample whether a piece is made of floats, and how wide they are."""

from collections.abc import Callable
from typing import NamedTuple

import zstandard

from syncd.config.units import KIB
from syncd.store.entries import Width

HUFFMAN = zstandard.ZstdCompressionParameters(strategy=1, min_match=7, hash_log=6, window_log=17)
"""Exponents do not repeat in runs, so looking for matches would only cost time and bytes."""

_STRIPES, _STRIPE = 4, 8 * KIB
_WORTHWHILE = 0.95


class Floats(NamedTuple):
    width: Width

    share: float
    """Of the bytes, that byte planes would leave."""


def sample_of(read: Callable[[int, int], bytes], size: int) -> bytes:
    """Stripes from all over a piece. `read` takes an offset and a length."""
    step = size // _STRIPES // 4 * 4
    return b"".join(read(number * step, min(step, _STRIPE)) for number in range(_STRIPES))


def floats_in(sample: bytes) -> Floats | None:
    """None for what planes do not shrink, or shrink less than plain compression, as text."""
    compress = zstandard.ZstdCompressor(compression_params=HUFFMAN).compress
    planes = [min(len(plane), len(compress(plane))) for plane in (sample[n::4] for n in range(4))]
    if not sum(planes) < _WORTHWHILE * len(sample):
        return None
    if len(zstandard.compress(sample, 1)) < sum(planes):
        return None
    halves_differ = abs(planes[0] - planes[2]) + abs(planes[1] - planes[3]) > len(sample) / 32
    return Floats(4 if halves_differ else 2, sum(planes) / len(sample))
