"""A trial's part of a scan, and the items that it falls into."""

import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from syncd.base.paths import ancestors, join, parent_of
from syncd.capture.logs import log_format
from syncd.capture.root import Listing
from syncd.capture.trial import Stamp, Trial

LARGEST_POINTER = 4096
"""Bytes, unless a checkpoint kind claims the file."""

BY_NAME = "by name"
"""The kind of a pointer whose name says that it is one."""

_NAMED_AS_A_POINTER = re.compile(
    r"(?i)[^.]*(?<![a-z])(latest|last|newest|current|recent|best|checkpoint|ckpt)[^.]*"
    r"(\.(txt|json|ya?ml))?"
)
_MOST_BESIDE_A_POINTER = 2000


class Role(Enum):
    DIRECTORY = auto()
    LINK = auto()
    FILE = auto()
    LOG = auto()
    DATABASE = auto()
    CHECKPOINT = auto()
    POINTER = auto()

    PART = auto()
    """Of the item that its claim names: a checkpoint's sibling file, or a database's journal."""

    BUNDLE = auto()
    """Small plain files that are new to the store. They share an upload only to save time."""


@dataclass(frozen=True, slots=True)
class Claim:
    """What a name in a directory stands for, if its neighbours or a plugin have a say in that."""

    role: Role
    kind: str = ""
    step: int | None = None
    siblings: tuple[str, ...] = ()
    series: str = ""
    main: str = ""


@dataclass(slots=True)  # not frozen, since that triples the cost of making one
class Item:
    """What is stored all at once or not at all."""

    path: str
    role: Role
    stamps: Mapping[str, Stamp]
    """Of the path itself, of its sibling files, and of all in a checkpoint directory."""

    kind: str = ""
    step: int | None = None
    series: str = ""

    @property
    def stamp(self) -> Stamp:
        return self.stamps[self.path]

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.stamp.mode)

    @property
    def folder(self) -> str:
        """The directory that its files are in."""
        return self.path if self.is_directory else parent_of(self.path)

    @property
    def tops(self) -> list[str]:
        """The paths that have all of it at or below them."""
        return [self.path] if self.is_directory else [*self.stamps]

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.stamps.values() if stat.S_ISREG(stamp.mode))

    @property
    def changed_ns(self) -> int:
        return max(stamp.ctime_ns for stamp in self.stamps.values())

    @property
    def holds_data(self) -> bool:
        return not all(stat.S_ISDIR(stamp.mode) for stamp in self.stamps.values())

    @property
    def is_urgent(self) -> bool:
        """It is a checkpoint, or is known to be a pointer, and does not wait for a pass."""
        return bool(self.kind)


