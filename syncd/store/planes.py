"""Byte planes and deltas: the lossless coding of floats, as docs/format.md describes it.

Floats of one tensor have much the same exponents, and those of its next save much the same high
bits. Grouping each byte of the words with its like lets Zstandard find that.
"""

import io
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from syncd.config.units import KIB
from syncd.store.errors import DamageError
from syncd.store.sampling import HUFFMAN

BLOCK = 512 * KIB
"""A piece is coded in blocks, which stay in the CPU's cache and bound the memory."""

_WORTHWHILE = 0.97
_RETRY_EVERY = 4  # blocks, for a plane that did not shrink

Blocks = Iterable[bytes | memoryview | None]
_NO_BASE: Blocks = repeat(None)


def blocks_of(data: bytes) -> Iterator[memoryview]:
    return (memoryview(data)[start : start + BLOCK] for start in range(0, len(data), BLOCK))


def encode(data: bytes, width: int, base: Blocks | None = None) -> bytes:
    """`base` gives the blocks of a piece of the same size."""
    compress = zstandard.ZstdCompressor(
        1, compression_params=HUFFMAN if base is None else None
    ).compress
    output, skipped = io.BytesIO(), set[int]()
    for number, (block, old) in enumerate(zip(blocks_of(data), base or _NO_BASE, strict=False)):
        words = _words(block, width)
        if old is not None:
            difference = (words - _words(old, width)).view(f"<i{width}")
            words = (difference << 1) ^ (difference >> (8 * width - 1))
        skipped = skipped if number % _RETRY_EVERY else set()
        for place in range(width):
            plane = (words >> 8 * place if place else words).astype(np.uint8).data
            if place not in skipped:
                if len(frame := compress(plane)) < _WORTHWHILE * len(plane):
                    plane = memoryview(frame)
                else:
                    skipped.add(place)
            output.write(len(plane).to_bytes(4, "little"))
            output.write(plane)
        output.write(block[words.nbytes :])
    return output.getvalue()


def decode(
    stored: bytes, size: int, width: int, base: Blocks | None = None
) -> Iterator[memoryview]:
    """The blocks of a piece. The caller checks their hash."""
    source, decompress = io.BytesIO(stored), zstandard.ZstdDecompressor().decompress
    for start, old in zip(range(0, size, BLOCK), base or _NO_BASE, strict=False):
        count, rest = divmod(min(BLOCK, size - start), width)
        block = np.empty(count * width + rest, np.uint8)
        try:
            for place in range(width):
                plane = source.read(int.from_bytes(source.read(4), "little"))
                if len(plane) < count == zstandard.frame_content_size(plane):
                    plane = decompress(plane)
                block[place : count * width : width] = np.frombuffer(plane, np.uint8, count)
            block[count * width :] = np.frombuffer(source.read(rest), np.uint8, rest)
            if old is not None:
                words = _words(block.data, width)
                words[:] = _words(old, width) + ((words >> 1) ^ -(words & 1))
        except (ValueError, zstandard.ZstdError) as error:
            raise DamageError(f"byte planes cannot be decoded: {error}") from error
        yield block.data


def _words(block: bytes | memoryview, width: int) -> NDArray[Any]:
    return np.frombuffer(block, f"<u{width}", len(block) // width)
