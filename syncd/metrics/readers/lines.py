"""Resumable reading of text a line at a time, whatever its encoding and line ends."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Generic, TypeVar

import msgspec

from syncd.base.text import byte_order_mark, decode
from syncd.metrics.readers import limits
from syncd.metrics.readers.protocol import Batch, ReadRequest, Record, Skipped
from syncd.metrics.readers.values import BrokenRecordError

_LINE_ENDS = {
    "utf-8": re.compile(rb"[\r\n]"),
    "utf-16-le": re.compile(rb"[\r\n]\0"),
    "utf-16-be": re.compile(rb"\0[\r\n]"),
}


class Place(msgspec.Struct):
    """The memo of a line reader: what the bytes before the offset have shown."""

    encoding: str = "utf-8"
    line: int = 1
    after_return: bool = False
    overlong: bool = False
    step_key: str | None = None


P = TypeVar("P", bound=Place)


class LineReader(ABC, Generic[P]):
    """A reader of a format whose records are lines. Subclasses say what a line means."""

    place_type: type[P]

    @abstractmethod
    def parse(self, line: str, place: P, step_key: str | None) -> Iterable[Record | Skipped]:
        """What a line holds, noting in `place` what later lines need.

        May raise `BrokenRecordError`. `step_key` is the user's choice.
        """

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        offset = request.offset
        if offset and request.memo:
            place = msgspec.msgpack.decode(request.memo, type=self.place_type)
        else:
            place = self.place_type()
        if offset == 0:
            file.seek(0)
            place.encoding, offset = byte_order_mark(file.read(3))
        found: list[Record | Skipped] = []
        for data, end in _split(file, offset, place.encoding):
            if end or place.overlong or len(data) > limits.RECORD_BYTES:
                found += self._take(data, end, place, request.step_key)
            elif request.closed and (last := self._try_tail(data, place, request.step_key)):
                place, records = last
                found += records
            else:
                break
            offset += len(data) + len(end)
        return Batch(
            records=[item for item in found if isinstance(item, Record)],
            offset=offset,
            memo=msgspec.msgpack.encode(place),
            skipped=[item for item in found if isinstance(item, Skipped)],
            step_key=request.step_key or place.step_key,
        )

    def _take(
        self, data: bytes, end: bytes, place: P, step_key: str | None
    ) -> list[Record | Skipped]:
        found = [] if place.overlong else list(self._parse_bytes(data, place, step_key))
        # Each half of CRLF ends a line by itself, so that no read has to wait between them.
        second_half = place.after_return and not data and b"\n" in end
        if end and not second_half:
            place.line += 1
        place.after_return = b"\r" in end
        place.overlong = not end
        return found

    def _try_tail(
        self, data: bytes, place: P, step_key: str | None
    ) -> tuple[P, list[Record | Skipped]] | None:
        """A last line without its end is consumed only if it is a row; it may yet be finished."""
        after = msgspec.structs.replace(place, after_return=False)
        found = list(self._parse_bytes(data, after, step_key))
        return (after, found) if any(isinstance(item, Record) for item in found) else None

    def _parse_bytes(
        self, data: bytes, place: P, step_key: str | None
    ) -> Iterator[Record | Skipped]:
        if len(data) > limits.RECORD_BYTES:
            yield Skipped(place.line, f"it is longer than {limits.RECORD_BYTES // 2**20} MiB")
            return
        # A crash can leave a hole of NULs, and joined files leave their marks mid-way.
        line = decode(data, place.encoding).lstrip("\0\ufeff")
        try:
            if line.strip(" \t\x1a"):
                yield from self.parse(line, place, step_key)
        except BrokenRecordError as error:
            yield Skipped(place.line, str(error))


def _split(file: BinaryIO, offset: int, encoding: str) -> Iterator[tuple[bytes, bytes]]:
    """One batch of lines, each with its end. The last has none if it is unfinished or too long."""
    width = len("\n".encode(encoding))
    file.seek(offset)
    buffer = bytearray()
    start = 0
    while start == 0 and len(buffer) <= limits.RECORD_BYTES + width:
        searched = len(buffer) - len(buffer) % width
        more = file.read(limits.BATCH_BYTES)
        if not more:
            if whole := len(buffer) - len(buffer) % width:
                yield bytes(buffer[:whole]), b""
            return
        buffer += more
        for end in _LINE_ENDS[encoding].finditer(buffer, searched):
            if end.start() % width == 0:
                yield bytes(buffer[start : end.start()]), bytes(end[0])
                start = end.end()
    if start == 0:
        yield bytes(buffer[: len(buffer) - len(buffer) % width]), b""
