"""Compares a trial with the index, to find what has changed and what has gone."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from syncd.capture.capturer import Capturer
from syncd.capture.root import Listing, is_under, parent_of
from syncd.capture.view import Item, Role, TrialView
from syncd.snapshotter.index import Seen, SyncIndex, fingerprint
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import Task

_MANY_FILES = 64


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    missing: dict[str, Seen] = field(default_factory=dict)
    """What this writer saw in the trial, and the scan no longer does."""


@dataclass(frozen=True)
class Planner:
    capturer: Capturer
    index: SyncIndex

    _stored_whole: dict[str, dict[str, Listing]] = field(default_factory=dict)
    """By trial, its directories of many plain files in which the last plan found nothing to do."""

    def plan(self, view: TrialView, stored: Stored, asked_for: Collection[str]) -> Plan:
        """`asked_for` are paths that get a task even if they are as we stored them."""
        trial = view.directory
        earlier = self._stored_whole.get(trial, {})
        same = {d for d, listing in earlier.items() if view.listings.get(d) is listing}
        same = {directory for directory in same if view.claims.get(directory) == {}}
        plan = Plan(missing=self.index.of_trial(trial, not_under=same))
        moved_in = {}
        for item in view.items(not_under=same):
            seen = plan.missing.pop(item.path, None) or self.index.get(item.path)
            if seen and seen.checkpoint_kind and item.role is Role.DIRECTORY:
                continue  # a checkpoint so far deleted that no kind knows it any more
            # A trial that is being removed must not hand its files up to one that has content.
            if seen and seen.trial != trial and is_under(trial, seen.trial):
                seen = moved_in[item.path] = seen._replace(trial=trial)
            if item.path in asked_for or not _is_stored(item, seen, stored):
                plan.tasks.append(self._task(item, trial, seen))
        self.index.update(moved_in)
        busy = {*map(parent_of, plan.missing), *(parent_of(task.path) for task in plan.tasks)}
        self._stored_whole[trial] = {
            directory: view.listings[directory]
            for directory, claims in view.claims.items()
            if directory in same
            or (directory and not claims and directory not in busy and _is_flat(view, directory))
        }
        return plan

    def keep_only(self, trials: Collection[str]) -> None:
        for trial in self._stored_whole.keys() - trials:
            del self._stored_whole[trial]

    def changed_log(self, path: str, trial: str, stored: Stored) -> Task | None:
        """A task for a log as it is this instant, if the store lacks any of it."""
        try:
            stamp = self.capturer.root.stamp(path)
        except OSError:
            return None  # the trial's plan reports it
        if stamp is None:
            return None
        item, seen = Item(path, Role.LOG, {path: stamp}), self.index.get(path)
        return None if _is_stored(item, seen, stored) else self._task(item, trial, seen)

    def _task(self, item: Item, trial: str, seen: Seen | None) -> Task:
        settle = self.capturer.readiness.settle
        age = (time.time_ns() - max(stamp.ctime_ns for stamp in item.stamps.values())) / 1e9
        task = Task(item, trial, seen, fresh_until=time.monotonic() + settle - max(0, age))
        if item.role is Role.CHECKPOINT:
            task.step = self.capturer.kinds.step(item.kind, item.path)
        return task


def _is_flat(view: TrialView, directory: str) -> bool:
    """Whether it has many files and no directory, as a trial's saved samples do."""
    listing = view.listings[directory]
    return len(listing.entries) >= _MANY_FILES and not any(listing.directories())


def _is_stored(item: Item, seen: Seen | None, stored: Stored) -> bool:
    is_unchanged = seen is not None and seen.fingerprint == fingerprint(item.stamps)
    return is_unchanged and stored.has(item.path)
