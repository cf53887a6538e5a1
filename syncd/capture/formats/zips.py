"""The checks of zips, and of those that torch writes.

An exception that unwinds the writer closes a zip properly, so an end record proves little.
Torch's `version` entry proves no more, since closing adds it.
"""

import struct
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from syncd.capture.formats.inspection import CUT_SHORT, UNCHECKED, Contents, Inspection
from syncd.capture.formats.pickles import Walk

_LOCAL, _CENTRAL, _END = b"PK\3\4", b"PK\1\2", b"PK\5\6"
_END_64, _LOCATOR_64 = b"PK\6\6", b"PK\6\7"
STARTS = (_LOCAL, _END)

_END_SIZE, _LOCATOR_SIZE, _LOCAL_SIZE = 22, 20, 30
_CENTRAL_RECORD = struct.Struct("<4s6xH8xIIHHH8xI")
_IN_ZIP64_FIELD = 0xFFFFFFFF
_LONGEST_COMMENT = 0xFFFF
_LARGEST_DIRECTORY = 16 << 20

_TORCH_PADDING = b"FB"
_ADDED_ON_CLOSING = {b"version", b"byteorder", b".data/version", b".data/serialization_id"}
_STRINGS = {"BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING", "BINSTRING"}
_LONGEST_KEY = 64


class _Directory(NamedTuple):
    members: int
    size: int
    at: int


class _Entry(NamedTuple):
    is_compressed: bool
    size: int
    at: int


def inspect(contents: Contents) -> Inspection:
    end = _find_end(contents)
    if end is None:
        return CUT_SHORT
    directory = _find_directory(contents, end)
    if directory is None:
        return UNCHECKED
    return replace(_inspect_torch(contents, directory), members=directory.members)


def _find_end(contents: Contents) -> int | None:
    offset = max(0, contents.size - _END_SIZE - _LONGEST_COMMENT)
    tail = contents.read(offset, contents.size - offset)
    at, padding_at = len(tail), len(tail.rstrip(b"\0"))
    while (at := tail.rfind(_END, 0, at)) >= 0:
        # Weights can hold the signature by chance. A true record is followed by its comment alone.
        comment = int.from_bytes(tail[at + _END_SIZE - 2 : at + _END_SIZE], "little")
        if padding_at <= at + _END_SIZE + comment <= len(tail):
            return offset + at
    return None


def _find_directory(contents: Contents, end: int) -> _Directory | None:
    """None if it is not where the record says, as with the record of a zip inside this one."""
    number = contents.number
    directory = _Directory(number(end + 10, 2), number(end + 12, 4), number(end + 16, 4))
    if contents.read(end - _LOCATOR_SIZE, 4) == _LOCATOR_64:
        end = number(end - _LOCATOR_SIZE + 8, 8)
        if contents.read(end, 4) != _END_64:
            return None
        directory = _Directory(number(end + 32, 8), number(end + 40, 8), number(end + 48, 8))
    return directory if directory.at + directory.size == end else None


def _entries(contents: Contents, directory: _Directory, folder: bytes) -> dict[bytes, _Entry]:
    """By their names inside `folder`. Empty if any is outside it, or makes no sense."""
    entries, at = {}, directory.at
    while at < directory.at + directory.size:
        record = contents.read(at, _CENTRAL_RECORD.size)
        if len(record) < _CENTRAL_RECORD.size:
            return {}
        mark, method, packed, size, named, extra, comment, local = _CENTRAL_RECORD.unpack(record)
        at += len(record)
        name = contents.read(at, named)
        if mark != _CENTRAL or not name.startswith(folder):
            return {}
        if local == _IN_ZIP64_FIELD:
            skipped = 8 * [size, packed].count(_IN_ZIP64_FIELD)
            local = contents.number(at + named + 4 + skipped, 8)
        entries[name.removeprefix(folder)] = _Entry(method != 0, size, local)
        at += named + extra + comment
    return entries


def _inspect_torch(contents: Contents, directory: _Directory) -> Inspection:
    named = contents.number(26, 2)
    folder, slash, _ = contents.read(_LOCAL_SIZE, named).partition(b"/")
    if not slash or directory.size > _LARGEST_DIRECTORY:
        return UNCHECKED
    is_padded = contents.read(_LOCAL_SIZE + named, 2) == _TORCH_PADDING
    entries = _entries(contents, directory, folder + slash)
    if is_padded and entries and entries.keys() <= _ADDED_ON_CLOSING:
        return Inspection("lacks its data.pkl")
    entry = entries.get(b"data.pkl")
    # A torch.package keeps its storages elsewhere.
    if entry is None or entry.is_compressed or b".data/extern_modules" in entries:
        return UNCHECKED
    at = entry.at + _LOCAL_SIZE + sum(contents.number(entry.at + n, 2) for n in (26, 28))
    keys, has_ended = _storage_keys(contents, at, at + entry.size)
    if missing := sum(b"data/" + key not in entries for key in keys):
        if len(keys) == 1 or not has_ended:
            return Inspection("lacks a storage that its data.pkl names")
        return Inspection(
            f"lacks {missing:,} of the {len(keys):,} storages that its data.pkl names"
        )
    # Anyone can zip a folder that has a data.pkl.
    return Inspection(checked=has_ended and (is_padded or bool(keys)))


def _storage_keys(contents: Contents, start: int, end: int) -> tuple[set[bytes], bool]:
    """The keys in the ids ("storage", type, key, device, size), and whether those are all."""
    keys: set[bytes] = set()
    memo: dict[int, bytes] = {}
    recent: deque[bytes | None] = deque([None] * 8, maxlen=8)  # short strings, None for the rest
    name, puts, is_understood = "", 0, True
    for name, at, length in Walk(contents, start, end).opcodes():
        if name in _STRINGS and length <= _LONGEST_KEY:
            recent.append(contents.read(at, length))
        elif name in {"BINPUT", "LONG_BINPUT", "MEMOIZE"}:
            if recent[-1] is not None:
                memo[contents.number(at, length) if length else puts] = recent[-1]
            puts += 1
        elif name in {"BINGET", "LONG_BINGET"}:
            recent.append(memo.get(contents.number(at, length)))
        elif name == "STACK_GLOBAL":
            recent.rotate()  # two strings become one class
            recent[0] = recent[-1] = None
        elif name != "FRAME":
            if name == "BINPERSID":
                if recent[-6] == b"storage" and recent[-4] is not None:
                    keys.add(recent[-4])
                else:
                    is_understood = False
            recent.append(None)
    return keys, name == "STOP" and is_understood
