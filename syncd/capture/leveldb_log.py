"""Finds the whole records of an offline W&B log, which has the layout of a LevelDB log.

The file is a row of 32 KiB blocks, and the first begins with a header. A record is one
checksummed fragment, or several if it crosses the end of a block.
"""

import os
import struct
import zlib
from collections.abc import Iterator

_HEADER = b":W&B\xe1\xbe\0"
_BLOCK = 32 << 10
_FRAGMENT = struct.Struct("<IHB")
_FULL, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def is_wandb_log(start: bytes) -> bool:
    """Whether a file that starts with these bytes, seven at least, is such a log."""
    return start.startswith(_HEADER)


def end_of_records(descriptor: int, start: int, size: int) -> int:
    """The end of the last whole record within `size` bytes. Nothing after damage counts.

    `start` is 0 or the end of a whole record. The header alone counts as one.
    """
    if start == 0:
        if not is_wandb_log(os.pread(descriptor, min(size, len(_HEADER)), 0)):
            return 0
        start = len(_HEADER)
    whole, is_inside = start, False
    for kind, end in _fragments(descriptor, start, size):
        if kind not in ((_MIDDLE, _LAST) if is_inside else (_FULL, _FIRST)):
            break
        is_inside = kind in (_FIRST, _MIDDLE)
        if not is_inside:
            whole = end
    return whole


def _fragments(descriptor: int, start: int, size: int) -> Iterator[tuple[int, int]]:
    """The kind and the end of each fragment, up to the first that is cut or damaged."""
    while start < size:
        room = _BLOCK - start % _BLOCK
        block = os.pread(descriptor, min(room, size - start), start)
        at = 0
        while room - at >= _FRAGMENT.size:  # less than that is padding
            if len(block) - at < _FRAGMENT.size:
                return
            checksum, length, kind = _FRAGMENT.unpack_from(block, at)
            data_at = at + _FRAGMENT.size
            at = data_at + length
            # The checksum covers the kind too, which is the byte before the data.
            if at > len(block) or zlib.crc32(block[data_at - 1 : at]) != checksum:
                return
            yield kind, start + at
        start += room
