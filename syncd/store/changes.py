"""What a writer asks of a commit, and the rules by which it is accepted."""

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace

from syncd.base import paths
from syncd.store.draft import Draft
from syncd.store.entries import Directory, Entry, Extent, File, Link
from syncd.store.records import Checkpoint, Owner, TrialRecord
from syncd.store.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Change:
    """Edits to one trial that are accepted or rejected together. Paths start at the root."""

    trial: str
    put: Mapping[str, Entry] = field(default_factory=dict)

    delete: Collection[str] = ()
    """Whole subtrees, removed before the puts."""

    expects: Mapping[str, str | None] = field(default_factory=dict)
    """The version that must be at a path, or None for nothing. What this change would leave
    there passes too, so a change can be repeated when its outcome is not known."""

    checkpoints: Mapping[str, Checkpoint | None] = field(default_factory=dict)
    """None says that a path is no checkpoint any more."""

    notes: Mapping[str, str] = field(default_factory=dict)
    """Added to the trial's notes."""

    take_over: bool = False

    restored: bool = False
    """The writer started from the stored files. If not, a takeover keeps the snapshot before it."""

    rank: int = 0

    follows: bool = False
    """It is rejected if an earlier change to its trial is, unless that one also follows."""

    def __post_init__(self) -> None:
        for path in {self.trial, *self.put, *self.delete, *self.expects, *self.checkpoints}:
            if not paths.is_valid(path):
                raise ValueError(f"{path!r} is not a relative path in its proper form")
        for path, entry in self.put.items():
            if isinstance(entry, Link):
                is_possible = bool(entry.target) and "\0" not in entry.target
            else:
                is_possible = 0 <= entry.mode <= 0o177777
            if not is_possible or not (path or isinstance(entry, Directory)):
                raise ValueError(f"no filesystem could have {entry} at {path!r}")

    def extents(self) -> Iterator[Extent]:
        """With their bases."""
        for entry in self.put.values():
            if isinstance(entry, File):
                yield from entry.content.needs


class Rejection(enum.Enum):
    CONFLICT = "the store holds another version than the writer expected"
    DISPLACED = "another writer has taken the trial over"
    EXPIRED = "the uploaded bytes may have been pruned, and must be uploaded again"
    TOO_EARLY = "a change that it follows was rejected"


@dataclass(frozen=True, slots=True)
class Commit:
    snapshot: Snapshot
    """The snapshot that was created, else the newest one."""

    created: bool

    rejected: Mapping[int, Rejection]
    """By position in the list of changes."""


def apply(
    change: Change, draft: Draft, writer: str, is_own: Callable[[Extent], bool], lost: Set[bytes]
) -> Rejection | None:
    """Make all of the change's edits to the draft, or none and say why."""
    record = draft.trial(change.trial) or TrialRecord()
    owner = record.owners.get(change.rank)
    if owner and owner.has_displaced(writer) and not change.take_over:
        return Rejection.DISPLACED
    old = {path: draft.lookup(path) for path in {*change.expects, *change.put}}
    if not all(_is_as_expected(path, change, _version(old[path])) for path in change.expects):
        return Rejection.CONFLICT
    put = {path: _to_store(entry, old[path], writer, lost) for path, entry in change.put.items()}
    extents = (e for file in put.values() if isinstance(file, File) for e in file.content.needs)
    if not all(is_own(extent) or draft.parent.names_pack(extent.pack) for extent in extents):
        return Rejection.EXPIRED

    if owner is None:
        owner = Owner(writer)
    elif owner.writer != writer and (change.take_over or _harms_others(change, draft, writer)):
        former = (*(name for name in owner.former if name != writer), owner.writer)
        owner = Owner(writer, owner.epoch + 1, former)
        if not change.restored:
            draft.taken_over.add(change.trial)
    if change.notes or owner is not record.owners.get(change.rank):
        owners, notes = {**record.owners, change.rank: owner}, {**record.notes, **change.notes}
        draft.set_trial(change.trial, replace(record, owners=owners, notes=notes))

    edits = draft.edits
    # What is deleted and put again is left alone, so that repeating a change alters nothing.
    parents = {parent for path in put for parent in paths.ancestors(path)} if change.delete else ()
    for path in change.delete:
        draft.delete(path, keep={*put, *parents})
    for path in sorted(put):
        draft.put(path, put[path])
    if draft.edits > edits:
        draft.changed_trials.add(change.trial)
    draft.review_checkpoints(change.trial, change.checkpoints)
    return None


def _is_as_expected(path: str, change: Change, found: str | None) -> bool:
    if found == change.expects[path]:
        return True
    if path in change.put:
        return found == change.put[path].version
    return found is None and any(paths.is_under(path, top) for top in change.delete)


def _to_store(entry: Entry, old: Entry | None, writer: str, lost: Set[bytes]) -> Entry:
    if old and old.version == entry.version:
        if isinstance(old, File) and any(extent.pack in lost for extent in old.content.needs):
            return replace(entry, writer=old.writer)  # type: ignore[arg-type]
        return old
    if isinstance(entry, File):
        return File(entry.mode, entry.mtime_ns, entry.content, writer)
    return entry if isinstance(entry, Directory) else replace(entry, writer=writer)


def _harms_others(change: Change, draft: Draft, writer: str) -> bool:
    """Whether the change alters or removes a file or link that another writer stored."""
    replaced = [path for path, entry in change.put.items() if not isinstance(entry, Directory)]
    parents = {parent for path in change.put for parent in paths.ancestors(path)}
    affected = [found for top in (*change.delete, *replaced) for found in draft.subtree(top)]
    others = ((path, draft.lookup(path)) for path in (*change.put, *parents))
    return any(
        isinstance(old, File | Link)
        and old.writer != writer
        and old.version != _version(change.put.get(path))
        for path, old in (*affected, *others)
    )


def _version(entry: Entry | None) -> str | None:
    return entry.version if entry else None
