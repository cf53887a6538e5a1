"""Which local deletions reach the store. Absence alone erases nothing."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from syncd.capture.capturer import Capturer
from syncd.capture.recognition import series_of
from syncd.capture.root import ancestors, is_under, join, parent_of
from syncd.capture.view import Role, TrialView
from syncd.snapshotter.index import Seen
from syncd.snapshotter.pointers import Pointers
from syncd.snapshotter.ranks import rank_of
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import Task
from syncd.store import Change, Directory, Entry


@dataclass(frozen=True, slots=True)
class _Missing:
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
    def __init__(self, capturer: Capturer, pointers: Pointers, rank: int) -> None:
        self._rank = rank
        self._capturer = capturer
        self._pointers = pointers
        self._missing: dict[str, dict[str, _Missing]] = {}

    def note(self, trial: str, missing: Mapping[str, Seen]) -> None:
        earlier, now = self._missing.pop(trial, {}), time.monotonic()
        if missing:
            self._missing[trial] = {
                path: _Missing(seen, earlier[path].since if path in earlier else now)
                for path, seen in missing.items()
            }

    def discard(self, paths: Sequence[str]) -> None:
        for missing in self._missing.values() if paths else ():
            for path in missing.keys() & paths:
                del missing[path]

    def settled_at(self) -> float:
        """When all that is missing now will have been so for the settle time."""
        waits = (
            missing.since
            for trial in self._missing.values()
            for missing in trial.values()
            if not missing.seen.checkpoint_kind
        )
        return max(waits, default=0.0) + self._capturer.readiness.settle

    def plan(
        self,
        views: Mapping[str, TrialView],
        stored: Stored,
        committing: Sequence[Task],
        awaited: set[str],
    ) -> Removals:
        """`awaited` are the checkpoints that pointers on their way to the store name."""
        removals = Removals()
        shared = {p for t in self._missing.values() for p, m in t.items() if m.seen.is_shared}
        rotation = _Rotation(self._capturer, self._pointers, stored, committing, awaited, shared)
        for trial, missing in self._missing.items():
            if trial in views and missing:
                self._plan_trial(views[trial], missing, stored, rotation, removals)
        return removals

    def _plan_trial(
        self,
        view: TrialView,
        missing: Mapping[str, _Missing],
        stored: Stored,
        rotation: "_Rotation",
        removals: Removals,
    ) -> None:
        has_content = any(self._capturer.root.may_exist(path) for path, _ in view.files())
        checkpoints = stored.checkpoints(view.directory)
        # The wait gives `rm -rf` the time to leave the trial without content.
        settled = time.monotonic() - self._capturer.readiness.settle
        for path in sorted(missing, reverse=True):  # a directory after what is in it
            seen = missing[path].seen
            entries = stored.subtree(path) if seen.checkpoint_kind else _only(path, stored)
            if self._capturer.root.may_exist(path) or not self._may_delete(entries, seen):
                removals.moot.append(path)
                continue
            guards: dict[str, str | None] | None = None
            if seen.checkpoint_kind:
                guards = rotation.guards(path, seen.checkpoint_kind)
            elif (
                has_content
                and missing[path].since <= settled
                and checkpoints.keys().isdisjoint(ancestors(path))
                and all(join(path, name) in removals.changes for name in stored.children(path))
            ):
                guards = {join(path, name): None for name in stored.children(path)}
            if guards is not None:
                expects = {**guards, **{inner: e.version for inner, e in entries.items()}}
                removals.changes[path] = Change(
                    stored.name(view.directory),
                    delete=[stored.name(path)],
                    expects={stored.name(inner): version for inner, version in expects.items()},
                    restored=True,
                )

    def _may_delete(self, entries: Mapping[str, Entry], seen: Seen) -> bool:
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
        return bool(entries) and version_of(entries) == seen.version


class _Rotation:
    """A checkpoint may go once a later one of its series is in, and no pointer names it."""

    def __init__(
        self,
        capturer: Capturer,
        pointers: Pointers,
        stored: Stored,
        committing: Sequence[Task],
        awaited: set[str],
        shared: set[str],
    ) -> None:
        self._shared = shared
        self._capturer = capturer
        self._pointers = pointers
        self._stored = stored
        self._awaited = awaited
        self._committing = {
            task.path: task.outcome.entries[task.path]
            for task in committing
            if task.outcome
            and not task.outcome.is_part
            and task.item.role in {Role.CHECKPOINT, Role.POINTER, Role.LINK}
        }
        self._stored_pointers: dict[str, list[tuple[str, list[str]]]] = {}

    def guards(self, path: str, kind: str) -> dict[str, str | None] | None:
        """What must be in the snapshot for the checkpoint to go; None if it has to stay."""
        successor = next(self._successors(path, kind), None)
        if successor is None or any(is_under(named, path) for named in self._awaited):
            return None
        guards: dict[str, str | None] = {successor[0]: successor[1].version}
        for pointer in self._pointers_to(path):
            if pointer not in self._committing:
                return None
            guards[pointer] = self._committing[pointer].version
        return guards

    def _successors(self, path: str, kind: str) -> Iterator[tuple[str, Entry]]:
        """Those that this trainer has made: an earlier life may have left higher steps."""
        step, series = self._capturer.kinds.step(kind, path), series_of(path)
        if step is None:
            return
        parent = parent_of(path)
        beside = {join(parent, name): e for name, e in self._stored.children(parent).items()}
        for other, entry in (beside | self._committing).items():
            if (
                series_of(other) == series
                and (self._capturer.kinds.step(kind, other) or 0) > step
                and self._is_ours(other)
            ):
                yield other, entry

    def _is_ours(self, path: str) -> bool:
        is_fresh = path in self._committing or path in self._shared
        return is_fresh or self._capturer.root.may_exist(path)

    def _pointers_to(self, path: str) -> Iterator[str]:
        for directory in ancestors(path):
            if directory not in self._stored_pointers:
                found = self._pointers.stored_in(directory, self._stored)
                self._stored_pointers[directory] = list(found)
            for pointer, named in self._stored_pointers[directory]:
                if any(is_under(target, path) for target in named):
                    yield pointer


def _only(path: str, stored: Stored) -> dict[str, Entry]:
    entry = stored.entry(path)
    return {path: entry} if entry else {}
