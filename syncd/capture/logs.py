"""The one table of what a log is, for capture and the readers, and where its records end."""

import csv
import os
import re
import struct
from collections.abc import Iterator
from enum import Enum, auto

from syncd.capture import leveldb_log
from syncd.capture.formats import is_json

_BLOCK = 1 << 20
_OPENS_A_FIELD = re.compile(rb'(^|[,;\t])"')
_EVENT_FRAMING = 16  # a length and two checksums
_LONGEST_STUMP = 64 * _BLOCK


class LogFormat(Enum):
    CONSOLE = auto()
    JSON_LINES = auto()
    TABLE = auto()
    EVENTS = auto()
    WANDB = auto()


# A name, where its records end, and the reader that may find rows in it. The first row counts.
_TABLE = (
    (
        r".*\.(jsonl|ndjson|log\.json)|(progress|metrics|scalars|log)\.json",
        LogFormat.JSON_LINES,
        "jsonl",
    ),
    (r"(result|history)\.json", LogFormat.JSON_LINES, None),
    (r".*\.[ct]sv|progress\.txt", LogFormat.TABLE, "csv"),
    (r".*\.tfevents\..*", LogFormat.EVENTS, "tensorboard"),
    (r".*\.wandb", LogFormat.WANDB, None),
    (r"log\.txt", LogFormat.CONSOLE, "jsonl"),
    (r"training\.log", LogFormat.CONSOLE, "csv"),
    (r".*\.(log|out|err|stdout|stderr)|stdout|stderr|log", LogFormat.CONSOLE, None),
    (
        r"(.*[-_.])?(logs?|out|output|err|errors?|stdout|stderr|console)([-_.].*)?\.txt",
        LogFormat.CONSOLE,
        None,
    ),
)
_ROWS = [(re.compile(pattern, re.DOTALL), form, reader) for pattern, form, reader in _TABLE]
_ENDINGS = ("log", "out", "err", ".txt", ".jsonl", "json", ".csv", ".tsv", ".wandb")


def log_format(name: str) -> LogFormat | None:
    """The format of a log with this name; None if it is not one."""
    return _row_of(name)[0]


def reader_of(name: str) -> str | None:
    """The built-in reader that claims a log with this name."""
    return _row_of(name)[1]


def may_be_a_log(name: str) -> bool:
    """Most names fail this, and quickly. No built-in reader claims those."""
    name = name.lower()
    return name.endswith(_ENDINGS) or ".tfevents." in name


def _row_of(name: str) -> tuple[LogFormat | None, str | None]:
    if may_be_a_log(name):
        for pattern, form, reader in _ROWS:
            if pattern.fullmatch(name.lower()):
                return form, reader
    return None, None


def belies_its_name(descriptor: int, form: LogFormat) -> bool:
    """Whether the content is not made of records: a binary `a.out`, an indented `result.json`."""
    start = os.pread(descriptor, 512, 0)
    if form is LogFormat.EVENTS:
        return start[4:8].strip(b"\0") != b""
    if form is LogFormat.WANDB:
        return not leveldb_log.is_wandb_log(start)
    if form is LogFormat.JSON_LINES and re.match(rb"\s*[\[{]\s*\n", start):
        return True
    return b"\0" in start.lstrip(b"\0")  # leading zeros: a log truncated under its writer


def end_of_records(descriptor: int, form: LogFormat, start: int, size: int) -> int:
    """The end of the last whole record in `size` bytes, of which those up to `start` are whole."""
    if form is LogFormat.EVENTS:
        return _end_of_events(descriptor, start, size)
    if form is LogFormat.WANDB:
        return leveldb_log.end_of_records(descriptor, start, size)
    end = _end_of_lines(descriptor, start, size, b"\n\r" if form is LogFormat.CONSOLE else b"\n")
    return _before_open_quote(descriptor, start, end) if form is LogFormat.TABLE else end


def ends_a_line(descriptor: int, size: int) -> bool:
    return not size or os.pread(descriptor, 1, size - 1) == b"\n"


def start_of_a_stump(descriptor: int, form: LogFormat, start: int, size: int) -> int | None:
    """Where a closed log's unfinished last record starts; None if all of the file is to be taken.

    A file whose other records do not parse is no such log, whatever its name.
    """
    if form is LogFormat.CONSOLE:
        return None
    if form in {LogFormat.EVENTS, LogFormat.WANDB}:
        end = end_of_records(descriptor, form, start, size)
        return end if 0 < end < size else None
    end = _end_of_lines(descriptor, 0, size, b"\n")
    if (
        size - end > _LONGEST_STUMP
        or not (tail := b"".join(_blocks(descriptor, end, size))).strip()
    ):
        return None
    sample = os.pread(descriptor, min(end, _BLOCK), 0)
    sample = sample[: sample.rfind(b"\n") + 1]
    if form is LogFormat.TABLE:
        return end if _is_short_of_a_row(tail, sample) else None
    lines = [line for line in sample.splitlines() if line.strip()][:100]
    are_records = all(map(is_json, lines)) and tail.lstrip().startswith(b"{")
    return end if are_records and not is_json(tail) else None


def _end_of_lines(descriptor: int, start: int, size: int, terminators: bytes) -> int:
    while size > start:
        offset = max(start, size - (64 << 10))
        block = os.pread(descriptor, size - offset, offset)
        if (last := max(map(block.rfind, terminators))) >= 0:
            return offset + last + 1
        size = offset
    return start


def _before_open_quote(descriptor: int, start: int, end: int) -> int:
    """A quoted cell may span lines, so not every line's end is a record's."""
    if sum(block.count(b'"') for block in _blocks(descriptor, start, end)) % 2 == 0:
        return end
    offset = max(start, end - _BLOCK)
    cut = end
    for line in reversed(os.pread(descriptor, end - offset, offset).splitlines(keepends=True)):
        cut -= len(line)
        if line.count(b'"') % 2 and _OPENS_A_FIELD.search(line):
            return cut
    return end  # a stray quote, as in 5" disk


def _is_short_of_a_row(tail: bytes, sample: bytes) -> bool:
    """Whether all rows of the sample have as many cells, and the tail has fewer."""
    # Only the punctuation matters, and Latin-1 takes any byte.
    lines = sample.decode("latin-1").lstrip().split("\n")[:-1]
    delimiter = max(",;\t", key="".join(lines[:1]).count)

    def widths(rows: list[str]) -> set[int]:
        try:
            return {len(row) for row in csv.reader(rows, delimiter=delimiter, strict=True) if row}
        except csv.Error:
            return set()

    usual = widths(lines)
    return len(usual) == 1 and max(widths([tail.decode("latin-1")]), default=0) < max(usual)


def _end_of_events(descriptor: int, start: int, size: int) -> int:
    block, block_start = b"", start
    while start + _EVENT_FRAMING <= size:
        if start + 8 > block_start + len(block):
            block, block_start = os.pread(descriptor, _BLOCK, start), start
            if len(block) < 8:
                break
        (length,) = struct.unpack_from("<Q", block, start - block_start)
        if start + _EVENT_FRAMING + length > size:
            break
        start += _EVENT_FRAMING + length
    return start


def _blocks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _BLOCK):
        yield os.pread(descriptor, min(_BLOCK, end - offset), offset)
