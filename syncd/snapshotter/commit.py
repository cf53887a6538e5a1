"""Chooses the finished uploads that make a consistent snapshot, and commits them."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.view import Role, TrialView
from syncd.config.settings import Settings
from syncd.snapshotter.deletions import Deletions
from syncd.snapshotter.index import Seen, SyncIndex
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.queue import DISPLACED, Queue
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import HELD, State, Task
from syncd.snapshotter.upload import was_written_here
from syncd.snapshotter.uploads import Uploads
from syncd.store import Change, Commit, Directory, Entry, Rejection, Writer

log = logging.getLogger(__name__)


class Committer:
    def __init__(
        self,
        settings: Settings,
        writer: Writer,
        index: SyncIndex,
        queue: Queue,
        uploads: Uploads,
        deletions: Deletions,
    ) -> None:
        self.began = 0.0
        """When the last commit chose its changes."""
        self._rank, self._settle = settings.node_rank, settings.settle
        self._writer = writer
        self._index = index
        self._queue = queue
        self._uploads = uploads
        self._deletions = deletions
        self._assigned: set[str] = set()

    def take_over(self, trial: str) -> None:
        self._queue.displaced.discard(trial)
        self._assigned.add(trial)

    def commit(
        self,
        views: Mapping[str, TrialView],
        notes: dict[str, Mapping[str, str]],
        console: Sequence[Change],
    ) -> list[Task]:
        """Commit what is ready, and return the tasks that are done. A `StoreError` loses nothing.

        The `notes` on trials that the store has then are taken out.
        """
        self.began, stored, noted = time.monotonic(), self._uploads.stored, notes.copy()
        lineage = self._uploads.lineage(views)
        tasks = self._ready(stored, lineage)
        changed = [task for task in tasks if task.outcome and task.outcome.change]
        ours = {name: view for name, view in views.items() if name not in self._queue.displaced}
        removals = self._deletions.plan(ours, lineage, tasks, self._queue.awaited())
        claims = self._claims(tasks, stored, views)
        changes = [
            *claims,
            *(self._guarded(task, stored) for task in changed),
            *removals.changes.values(),
            *(annotations := self._annotations(noted, stored)),
            *(console if "" not in self._queue.displaced else ()),
        ]
        if self._rank:
            changes = [replace(change, rank=self._rank) for change in changes]
        commit = self._writer.commit(changes)
        self._assigned.clear()
        for trial in (stored.local(claim.trial) for claim in claims):
            if owner := self._uploads.stored.trial(trial).owners.get(self._rank):
                summary = commit.snapshot.manifest.summary
                self._index.note_claim(trial, owner.epoch, summary.id, summary.token)
        for trial in [trial for trial in noted if notes[trial] is noted[trial]]:
            del notes[trial]
        verdicts = (commit.rejected.get(at) for at in range(len(claims), len(changes)))
        rejected = {task: why for task in changed if (why := next(verdicts))}
        removed = [path for path in removals.changes if not next(verdicts)]
        done = self._record(tasks, rejected, [*removed, *removals.moot])
        self._note_displacements(changes, commit, stored)
        if commit.created:
            what = _describe([task for task in changed if task not in rejected], removed)
            otherwise = "a takeover" if claims else "notes on trials"
            if what or claims or annotations:  # the console is no news to whoever reads it
                log.info("snapshot %d: %s", commit.snapshot.id, what or otherwise)
        return done

    def _ready(self, stored: Stored, lineage: Lineage) -> list[Task]:
        """Logs come first and pointers last: each thing with or after what it depends on."""
        logs_cut_at: dict[str, float] = {}
        for task in self._queue.all():
            if task.is_log and self._holds_checkpoints_back(task):
                cut_at = task.started_at if task.outcome else 0.0
                logs_cut_at[task.trial] = min(cut_at, logs_cut_at.get(task.trial, cut_at))
        uploaded = [*self._queue.uploaded.values()]
        ready = [
            task
            for task in uploaded
            if not task.needs
            and (not task.is_checkpoint or task.started_at <= logs_cut_at.get(task.trial, HELD))
        ]
        ready.sort(key=lambda task: (not task.is_log, not task.is_checkpoint))
        whole = {task.path for task in ready if task.outcome and not task.outcome.is_part}
        return [
            *ready,
            *(t for t in uploaded if t.needs and self._has_its_needs(t, whole, lineage)),
        ]

    def _holds_checkpoints_back(self, log_task: Task) -> bool:
        """No checkpoint may be ahead of its log, but none waits for a log that is stuck."""
        if log_task.state is not State.WAITING:
            return True
        is_coming = log_task.cause is Cause.REWRITTEN or log_task.is_worth_a_wait(self._settle)
        return is_coming and not self._uploads.grace.is_set

    def _has_its_needs(self, pointer: Task, ready: set[str], lineage: Lineage) -> bool:
        stored = self._uploads.stored
        # Names get reused, so one that is stored is absent too while a new version is on its way.
        tasks = self._queue.tasks
        absent = [p for p in pointer.needs if p not in ready and (p in tasks or not stored.has(p))]
        hopeless = [path for path in absent if not self._is_on_its_way(path)]
        if not hopeless:
            return not absent
        if hopeless == absent and self._may_dangle(pointer, hopeless, lineage):
            return True
        self._queue.send_back(pointer, NotReadyError(f"names {hopeless[0]}, which is not stored"))
        return False

    def _is_on_its_way(self, path: str) -> bool:
        if not (task := self._queue.tasks.get(path)) or task.round == HELD:
            return False
        return task.cause is Cause.RANKS_AT_WORK or task.is_worth_a_wait(self._settle)

    def _may_dangle(self, pointer: Task, absent: list[str], lineage: Lineage) -> bool:
        """What it names is gone for good. It is then stored, but never over a sound one."""
        earlier = lineage.named_by_stored(pointer.path)
        if earlier and all(map(self._uploads.stored.has, earlier)):
            return False
        return self._queue.tasks.keys().isdisjoint(absent) and self._uploads.may_dangle(
            pointer.item
        )

    def _guarded(self, task: Task, stored: Stored) -> Change:
        """If this commit rejects a log, its checkpoints fall with it, and so do their pointers."""
        assert task.outcome
        assert task.outcome.change
        change, needed = task.outcome.change, {}
        if task.is_checkpoint:
            change = replace(change, follows=True)
        for path in task.needs:
            if (other := self._queue.uploaded.get(path)) and other.outcome and other.is_checkpoint:
                entry = other.outcome.entries.get(path)
                needed[stored.name(path)] = entry.version if entry else None
        return replace(change, expects={**change.expects, **needed}) if needed else change

    def _claims(
        self, tasks: list[Task], stored: Stored, views: Mapping[str, TrialView]
    ) -> list[Change]:
        """A lost trial is ours again once the files of its last writer have been restored here.

        So is one that we had taken back, if the store has since gone back to before that.
        """
        ours, last_writers, due = self._writer.name, {}, set()
        rollbacks = self._uploads.rollbacks
        for trial in {task.trial for task in tasks}:
            owner = stored.trial(trial).owners.get(self._rank)
            if rollbacks.is_missed(stored, trial):
                is_followed = trial in views and rollbacks.is_followed(stored, views[trial])
                due |= {trial} if is_followed else set()
            elif owner and owner.has_displaced(ours):
                last_writers[trial] = _last_writer(stored.subtree(trial), owner.writer)
                due |= {trial} if self._has_lost_our_claim(stored, trial, owner.epoch) else set()
        returned = {
            task.trial
            for task in tasks
            if task.outcome
            and (writer := last_writers.get(task.trial))
            and task.outcome.shows_a_restore_from(writer)
            # Our own files prove nothing, unless a restore has put them here anew.
            and (writer != ours or (task.outcome.is_restored and _is_a_copy(task)))
        } - {task.trial for task in self._queue.waiting.values() if task.cause is Cause.STALE}
        self._queue.displaced.difference_update(returned)
        claimed = sorted(returned | due | self._assigned)
        return [Change(stored.name(trial), take_over=True, restored=True) for trial in claimed]

    def _has_lost_our_claim(self, stored: Stored, trial: str, epoch: int) -> bool:
        claimed_epoch, number, token = self._index.last_claim(trial)
        summary = stored.snapshot.ancestor(number)
        is_lost = summary.token != token if summary else number > stored.snapshot.id
        return is_lost and epoch < claimed_epoch

    def _annotations(self, notes: Mapping[str, Mapping[str, str]], stored: Stored) -> list[Change]:
        return [
            Change(stored.name(trial), notes=wanted)
            for trial, wanted in notes.items()
            if trial not in self._queue.displaced
            and not wanted.items() <= stored.trial(trial).notes.items()
        ]

    def _record(
        self, tasks: list[Task], rejected: dict[Task, Rejection], gone: list[str]
    ) -> list[Task]:
        accepted = {p: seen for task in tasks if task not in rejected for p, seen in _rows(task)}
        self._index.update(accepted, forgotten=gone)
        self._deletions.discard(gone)
        done = []
        for task in tasks:
            assert task.outcome
            if (why := rejected.get(task)) is Rejection.DISPLACED:
                self._queue.send_back(task, DISPLACED)
            elif why is Rejection.TOO_EARLY:
                continue  # its upload is good for the next commit
            elif why:
                again = NotReadyError(f"has to be read again: {why.value}", ready_in=0)
                self._queue.send_back(task, again, has_uploaded=True)
            elif task.outcome.is_part:
                self._queue.send_back(task, NotReadyError("has this node's part stored"))
                self._queue.retry(task)
            else:
                done.append(task)
        stored = self._uploads.stored
        for task in self._queue.waiting.values():
            if task.cause is Cause.IN_THE_WAY and not stored.children(task.path):
                self._queue.retry(task)
        return done

    def _note_displacements(self, changes: list[Change], commit: Commit, stored: Stored) -> None:
        lost = {
            changes[at].trial for at, why in commit.rejected.items() if why is Rejection.DISPLACED
        }
        for name in lost:
            if (trial := stored.local(name)) not in self._queue.displaced:
                self._queue.displaced.add(trial)
                log.error(
                    "another node has taken over the trial %r, so nothing more of it is stored "
                    "from here; to go on with it on this node, restore it first",
                    name or ".",
                )


def _last_writer(entries: Mapping[str, Entry], owner: str) -> str:
    """The owner, unless it ended before it had stored a file."""
    files = [entry for entry in entries.values() if not isinstance(entry, Directory)]
    if not files or any(file.writer == owner for file in files):
        return owner
    return max(files, key=lambda file: file.mtime_ns).writer


def _is_a_copy(task: Task) -> bool:
    return not any(map(was_written_here, task.item.stamps.values()))


def _rows(task: Task) -> Iterator[tuple[str, Seen]]:
    """Each sibling file has its own row, since a trainer may delete one without the others."""
    assert task.outcome
    seen, entries = task.outcome.seen, task.outcome.entries
    if task.outcome.members is not None:
        yield from task.outcome.members.items()
        return
    yield task.path, seen
    for path in (entries.keys() & task.item.tops) - {task.path} if seen.checkpoint_kind else ():
        yield path, seen._replace(version=version_of(path, entries))


def _describe(stored: list[Task], removed: list[str]) -> str:
    checkpoints = [
        task.path if task.outcome else f"this node's part of {task.path}"
        for task in stored
        if task.is_checkpoint
    ]
    plain = (task for task in stored if task.item.role not in {Role.CHECKPOINT, Role.DIRECTORY})
    others = sum(len((task.outcome and task.outcome.members) or task.paths) for task in plain)
    only_directories = stored and not (checkpoints or others or removed)
    parts = [
        *(["directories"] if only_directories else []),
        *(checkpoints if len(checkpoints) <= 3 else [f"{len(checkpoints)} checkpoints"]),
        *([f"{others} changed"] if others else []),
        *([f"{len(removed)} removed"] if removed else []),
    ]
    return ", ".join(parts)
