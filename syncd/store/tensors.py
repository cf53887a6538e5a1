"""Where a file's tensors lie, by its safetensors header or zip directory. Nothing is unpickled.

The answer only chooses where the file is cut, so a header that lies costs bytes and no more.
"""

import io
import os
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

import msgspec

from syncd.config.units import MIB
from syncd.store.entries import Source

LARGEST_HEADER = 4 * MIB
MOST_TENSORS = 20_000

_LOCAL_HEADER = struct.Struct("<26xHH")
_NONSENSE = (
    ValueError, OverflowError, RecursionError, NotImplementedError, struct.error,
    msgspec.DecodeError, zipfile.BadZipFile,
)  # fmt: skip

Span = tuple[int, int]


class _Tensor(msgspec.Struct, gc=False):
    data_offsets: Span | str = ""  # the metadata has only texts


def tensors_in(source: Source, smallest: int) -> list[Span]:
    """The start and end of each tensor of at least this size, in order; none if in doubt."""
    if source.size <= smallest:
        return []
    start = source.read(0, min(9, source.size))
    try:
        if start.startswith(b"PK\3\4"):
            spans = sorted(_stored_members(source, smallest))
        elif start[8:] == b"{":
            spans = sorted(_safetensors(source, int.from_bytes(start[:8], "little"), smallest))
        else:
            return []
    except _NONSENSE:
        return []
    edges = [0, *(edge for span in spans for edge in span), source.size]
    return spans if edges == sorted(edges) and len(spans) <= MOST_TENSORS else []


def _safetensors(source: Source, length: int, smallest: int) -> Iterator[Span]:
    header = msgspec.json.decode(_read(source, 8, length), type=dict[str, _Tensor | None])
    for span in (tensor.data_offsets for tensor in header.values() if tensor):
        if not isinstance(span, str) and span[1] - span[0] >= smallest:
            yield 8 + length + span[0], 8 + length + span[1]


def _stored_members(source: Source, smallest: int) -> Iterator[Span]:
    with zipfile.ZipFile(_Stream(source)) as archive:
        large = [member for member in archive.infolist() if member.compress_size >= smallest]
    for member in large if len(large) <= MOST_TENSORS else ():
        if member.compress_type == zipfile.ZIP_STORED:
            header = _read(source, member.header_offset, _LOCAL_HEADER.size)
            start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
            yield start, start + member.compress_size


def _read(source: Source, offset: int, length: int) -> bytes:
    if not (0 <= offset <= offset + length <= source.size and length <= LARGEST_HEADER):
        raise ValueError("not a header that is worth reading")
    return source.read(offset, length)


class _Stream(io.RawIOBase):
    """What `zipfile` needs to read a directory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        left = self._source.size - self._position
        data = _read(self._source, self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data
