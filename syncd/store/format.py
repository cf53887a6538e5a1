"""The bytes of the format, as docs/format.md describes them. Decoding trusts nothing."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard

from syncd.base import paths
from syncd.config.units import MIB
from syncd.store.entries import (
    Content,
    Directory,
    Entry,
    Extent,
    File,
    Link,
    file_version,
    hash_of,
    storable,
    with_bases,
)
from syncd.store.errors import DamageError, NewerFormatError
from syncd.store.records import Summary

VERSION = 2
"""Of a new store. Version 1 has neither byte planes nor deltas."""

# The first byte of a key in the table says what kind of row it is.
ENTRIES, PACKS, CHAIN, TRIALS = b"e", b"p", b"s", b"t"

_FIRST_LINE = re.compile(rb"syncd snapshot (\d{1,9})\n")
_LARGEST_MANIFEST = 256 * MIB
_YEAR_9000 = 221_845_392_000

Decoded = TypeVar("Decoded")
_Mode = Annotated[int, msgspec.Meta(ge=0, le=0o177777)]


@dataclass(frozen=True, slots=True)
class Manifest:
    """The object `snapshots/<n>`."""

    summary: Summary

    index: Extent | None
    """Lists the pages of the table."""

    recent: dict[bytes, bytes | None]
    """Rows that override the pages. None hides a row."""

    trimmed: int = 0
    """The snapshot that last dropped pruned snapshots from the chain."""

    purges: int = 0
    version: int = 1


class _Manifest(msgspec.Struct):
    summary: bytes
    index: Extent | None
    recent: dict[bytes, bytes | None]
    trimmed: int
    purges: int


class _File(msgspec.Struct, array_like=True, tag="f"):
    mode: _Mode
    mtime_ns: int
    writer: bytes
    extents: tuple[Extent, ...]


class _Link(msgspec.Struct, array_like=True, tag="l"):
    target: Annotated[bytes, msgspec.Meta(min_length=1)]
    mtime_ns: int
    writer: bytes


class _Directory(msgspec.Struct, array_like=True, tag="d"):
    mode: _Mode
    mtime_ns: int


def encode_manifest(manifest: Manifest) -> bytes:
    summary = encode_record(manifest.summary)
    fields = _Manifest(summary, manifest.index, manifest.recent, manifest.trimmed, manifest.purges)
    body = b"syncd snapshot %d\n" % manifest.version + zstandard.compress(encode(fields), 1)
    return body + hash_of(body) + b"\n"


def decode_manifest(data: bytes) -> Manifest:
    first_line = _FIRST_LINE.match(data)
    if first_line and int(first_line[1]) > VERSION:
        raise NewerFormatError.of("a snapshot", int(first_line[1]), VERSION)
    body, checksum = data[:-33], data[-33:]
    if not first_line or checksum != hash_of(body) + b"\n":
        raise DamageError("its manifest does not match its checksum")
    fields = decode(decompress(body[first_line.end() :], _LARGEST_MANIFEST), _Manifest)
    summary = decode_summary(fields.summary)
    return Manifest(
        summary, fields.index, fields.recent, fields.trimmed, fields.purges, int(first_line[1])
    )


def encode_entry(entry: Entry) -> bytes:
    mtime_ns = storable(entry.mtime_ns)
    if isinstance(entry, File):
        return encode(_File(entry.mode, mtime_ns, to_bytes(entry.writer), entry.content.extents))
    if isinstance(entry, Link):
        return encode(_Link(to_bytes(entry.target), mtime_ns, to_bytes(entry.writer)))
    return encode(_Directory(entry.mode, mtime_ns))


def decode_entry(data: bytes) -> Entry:
    row = decode(data, _AnyEntry)  # type: ignore[arg-type, var-annotated]
    if isinstance(row, _File):
        return File(row.mode, row.mtime_ns, Content(row.extents), to_text(row.writer))
    if isinstance(row, _Directory):
        return Directory(row.mode, row.mtime_ns)
    if b"\0" in row.target:
        raise DamageError("a link has an impossible target")
    return Link(to_text(row.target), row.mtime_ns, to_text(row.writer))


def decode_extents(data: bytes) -> list[Extent]:
    """Those that an entry needs, for less than the whole entry costs."""
    row = decode(data, _AnyEntry)  # type: ignore[arg-type, var-annotated]
    return with_bases(row.extents) if isinstance(row, _File) else []


def decode_file_version(data: bytes) -> str | None:
    row = decode(data, _AnyEntry)  # type: ignore[arg-type, var-annotated]
    return file_version(row.mode, row.mtime_ns, row.extents) if isinstance(row, _File) else None


_AnyEntry = _File | _Link | _Directory


def encode_record(record: object) -> bytes:
    # Unlike msgspec, the json module can write the lone surrogates of names that are not UTF-8.
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()


def decode_record(data: bytes, kind: type[Decoded]) -> Decoded:
    try:
        return msgspec.convert(json.loads(data), kind, str_keys=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamageError(f"a record cannot be decoded: {error}") from error


def decode_summary(data: bytes) -> Summary:
    summary = decode_record(data, Summary)
    if not 0 <= summary.time < _YEAR_9000:
        raise DamageError("a snapshot has an impossible time")
    return summary


def entry_key(path: str) -> bytes:
    """Sorts a directory's children together, and after the directory itself."""
    parent, _, name = to_bytes(path).rpartition(b"/")
    return ENTRIES + parent + b"\0" + name


def path_of(key: bytes) -> str:
    parent, _, name = to_text(key[1:]).partition("\0")
    path = f"{parent}/{name}" if parent else name
    if not paths.is_valid(path) or entry_key(path) != key:
        raise DamageError(f"it holds the impossible path {path!r}")
    return path


def chain_key(snapshot: int) -> bytes:
    return CHAIN + snapshot.to_bytes(8)


def snapshot_name(snapshot: int) -> str:
    return f"{snapshot:012d}"


def snapshot_number(name: str) -> int | None:
    return int(name) if re.fullmatch(r"[0-9]{12}", name) else None


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def decode(data: bytes, kind: type[Decoded]) -> Decoded:
    try:
        value: Decoded = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamageError(f"its table cannot be decoded: {error}") from error
    return value


def decompress(data: bytes, at_most: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= at_most:
            raise DamageError("compressed bytes claim an impossible size")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise DamageError(f"bytes cannot be decompressed: {error}") from error


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
