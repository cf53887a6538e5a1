"""A trial's part of a scan, and the items that it falls into."""

import stat
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from syncd.capture.logs import log_format
from syncd.capture.root import Listing, join
from syncd.capture.trial import Stamp, Trial


class Role(Enum):
    DIRECTORY = auto()
    LINK = auto()
    FILE = auto()
    LOG = auto()
    CHECKPOINT = auto()
    POINTER = auto()


@dataclass(frozen=True, slots=True)
class Claim:
    """A checkpoint kind's claim on a file or directory."""

    role: Role
    kind: str


@dataclass(frozen=True, slots=True)
class Item:
    """What is stored all at once or not at all: a checkpoint directory, or one other entry."""

    path: str
    role: Role
    stamps: Mapping[str, Stamp]
    """Of the path itself and, for a checkpoint directory, of everything in it."""

    kind: str = ""

    @property
    def stamp(self) -> Stamp:
        return self.stamps[self.path]

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.stamp.mode)

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.stamps.values() if stat.S_ISREG(stamp.mode))


@dataclass(frozen=True)
class TrialView:
    """Immutable: the scanner makes a new view when anything in the trial changes."""

    directory: str
    listings: Mapping[str, Listing]
    claims: Mapping[str, Mapping[str, Claim]]
    """By directory and name. Directories inside a checkpoint have no key."""

    def items(self, not_under: Container[str] = ()) -> Iterator[Item]:
        for directory, claims in self.claims.items():
            listing = self.listings[directory]
            if directory and not listing.error:
                yield Item(directory, Role.DIRECTORY, {directory: listing.stamp})
            for name, stamp in () if directory in not_under else listing.entries.items():
                path = join(directory, name)
                if claim := claims.get(name):
                    stamps = {path: stamp} | stamps_under(path, self.listings)
                    yield Item(path, claim.role, stamps, claim.kind)
                elif stat.S_ISLNK(stamp.mode):
                    yield Item(path, Role.LINK, {path: stamp})
                elif stat.S_ISREG(stamp.mode):
                    yield Item(path, Role.LOG if log_format(name) else Role.FILE, {path: stamp})

    @cached_property
    def logs(self) -> list[str]:
        return [
            join(directory, name)
            for directory, claims in self.claims.items()
            for name, stamp in self.listings[directory].entries.items()
            if stat.S_ISREG(stamp.mode) and name not in claims and log_format(name)
        ]

    def files(self) -> Iterator[tuple[str, Stamp]]:
        for directory, listing in self.listings.items():
            for name, stamp in listing.entries.items():
                if stat.S_ISREG(stamp.mode):
                    yield join(directory, name), stamp

    def as_trial(self, root: Path, name: str | None = None) -> Trial:
        """This view for the metrics pipeline, under the user's `name` if there is one."""
        start = len(self.directory) + 1 if self.directory else 0
        files = {path[start:]: stamp for path, stamp in self.files()}
        return Trial(name or self.directory, root / self.directory, files, named=bool(name))


def stamps_under(directory: str, listings: Mapping[str, Listing]) -> dict[str, Stamp]:
    """The stamps of a listed directory and of all in it; none for a path that is not listed."""
    stamps, unread = {}, [directory]
    while unread:
        current = unread.pop()
        if listing := listings.get(current):
            stamps[current] = listing.stamp
            stamps.update((join(current, name), s) for name, s in listing.entries.items())
            unread.extend(join(current, name) for name in listing.directories())
    return stamps
