"""What a snapshot holds at a path."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol, TypeAlias

import msgspec
from blake3 import blake3

from syncd.config.units import KIB
from syncd.store.limits import LARGEST_EXTENT

_BLOCK = 512 * KIB

Width: TypeAlias = Literal[0, 2, 4]
_Length = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_EXTENT)]


class Source(Protocol):
    """Bytes to upload. Whatever `read` raises comes out of the upload unchanged."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Exactly these bytes. Called from several threads at once."""


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`length` bytes of a pack, which stand for `size` bytes: coded if they are fewer."""

    pack: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    length: _Length
    size: _Length
    hash: bytes

    width: Width = 0
    """Of the words that are split into byte planes. With 0 the bytes are one Zstandard frame."""

    base: "Extent | None" = None
    """The planes hold the difference from this piece."""

    def __post_init__(self) -> None:
        if (base := self.base) and (base.base or base.size != self.size or not self.width):
            raise ValueError("a delta has an impossible base")

    @property
    def needs(self) -> tuple["Extent", ...]:
        """The stored pieces that a read of it takes."""
        return (self, self.base) if self.base else (self,)

    @property
    def place(self) -> tuple[bytes, int]:
        return self.pack, self.offset


def with_bases(extents: Sequence[Extent]) -> list[Extent]:
    return [*extents, *[extent.base for extent in extents if extent.base]]


def hash_of(data: bytes) -> bytes:
    return blake3(data).digest()


@dataclass(frozen=True, slots=True)
class Content:
    """The bytes of a file, as the places where the store keeps them."""

    extents: tuple[Extent, ...] = ()

    @property
    def size(self) -> int:
        return sum([extent.size for extent in self.extents])

    @property
    def needs(self) -> list[Extent]:
        """Its extents and their bases: all that has to stay in the store for it."""
        return with_bases(self.extents)

    def is_prefix_of(self, source: Source, only: Container[int] | None = None) -> bool:
        """Whether the source starts with these bytes, or has `only` the extents of these numbers.

        Makes no request, and holds little in memory.
        """
        if source.size < self.size:
            return False
        offset = 0
        for number, extent in enumerate(self.extents):
            start, offset = offset, offset + extent.size
            if (only is None or number in only) and _hash_in(source, start, offset) != extent.hash:
                return False
        return True


def _hash_in(source: Source, start: int, end: int) -> bytes:
    digest = blake3()
    for offset in range(start, end, _BLOCK):
        digest.update(source.read(offset, min(_BLOCK, end - offset)))
    return digest.digest()


@dataclass(frozen=True, slots=True)
class File:
    mode: int
    mtime_ns: int
    content: Content
    writer: str = ""
    """Who stored this version. A commit fills it in."""

    @property
    def size(self) -> int:
        return self.content.size

    @property
    def version(self) -> str:
        """Differs whenever what a restore gives back does. Repacking leaves it alone."""
        return file_version(self.mode, storable(self.mtime_ns), self.content.extents)


@dataclass(frozen=True, slots=True)
class Link:
    target: str
    mtime_ns: int
    writer: str = ""

    @property
    def version(self) -> str:
        target = self.target.encode(errors="surrogateescape")
        return version_of("link", storable(self.mtime_ns), target)


@dataclass(frozen=True, slots=True)
class Directory:
    mode: int
    mtime_ns: int

    @property
    def version(self) -> str:
        """Says nothing of what the directory holds."""
        return version_of("directory", self.mode, storable(self.mtime_ns))


Entry: TypeAlias = File | Link | Directory


def storable(mtime_ns: int) -> int:
    """Some filesystems take dates beyond the years 1677 to 2262, which 64 bits hold."""
    return max(-(2**63), min(mtime_ns, 2**63 - 1))


def file_version(mode: int, mtime_ns: int, extents: tuple[Extent, ...]) -> str:
    return version_of("file", mode, mtime_ns, *[extent.hash for extent in extents])


def version_of(*parts: str | int | bytes) -> str:
    return blake3(msgspec.msgpack.encode(parts)).hexdigest(12)
