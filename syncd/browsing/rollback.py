"""Works out what a rollback to a snapshot, or to one checkpoint, changes in the head."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from syncd.base.paths import ancestors, is_under, name_of, parent_of
from syncd.capture.checkpoints.names import pattern_of
from syncd.capture.checkpoints.pointers import means_latest
from syncd.capture.recognition import Kinds
from syncd.capture.view import LARGEST_POINTER
from syncd.errors import UsageError
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import Change, Checkpoint, Entry, File, Link, Snapshot, Store, kept
from syncd.store.remains import Remains, unguarded
from syncd.store.rollback import commit_rollback, store_bytes


@dataclass(frozen=True, slots=True)
class RollbackResult:
    snapshot: int

    before: int
    """The snapshot that was the newest. Prune keeps it."""

    removed: tuple[str, ...]
    """The checkpoints that the newest snapshot no longer has."""


def to_snapshot(store: Store, number: int, top: str = "") -> RollbackResult:
    """Of all trials, or of those at and below `top`."""
    if isinstance(source := store.what_is_left(number), Remains):
        raise source.refusal("roll back to one of those with --checkpoint")
    if not source.lookup(top):
        raise UsageError(f"snapshot {number} has no {top}", "`syncd ls` shows what it has")

    def plan(head: Snapshot) -> list[Change]:
        then, now = source.trials(), head.trials()
        if top and top not in then:
            raise UsageError(f"{top} is no trial of snapshot {number}", "`syncd ls` shows them")
        names = {name for name in (*then, *now) if is_under(name, top)}
        put, gone = defaultdict[str, dict[str, Entry]](dict), defaultdict[str, list[str]](list)

        def trial_of(path: str) -> str:
            return next((above for above in (path, *ancestors(path)) if above in names), top)

        for path, entry in source.subtree(top):
            put[trial_of(path)] |= {path: entry} if path else {}
        for path, _ in head.subtree(top):
            gone[trial_of(path)] += [] if source.has(path) else [path]
        return [
            Change(n, put[n], gone[n], checkpoints=then[n].checkpoints if n in then else {})
            for n in sorted({*names, *put, *gone})
        ]

    return _commit(store, source, plan)


def to_checkpoint(store: Store, path: str, number: int | None = None) -> RollbackResult:
    """Its trial loses the checkpoints that were saved after it, and keeps its logs.

    `number` is a snapshot with the wanted version; by default the newest that has the path.
    """
    source, trial, record = _holder_of(store, path, number)
    entries = _lineage(source).stored_entries(path)

    def plan(head: Snapshot) -> list[Change]:
        now = _lineage(head)
        later = [*_saved_after(now, trial, path, record, entries)]
        replaced = [*later, *([path] if now.is_stored(path) else [])]
        delete = [inner for other in replaced for inner in now.stored_entries(other)]
        put = dict(entries)
        for pointer in {pointer for other in later for pointer in now.pointers_to(other)}:
            if means_latest(name_of(pointer)):
                put[pointer] = _turn(store, now, pointer, later, path, record.step)
            elif isinstance(file := head.lookup(pointer), File) and file.size > LARGEST_POINTER:
                raise _cannot_turn(pointer)
            else:
                delete.append(pointer)
        return [Change(trial, put, delete, checkpoints={path: record})]

    return _commit(store, source, plan)


def _commit(
    store: Store, source: Snapshot, plan: Callable[[Snapshot], list[Change]]
) -> RollbackResult:
    before, after = commit_rollback(store, source.id, plan)
    had, has = (
        {path for trial in snapshot.trials().values() for path in trial.checkpoints}
        for snapshot in (before, after)
    )
    return RollbackResult(after.id, before.id, tuple(sorted(had - has)))


def _lineage(snapshot: Snapshot) -> Lineage:
    return Lineage(Kinds(), Stored(snapshot, ""))


def _holder_of(store: Store, path: str, number: int | None) -> tuple[Snapshot, str, Checkpoint]:
    numbers = {info.id for info in store.snapshots()}
    numbers.update(old.last for old in kept.versions(store.snapshot()) if old.path == path)
    for candidate in [number] if number else sorted(numbers, reverse=True):
        snapshot = unguarded(store.what_is_left(candidate))
        for name in ancestors(path):
            if (trial := snapshot.trial(name)) and path in trial.checkpoints:
                return snapshot, name, trial.checkpoints[path]
    raise UsageError(
        f"{f'snapshot {number}' if number else store.url} has no checkpoint {path}",
        "`syncd checkpoints` shows those that are kept",
    )


def _saved_after(
    head: Lineage, trial: str, path: str, record: Checkpoint, entries: Mapping[str, Entry]
) -> Iterator[str]:
    """In its own series by their steps, and in others by the times of their files."""
    assert head.stored
    pattern, saved_ns = pattern_of(name_of(path)), _saved_at(entries)
    for other, found in head.stored.checkpoints(trial).items():
        is_alike = (parent_of(other), pattern_of(name_of(other))) == (parent_of(path), pattern)
        if other == path or not head.is_stored(other):
            continue
        if (
            found.step is not None
            and record.step is not None
            and (is_alike or found.step == record.step)
        ):
            is_later = found.step > record.step
        else:
            is_later = _saved_at(head.stored_entries(other)) > saved_ns
        yield from [other] if is_later else ()


def _saved_at(entries: Mapping[str, Entry]) -> int:
    return max((entry.mtime_ns for entry in entries.values() if isinstance(entry, File)), default=0)


def _turn(
    store: Store, head: Lineage, pointer: str, later: list[str], path: str, step: int | None
) -> Entry:
    """The pointer, naming `path`. Without it many trainers would start from scratch."""
    assert head.stored
    entry = head.stored.entry(pointer)
    if isinstance(entry, File) and entry.size <= LARGEST_POINTER:
        text = os.fsdecode(head.stored.read(pointer))
    elif isinstance(entry, Link):
        text = entry.target
    else:
        raise _cannot_turn(pointer)
    # TensorFlow names a checkpoint by the prefix of its files.
    ours, *theirs = (name_of(each).removesuffix(".index") for each in (path, *later))
    if text.strip().isdecimal() and step is not None:
        turned = text.replace(text.strip(), str(step))
    else:
        turned = re.sub(f"({'|'.join(map(re.escape, theirs))})(?![0-9])", lambda _: ours, text)
    if turned == text:
        raise _cannot_turn(pointer)
    entry = replace(entry, mtime_ns=entry.mtime_ns + 1)  # or a node would take its own for this one
    if isinstance(entry, Link):
        return replace(entry, target=turned)
    return replace(entry, content=store_bytes(store, os.fsencode(turned)))


def _cannot_turn(pointer: str) -> UsageError:
    return UsageError(
        f"{pointer} names a later checkpoint, and syncd cannot make it name this one",
        "roll back with --snapshot alone, which takes that file back too",
    )
