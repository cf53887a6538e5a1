"""The store's newest snapshot, addressed by paths under the root."""

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

from syncd.base.paths import ancestors, is_under, join
from syncd.capture.databases import SIDE_ENDINGS
from syncd.capture.view import Item, Role
from syncd.store import Checkpoint, Directory, Entry, File, Snapshot, TrialRecord


@dataclass(frozen=True)
class Stored:
    snapshot: Snapshot

    prefix: str
    """Where the root is kept in the store: the `--trial` name, else ""."""

    lost: Set[bytes] = frozenset()
    """The packs that it names, and that the store no longer has."""

    _trials: dict[str, TrialRecord] = field(default_factory=dict, compare=False)

    def name(self, path: str) -> str:
        """The store's name for a path or a trial."""
        return join(self.prefix, path)

    def local(self, name: str) -> str:
        return name[len(self.prefix) + 1 :] if self.prefix else name

    def entry(self, path: str) -> Entry | None:
        return self.snapshot.lookup(self.name(path))

    def version_of_file(self, path: str) -> str | None:
        """What `version_of` gives for the file at a path, at half the cost."""
        version = self.snapshot.version_of_file(self.name(path))
        return version and _digest(f"{path}\0{version}\0")

    def has(self, path: str) -> bool:
        return self.snapshot.has(self.name(path))

    def children(self, path: str) -> dict[str, Entry]:
        return self.snapshot.list(self.name(path))

    def subtree(self, path: str) -> dict[str, Entry]:
        return {self.local(name): entry for name, entry in self.snapshot.subtree(self.name(path))}

    def entries_of(self, item: Item) -> dict[str, Entry]:
        """What a new version of the item replaces."""
        if item.role is Role.CHECKPOINT and item.is_directory:
            return self.subtree(item.path)
        paths: Iterable[str] = item.stamps
        if item.role is Role.DATABASE:
            paths = (*paths, *(item.path + ending for ending in SIDE_ENDINGS))
        return {path: entry for path in paths if (entry := self.entry(path))}

    def has_lost(self, entries: Mapping[str, Entry]) -> bool:
        """Whether any of their bytes were in a pack that is gone."""
        files = (
            (entry for entry in entries.values() if isinstance(entry, File)) if self.lost else ()
        )
        return any(extent.pack in self.lost for file in files for extent in file.content.needs)

    def read(self, path: str) -> bytes:
        with self.snapshot.open(self.name(path)) as file:
            return file.read()

    def trial(self, directory: str) -> TrialRecord:
        if directory not in self._trials:
            self._trials[directory] = self.snapshot.trial(self.name(directory)) or TrialRecord()
        return self._trials[directory]

    def checkpoints(self, trial: str) -> dict[str, Checkpoint]:
        recorded = self.trial(trial).checkpoints.items()
        return {self.local(name): found for name, found in recorded if is_under(name, self.prefix)}

    def record_of(self, path: str) -> Checkpoint | None:
        """What a trial above the path has recorded of it as a checkpoint."""
        records = (self.trial(above).checkpoints.get(self.name(path)) for above in ancestors(path))
        return next(filter(None, records), None)


def is_as_stored(item: Item, old: Mapping[str, Entry]) -> bool:
    """By the sizes and times of its files, which a restore gives back."""
    return bool(old) and local_files(item) == stored_files(old)


def local_files(item: Item) -> dict[str, tuple[int | None, int]]:
    return {
        path: (stamp.size if stat.S_ISREG(stamp.mode) else None, stamp.mtime_ns)
        for path, stamp in item.stamps.items()
        if not stat.S_ISDIR(stamp.mode)
    }


def stored_files(old: Mapping[str, Entry]) -> dict[str, tuple[int | None, int]]:
    return {
        path: (entry.size if isinstance(entry, File) else None, entry.mtime_ns)
        for path, entry in old.items()
        if not isinstance(entry, Directory)
    }


def version_of(path: str, entries: Mapping[str, Entry]) -> str:
    """One version for the stored entries at and below a path."""
    inner = [f"{p}\0{entries[p].version}\0" for p in sorted(entries) if is_under(p, path)]
    return _digest("".join(inner))


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=12).hexdigest()
