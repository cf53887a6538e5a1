"""Finds the whole records of an offline W&B log, which has the layout of a LevelDB log.

The file is a row of 32 KiB blocks, and the first begins with a header. A record is one
checksummed fragment, or several if it crosses the end of a block.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

_HEADER = b":W&B\xe1\xbe\0"
_BLOCK = 32 << 10
_FRAGMENT = struct.Struct("<IHB")
_DAMAGED, _FULL, _FIRST, _MIDDLE, _LAST = 0, 1, 2, 3, 4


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
    for kind, end, _ in _fragments(partial(os.pread, descriptor), start, size):
        if kind not in ((_MIDDLE, _LAST) if is_inside else (_FULL, _FIRST)):
            break
        is_inside = kind in (_FIRST, _MIDDLE)
        if not is_inside:
            whole = end
    return whole


def records(
    file: BinaryIO, start: int, longest: int, *, is_closed: bool = False
) -> Iterator[tuple[int, bytes | str]]:
    """The end of each whole record, and its content or why it is lost. Damage costs its block."""

    def read(length: int, offset: int) -> bytes:
        file.seek(offset)
        return file.read(length)

    size, content = file.seek(0, os.SEEK_END), None
    for kind, end, data in _fragments(read, start or len(_HEADER), size):
        if kind == _DAMAGED:
            if end > size and not is_closed:
                return  # a network filesystem may show a block before its bytes
            content = None
            yield min(end, size), "its checksum is wrong, so the rest of its 32 KiB block is lost"
            continue
        if kind in (_FULL, _FIRST):
            content = bytearray()
        if content is not None:  # else its start was lost
            content += data if len(content) <= longest else b""
            if kind in (_FULL, _LAST):
                too_long = f"it is longer than {longest >> 20} MiB"
                yield end, bytes(content) if len(content) <= longest else too_long
                content = None


def _fragments(
    read: Callable[[int, int], bytes], start: int, size: int
) -> Iterator[tuple[int, int, bytes]]:
    """The kind, the end and the data of each fragment, up to the first that is cut."""
    while start < size:
        room = _BLOCK - start % _BLOCK
        block = read(min(room, size - start), start)
        at = 0
        while room - at >= _FRAGMENT.size:  # less than that is padding
            if len(block) - at < _FRAGMENT.size:
                return
            checksum, length, kind = _FRAGMENT.unpack_from(block, at)
            data_at = at + _FRAGMENT.size
            at = data_at + length
            if len(block) < at <= room:
                return
            # The checksum covers the kind too, which is the byte before the data.
            if at > room or zlib.crc32(block[data_at - 1 : at]) != checksum:
                yield _DAMAGED, start + room, b""
                break
            yield kind, start + at, block[data_at:at]
        start += room