@dataclass(frozen=True)
class TrialView:
    """Immutable: the scanner makes a new view when anything in the trial changes."""

    directory: str
    listings: Mapping[str, Listing]
    claims: Mapping[str, Mapping[str, Claim]]
    """By directory and name. Directories inside a checkpoint have no key."""

    def item(self, path: str) -> Item | None:
        """None if the trial has no such path, or has it as a part of another item."""
        if path in self.claims:
            listing = self.listings[path]
            is_item = path and not listing.error
            return Item(path, Role.DIRECTORY, {path: listing.stamp}) if is_item else None
        directory, _, name = path.rpartition("/")
        if directory not in self.claims or not (stamp := self.stamp(path)):
            return None
        if not (claim := self.claims[directory].get(name)):
            return self._unclaimed(path, directory, name, stamp)
        if claim.role is Role.PART:
            return None
        siblings = {join(directory, n): self.listings[directory].entries[n] for n in claim.siblings}
        stamps = {path: stamp} | siblings | stamps_under(path, self.listings)
        return Item(path, claim.role, stamps, claim.kind, claim.step, join(directory, claim.series))

    def lone_file(self, path: str) -> Stamp | None:
        """The stamp of a regular file that is an item by itself, for less than `item` costs."""
        directory, _, name = path.rpartition("/")
        if (claims := self.claims.get(directory)) is None or name in claims:
            return None
        stamp = self.listings[directory].entries.get(name)
        return stamp if stamp and stat.S_ISREG(stamp.mode) else None

    def items(self) -> Iterator[Item]:
        return filter(None, map(self.item, self.changes_since(None)))

    def checkpoints(self) -> Iterator[Item]:
        paths = (join(d, name) for d in self.with_checkpoints for name in self.claims[d])
        return (i for path in paths if (i := self.item(path)) and i.role is Role.CHECKPOINT)

    def stamp(self, path: str) -> Stamp | None:
        directory, _, name = path.rpartition("/")
        return listing.entries.get(name) if (listing := self.listings.get(directory)) else None

    def changes_since(self, earlier: "TrialView | None") -> Iterator[str]:
        """The paths of the items that are new, changed or gone. A path may come twice."""
        listings, claims = (earlier.listings, earlier.claims) if earlier else ({}, {})
        for directory, listing in self.listings.items():
            old = listings.get(directory)
            if directory in self.claims:
                if old is not listing or claims.get(directory) is not self.claims[directory]:
                    yield from self._changes_in(directory, old, claims.get(directory))
            elif earlier and old is not listing:
                yield next(
                    p for p in (directory, *ancestors(directory)) if parent_of(p) in self.claims
                )
        for directory in claims.keys() - self.claims.keys():
            yield directory
            yield from (join(directory, name) for name in listings[directory].entries)

    @cached_property
    def with_checkpoints(self) -> frozenset[str]:
        """The directories that hold some."""
        return frozenset(
            directory
            for directory, claims in self.claims.items()
            if any(claim.role is Role.CHECKPOINT for claim in claims.values())
        )

    @cached_property
    def logs(self) -> list[str]:
        return [path for path in self.growing if (i := self.item(path)) and i.role is Role.LOG]

    @cached_property
    def growing(self) -> list[str]:
        """The files that change while they stay open, and so raise no event."""
        paths = [
            join(directory, name)
            for directory, listing in self.listings.items()
            for name in listing.logs
        ]
        for directory, claims in self.claims.items():
            for name, claim in claims.items():
                if claim.role in {Role.LOG, Role.DATABASE}:
                    paths += (join(directory, file) for file in (name, *claim.siblings))
        return paths

    @cached_property
    def unreadable(self) -> dict[str, str]:
        return {path: error for path in self.claims if (error := self.listings[path].error)}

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

    def _unclaimed(self, path: str, directory: str, name: str, stamp: Stamp) -> Item | None:
        stamps, role = {path: stamp}, Role.FILE
        if stat.S_ISDIR(stamp.mode):
            return None  # another trial
        if stat.S_ISLNK(stamp.mode):
            return Item(
                path, Role.LINK, stamps, BY_NAME if directory in self.with_checkpoints else ""
            )
        if name in self.listings[directory].logs:
            role = Role.LOG
        elif stamp.size <= LARGEST_POINTER:
            if is_named_as_a_pointer(name):
                return Item(path, Role.POINTER, stamps, BY_NAME)
            is_crowded = len(self.listings[directory].entries) > _MOST_BESIDE_A_POINTER
            role = Role.POINTER if directory in self.with_checkpoints and not is_crowded else role
        return Item(path, role, stamps)

    def _changes_in(
        self, directory: str, old: Listing | None, old_claims: Mapping[str, Claim] | None
    ) -> Iterator[str]:
        listing, claims = self.listings[directory], self.claims[directory]
        if old is None or old_claims is None:
            old, old_claims = None, {}
        if directory and (old is None or old.stamp != listing.stamp or old.error != listing.error):
            yield directory
        if listing.error:
            return  # its entries are unknown, not absent
        entries = old.entries if old else {}
        for name, stamp in listing.entries.items():
            claim = claims.get(name)
            if entries.get(name) != stamp or claim != old_claims.get(name):
                if claim and claim.main:
                    yield from [join(directory, claim.main)] if old else ()
                elif claim or not stat.S_ISDIR(stamp.mode):
                    yield join(directory, name)
                if claim and claim.main and name in entries:
                    yield join(directory, name)  # it may have been an item of its own
        yield from (join(directory, name) for name in entries if name not in listing.entries)


def is_named_as_a_pointer(name: str) -> bool:
    return bool(_NAMED_AS_A_POINTER.fullmatch(name)) and not log_format(name)


def stamps_under(directory: str, listings: Mapping[str, Listing]) -> dict[str, Stamp]:
    """The stamps of a listed directory and of all in it; none for a path that is not listed."""
    stamps, unread = {}, [directory]
    while unread:
        current = unread.pop()
        if listing := listings.get(current):
            stamps[current] = listing.stamp
            stamps.update((join(current, name), s) for name, s in listing.entries.items())
            unread.extend(join(current, name) for name in listing.directories)
    return stamps
