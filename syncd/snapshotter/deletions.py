"""Which local deletions reach the store. Absence alone erases nothing."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from syncd.base.paths import ancestors, is_under, join
from syncd.capture.capturer import Capturer
from syncd.capture.view import TrialView
from syncd.snapshotter.index import Seen
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.ranks import rank_of
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import Task
from syncd.store import Change, Directory, Entry

Guards = dict[str, str | None]
"""What a snapshot must have at each path for a deletion to be accepted."""


class _Missing(NamedTuple):
    seen: Seen
    since: float


@dataclass
class Removals:
    """What one commit is to delete."""

    changes: dict[str, Change] = field(default_factory=dict)
    """By path. They follow the commit's other changes, in this order."""

    moot: list[str] = field(default_factory=list)
    """Paths that are no longer ours to delete, which the index can forget."""


class Deletions:
    def __init__(self, capturer: Capturer, rank: int, *, is_restored_in_part: bool) -> None:
        self._rank = rank
        self._capturer = capturer
        self._missing: dict[str, _Missing] = {}
        self._noted_at = 0.0
        self._is_restored_in_part = is_restored_in_part
        self._inherited: set[str] = set()

    def note(self, path: str, seen: Seen) -> None:
        """A path that this writer has stored is gone from the root."""
        if path not in self._missing:
            self._missing[path] = _Missing(seen, now := time.monotonic())
            self._noted_at = self._noted_at if seen.checkpoint_kind else now

    def discard(self, paths: Iterable[str]) -> None:
        for path in paths if self._missing else ():
            self._missing.pop(path, None)

    def settled_at(self) -> float:
        """When all that is missing now will have been so for the settle time."""
        return self._noted_at + self._capturer.settling.seconds if self._missing else 0.0

    def plan(
        self,
        views: Mapping[str, TrialView],
        lineage: Lineage,
        committing: Sequence[Task],
        awaited: set[str],
    ) -> Removals:
        """`awaited` are the checkpoints that pointers on their way to the store name."""
        assert lineage.stored
        stored, removals, has_content = lineage.stored, Removals(), dict[str, bool]()
        arriving = {
            task.path: task.outcome.entries[task.path]
            for task in committing
            if task.outcome and not task.outcome.is_part and task.path in task.outcome.entries
        }
        if self._is_restored_in_part:
            restored = (t for t in committing if t.outcome and t.outcome.is_restored)
            self._inherited.update(task.path for task in restored if task.is_checkpoint)
        # The wait gives `rm -rf` the time to leave the trial without content.
        settled = time.monotonic() - self._capturer.settling.seconds
        for path in sorted(self._missing, reverse=True):  # a directory after what is in it
            seen, since = self._missing[path]
            if not (view := views.get(seen.trial)):
                continue
            entries = stored.subtree(path) if seen.checkpoint_kind else _only(path, stored)
            if self._capturer.root.may_exist(path) or not self._may_delete(path, entries, seen):
                removals.moot.append(path)
                continue
            guards, doomed = None, [path]
            if seen.checkpoint_kind:
                if not any(is_under(named, path) for named in awaited):
                    guards = self._rotation(path, view, lineage, arriving)
                    doomed += self._passed_over(path, lineage) if guards else ()
            elif since <= settled and not any(map(stored.record_of, ancestors(path))):
                if seen.trial not in has_content:
                    exists = self._capturer.root.may_exist
                    has_content[seen.trial] = any(exists(file) for file, _ in view.files())
                inside = [join(path, name) for name in stored.children(path)]
                if has_content[seen.trial] and all(inner in removals.changes for inner in inside):
                    guards = dict.fromkeys(inside)
            if guards is not None:
                expects = {**guards, **{inner: entry.version for inner, entry in entries.items()}}
                removals.changes[path] = Change(
                    stored.name(seen.trial),
                    delete=[*map(stored.name, doomed)],
                    expects={stored.name(inner): version for inner, version in expects.items()},
                    restored=True,
                )
        return removals

    def _may_delete(self, path: str, entries: Mapping[str, Entry], seen: Seen) -> bool:
        """Only the version that we saw and, unless we are rank 0, only our own files."""
        if self._rank and not all(
            not isinstance(entry, Directory) and rank_of(entry.writer) == self._rank
            for entry in entries.values()
        ):
            return False
        if seen.is_shared:
            return not self._rank
        if not seen.checkpoint_kind and any(isinstance(e, Directory) for e in entries.values()):
            return True  # it goes only when it is empty
        return bool(entries) and version_of(path, entries) == seen.version

    def _rotation(
        self, path: str, view: TrialView, lineage: Lineage, arriving: Mapping[str, Entry]
    ) -> Guards | None:
        """A checkpoint may go once a later one of its series is in, and no pointer needs it."""
        assert lineage.stored
        successors: Iterator[str] = lineage.later(path)
        is_a_stub = not lineage.is_stored(path)
        if is_a_stub or self._capturer.endings.has_ended_well:  # it may go if any other stays
            successors = (item.path for item in view.checkpoints())
        for other in successors:
            entry = arriving.get(other) or lineage.stored.entry(other)
            # An earlier life may have left higher steps, so it has to be this trainer's.
            is_shared = other in self._missing and self._missing[other].seen.is_shared
            if entry and (other in arriving or is_shared or self._capturer.root.may_exist(other)):
                pointers = [*lineage.pointers_to(path)]
                gone = (
                    p
                    for p in pointers
                    if self._capturer.endings.has_ended_well and p in self._missing
                )
                if not arriving.keys() >= {*pointers} - {*gone}:
                    return None
                return {
                    other: entry.version,
                    **{p: arriving[p].version for p in pointers if p in arriving},
                }
        return None

    def _passed_over(self, path: str, lineage: Lineage) -> Iterator[str]:
        """What `--latest-checkpoint` left in the store, and the trainer would have rotated by now.

        A trainer that keeps N had N - 1 before the one that was restored.
        """
        if path in self._inherited:
            exists = self._capturer.root.may_exist
            kept = sum(map(exists, lineage.later(path)))
            for other in islice(lineage.earlier(path), max(0, kept - 1)):
                if lineage.is_stored(other) and not (
                    exists(other) or any(lineage.pointers_to(other))
                ):
                    entries = lineage.stored_entries(other)
                    yield from [other] if isinstance(entries[other], Directory) else entries


def _only(path: str, stored: Stored) -> dict[str, Entry]:
    entry = stored.entry(path)
    return {path: entry} if entry else {}
