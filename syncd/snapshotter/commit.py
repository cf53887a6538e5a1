"""Chooses the finished uploads that make a consistent snapshot, and commits them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from syncd.capture.capturer import Capturer, RewrittenLogError
from syncd.capture.completeness import DOUBT_SECONDS
from syncd.capture.view import Role, TrialView
from syncd.snapshotter.deletions import Deletions
from syncd.snapshotter.index import SyncIndex
from syncd.snapshotter.pointers import Pointers
from syncd.snapshotter.queue import Uploads
from syncd.snapshotter.ranks import AwaitingRanksError, rank_of
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import Task
from syncd.snapshotter.upload import StaleError
from syncd.store import Change, Commit, Rejection, Writer

log = logging.getLogger(__name__)

Notes = Sequence[tuple[str, Mapping[str, str]]]
"""What to record on which trial."""

DISPLACED = "is in a trial that another node has taken over"


class Committer:
    def __init__(
        self,
        capturer: Capturer,
        writer: Writer,
        index: SyncIndex,
        uploads: Uploads,
        pointers: Pointers,
        on_checkpoint: Callable[[str, str, int | None], None],
    ) -> None:
        self._rank = rank_of(writer.name)
        self.deletions = Deletions(capturer, pointers, self._rank)
        self.displaced: set[str] = set()
        """The trials that this writer has lost."""
        self.assigned: set[str] = set()
        """Those that it has been told to take over, until it has."""
        self._capturer = capturer
        self._writer = writer
        self._index = index
        self._uploads = uploads
        self._pointers = pointers
        self._on_checkpoint = on_checkpoint

    def commit(self, views: Mapping[str, TrialView], notes: Notes) -> int:
        """Commit what is ready, and count the changes made. A `StoreError` loses nothing."""
        stored = self._uploads.stored
        tasks = self._ready(stored)
        changed = [task for task in tasks if task.outcome and task.outcome.change]
        ours = {name: view for name, view in views.items() if name not in self.displaced}
        removals = self.deletions.plan(ours, stored, tasks, self._uploads.awaited())
        claims = self._claims(tasks, stored)
        changes = [
            *claims,
            *(self._guarded(task, stored) for task in changed),
            *removals.changes.values(),
            *self._annotations(notes, stored),
        ]
        if self._rank:
            changes = [replace(change, rank=self._rank) for change in changes]
        commit = self._writer.commit(changes)
        self.assigned.clear()
        rejected = {
            task: commit.rejected[at]
            for at, task in enumerate(changed, len(claims))
            if at in commit.rejected
        }
        first_removal = len(claims) + len(changed)
        removed = [
            path
            for at, path in enumerate(removals.changes, first_removal)
            if at not in commit.rejected
        ]
        self._record(tasks, rejected, [*removed, *removals.moot])
        self._note_displacements(changes, commit, stored)
        if commit.created:
            what = _describe(changed, rejected, removed)
            otherwise = "a takeover" if claims else "notes on trials"
            log.info("snapshot %d: %s", commit.snapshot.id, what or otherwise)
        return len(tasks) - len(rejected) + len(removed)

    def _ready(self, stored: Stored) -> list[Task]:
        """Directories first and pointers last, each only after what it depends on."""
        uploads = self._uploads
        logs_cut_at: dict[str, float] = {}
        for task in uploads.all():
            if task.item.role is Role.LOG and self._holds_checkpoints_back(task):
                cut_at = task.started_at if task.outcome else 0.0
                logs_cut_at[task.trial] = min(cut_at, logs_cut_at.get(task.trial, cut_at))
        ready = {
            path: task
            for path, task in uploads.done.items()
            if not task.needs
            and (
                not task.is_checkpoint
                or task.started_at <= logs_cut_at.get(task.trial, task.started_at)
            )
        }
        pointers = [task for task in uploads.done.values() if task.needs]
        whole = {path for path, task in ready.items() if task.outcome and not task.outcome.is_part}
        return [*ready.values(), *(t for t in pointers if self._has_its_needs(t, whole, stored))]

    def _holds_checkpoints_back(self, log_task: Task) -> bool:
        """No checkpoint may be ahead of its log, but none waits for a log that is stuck."""
        uploads, obstacle = self._uploads, log_task.obstacle
        if log_task.path not in uploads.waiting:
            return True
        if log_task.trial in self.displaced or uploads.is_urgent:
            return False
        return isinstance(obstacle, RewrittenLogError) or log_task.is_worth_a_wait(
            self._capturer.readiness.settle
        )

    def _has_its_needs(self, pointer: Task, ready: set[str], stored: Stored) -> bool:
        uploads = self._uploads
        # Names get reused, so one that is stored is absent too while a new version is on its way.
        changed = {task.path for task in uploads.all() if task.is_checkpoint}
        absent = [
            path
            for path in pointer.needs
            if path not in ready and (path in changed or stored.entry(path) is None)
        ]
        hopeless = [path for path in absent if not self._is_on_its_way(path)]
        if not hopeless:
            return not absent
        if hopeless == absent and self._may_dangle(pointer, hopeless, stored):
            return True
        uploads.send_back(pointer, f"names {hopeless[0]}, which is not stored")
        return False

    def _is_on_its_way(self, path: str) -> bool:
        if (task := self._uploads.waiting.get(path)) is None:
            return path in self._uploads.running or path in self._uploads.done
        is_shared = isinstance(task.obstacle, AwaitingRanksError) and task.obstacle.is_promising
        return is_shared or task.is_worth_a_wait(self._capturer.readiness.settle)

    def _may_dangle(self, pointer: Task, absent: list[str], stored: Stored) -> bool:
        """What it names may be gone for good. It is then stored, but never over a sound one."""
        earlier = self._pointers.named_by_stored(pointer.path, stored.entry(pointer.path), stored)
        if earlier and all(map(stored.entry, earlier)):
            return False
        return self._uploads.waiting.keys().isdisjoint(absent) and (
            self._capturer.completeness.waives_doubts
            or self._capturer.readiness.since(f"{pointer.path}/dangling/") >= DOUBT_SECONDS
        )

    def _guarded(self, task: Task, stored: Stored) -> Change:
        """A pointer falls with any checkpoint of its own that this commit rejects."""
        assert task.outcome
        assert task.outcome.change
        change, needed = task.outcome.change, {}
        for path in task.needs:
            if (other := self._uploads.done.get(path)) and other.outcome and other.is_checkpoint:
                needed[stored.name(path)] = other.outcome.entries[path].version
        return replace(change, expects={**change.expects, **needed}) if needed else change

    def _claims(self, tasks: list[Task], stored: Stored) -> list[Change]:
        """A lost trial is ours again once its new owner's files have been restored here."""
        restored = [(t.trial, t.outcome) for t in tasks if t.outcome and t.outcome.is_restored]
        owners = {trial: stored.trial(trial).owners.get(self._rank) for trial in dict(restored)}
        returned = {
            trial
            for trial, outcome in restored
            if (owner := owners[trial])
            and self._writer.name in owner.former
            and outcome.was_written_by(owner.writer)
        } - {t.trial for t in self._uploads.waiting.values() if isinstance(t.obstacle, StaleError)}
        self.displaced.difference_update(returned)
        claimed = sorted(returned | self.assigned)
        return [Change(stored.name(trial), take_over=True, restored=True) for trial in claimed]

    def _annotations(self, notes: Notes, stored: Stored) -> list[Change]:
        return [
            Change(stored.name(trial), notes=wanted)
            for trial, wanted in notes
            if trial not in self.displaced
            and not wanted.items() <= stored.trial(trial).notes.items()
        ]

    def _record(self, tasks: list[Task], rejected: dict[Task, Rejection], gone: list[str]) -> None:
        accepted = {t.path: t.outcome.seen for t in tasks if t.outcome and t not in rejected}
        self._index.update(accepted, forgotten=gone)
        self.deletions.discard(gone)
        for task in tasks:
            if (why := rejected.get(task)) is Rejection.DISPLACED:
                self._uploads.send_back(task, DISPLACED)
            elif why:
                task.count_failed_upload()
                self._uploads.send_back(task, f"has to be read again: {why.value}", ready_in=0)
            elif task.outcome and task.outcome.is_part:
                self._uploads.send_back(task, "has this node's part stored")
                task.try_at_once()
            elif task.outcome:
                task.is_committed = True
                del self._uploads.done[task.path]
                if task.item.role is Role.POINTER and task.outcome.change:
                    self._pointers.remember(task.path, task.outcome.entries[task.path], task.needs)
                if task.is_checkpoint:
                    self._on_checkpoint(task.trial, task.path, task.step)

    def _note_displacements(self, changes: list[Change], commit: Commit, stored: Stored) -> None:
        lost = {
            changes[at].trial for at, why in commit.rejected.items() if why is Rejection.DISPLACED
        }
        for name in lost:
            if (trial := stored.local(name)) not in self.displaced:
                self.displaced.add(trial)
                log.error(
                    "another node has taken over the trial %r, so nothing more of it is stored "
                    "from here; to go on with it on this node, restore it first",
                    name or ".",
                )


def _describe(changed: list[Task], rejected: Mapping[Task, Rejection], removed: list[str]) -> str:
    stored = [task for task in changed if task not in rejected]
    checkpoints = [
        task.path if task.is_committed else f"this node's part of {task.path}"
        for task in stored
        if task.is_checkpoint
    ]
    others = sum(task.item.role not in {Role.CHECKPOINT, Role.DIRECTORY} for task in stored)
    only_directories = stored and not (checkpoints or others or removed)
    parts = [
        *(["directories"] if only_directories else []),
        *(checkpoints if len(checkpoints) <= 3 else [f"{len(checkpoints)} checkpoints"]),
        *([f"{others} changed"] if others else []),
        *([f"{len(removed)} removed"] if removed else []),
    ]
    return ", ".join(parts)
