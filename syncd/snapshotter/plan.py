"""Compares the root with what the store has, and gives the queue a task for each difference."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping

from syncd.base.paths import ancestors, is_under
from syncd.capture.trial import Stamp
from syncd.capture.view import Item, Role, TrialView
from syncd.snapshotter.deletions import Deletions
from syncd.snapshotter.index import TRIMMED, Seen, SyncIndex, fingerprint, fingerprint_of_file
from syncd.snapshotter.queue import Queue
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import HEAVY_BYTES, HELD, TINY_BYTES, State, Task, fresh_until

_MOST_UNCOMMITTED = 6000  # plain files, each of which takes some kilobytes until its commit
_BUNDLE_FILES = range(8, 500)


class Planner:
    """A trial is compared as a whole once. After that, only what its views show to have changed.

    One thread plans. Any may call `unqueued`.
    """

    def __init__(self, index: SyncIndex, queue: Queue, deletions: Deletions, settle: float) -> None:
        self.trimmed: frozenset[str] = frozenset()
        """The closed logs that are stored without their unfinished last record."""
        self._index = index
        self._queue = queue
        self._deletions = deletions
        self._settle = settle
        self._views: Mapping[str, TrialView] = {}
        # Plain files can be legion, so they are mere paths until the queue has room.
        self._held: dict[str, set[str]] = {}
        self._backlog: deque[tuple[float, str, list[str]]] = deque()
        self._unfinished: dict[str, set[str]] = {}
        """By trial, the items that may gain something at the next pass without a change."""

    @property
    def is_full(self) -> bool:
        """No more plain files start before a commit."""
        return bool(self._backlog) and _files_of(self._queue.uploaded) >= _MOST_UNCOMMITTED

    @property
    def backlog_round(self) -> float:
        return self._backlog[0][0] if self._backlog else HELD

    def unqueued(self, views: Mapping[str, TrialView], round_: float) -> Iterator[tuple[str, str]]:
        """The trial and path of each item of these rounds that may need a task and has none."""
        planned = self._views  # first, since an item goes on from here to the lists below
        if round_ == HELD:
            for trial, view in views.items():
                if view is not (earlier := planned.get(trial)):
                    yield from ((trial, path) for path in view.changes_since(earlier))
            for trial, held in [*self._held.items()]:
                yield from ((trial, path) for path in [*held])
        for asked_in, trial, paths in [*self._backlog]:
            yield from ((trial, path) for path in ([*paths] if asked_in <= round_ else ()))

    def has_seen(self, views: Mapping[str, TrialView]) -> bool:
        return views is self._views

    def plan(self, views: Mapping[str, TrialView], stored: Stored) -> None:
        queue = self._queue
        if views is not self._views:
            self._plan_views(views, stored)
        for task in [*queue.waiting.values()]:
            if task.is_bundle and (task.cause or task.trial not in views):
                self._dissolve(task, task.paths, stored)
            elif task.next_round is not None and not task.is_bundle:
                self.revisit(task.trial, task.path, stored, HELD)

    def _plan_views(self, views: Mapping[str, TrialView], stored: Stored) -> None:
        for task in [task for task in self._queue.waiting.values() if task.trial not in views]:
            if not task.is_bundle:
                self._queue.remove(task.path)
        self._held = {trial: held for trial, held in self._held.items() if trial in views}
        for trial, view in views.items():
            if view is not (earlier := self._views.get(trial)):
                paths = view.changes_since(earlier) if earlier else self._compare(view, stored)
                for path, seen in self._index.get_each(paths):
                    self._consider(view, path, seen, stored, HELD)
        self._views = views

    def distrust(self, trials: Collection[str] | None = None) -> None:
        """Have these trials, or all, compared as a whole again, since the store has changed."""
        if trials is None or not self._views.keys().isdisjoint(trials):
            kept = () if trials is None else self._views.keys() - trials
            self._views = {trial: self._views[trial] for trial in kept}

    def release(self, round_: float, stored: Stored, trials: Collection[str] | None = None) -> None:
        """Ask for all that has changed in these trials, or in all."""
        # In order, so that one commit touches few pages of the store's table.
        for trial in sorted({*self._held, *self._unfinished} if trials is None else trials):
            for path in self._unfinished.pop(trial, ()):
                self.revisit(trial, path, stored, HELD)
            if held := self._held.get(trial):
                self._backlog.append((round_, trial, sorted(held, reverse=True)))
            self._held.pop(trial, None)
        self._queue.release(round_, lambda task: trials is None or task.trial in trials)

    def refill(self, stored: Stored) -> None:
        queue = self._queue
        room = _MOST_UNCOMMITTED - _files_of(queue.running) - _files_of(queue.uploaded)
        while self._backlog and room > 0:
            round_, trial, paths = self._backlog[0]
            batch = paths[: -1 - min(room, _BUNDLE_FILES.stop - 1) : -1]
            bundled = self._bundle(trial, batch, stored, round_)
            for path in batch:
                if path not in bundled:
                    self.revisit(trial, path, stored, round_)
            del paths[-len(batch) :]
            room -= len(batch)
            if not paths:
                self._backlog.popleft()

    def _bundle(self, trial: str, paths: list[str], stored: Stored, round_: float) -> set[str]:
        """Queue the small new files together, which halves their cost. Returns their paths."""
        queue, view = self._queue, self._views.get(trial)
        bundles, size = [dict[str, Stamp]()], 0
        for item in map(view.item, paths) if view and len(paths) in _BUNDLE_FILES else ():
            if not item or item.role is not Role.FILE or not 0 < item.stamp.size < TINY_BYTES:
                continue
            if item.path in queue.tasks or item.path in queue.bundled or stored.has(item.path):
                continue
            if (size := size + item.stamp.size) > HEAVY_BYTES:
                bundles, size = [*bundles, {}], item.stamp.size
            bundles[-1].update(item.stamps)
        bundles = [stamps for stamps in bundles if len(stamps) in _BUNDLE_FILES]
        for stamps in bundles:
            queue.add(self._task(Item(min(stamps), Role.BUNDLE, stamps), trial, None, round_))
        return {path for stamps in bundles for path in stamps}

    def _dissolve(self, bundle: Task, unstored: Iterable[str], stored: Stored) -> None:
        self._queue.unbundle(bundle)
        for path in unstored:
            # A file may have gone over to another trial meanwhile.
            trial = next((t for t in ancestors(path) if t in self._views), bundle.trial)
            self.revisit(trial, path, stored, bundle.round)
        self._queue.remove(bundle.path)  # last, since an item that has no task passes for stored

    def revisit(self, trial: str, path: str, stored: Stored, round_: float) -> None:
        if view := self._views.get(trial):
            self._consider(view, path, self._index.get(path), stored, round_)
        elif path in self._queue.waiting:
            self._queue.remove(path)

    def revisit_saves(self, trial: str, stored: Stored, round_: float) -> None:
        """A checkpoint is stored, so what is left of an earlier one may now be rotation."""
        for path in self._unfinished.get(trial, ()):
            if (seen := self._index.get(path)) and seen.checkpoint_kind:
                self.revisit(trial, path, stored, round_)

    def demand(self, path: str, round_: float) -> None:
        """Queue a checkpoint even if it is as we stored it."""
        view = next((view for view in self._views.values() if path in view.listings), None)
        if path in self._queue.tasks:
            self._queue.release(round_, lambda task: task.path == path)
        elif view and (item := view.item(path)) and item.role is Role.CHECKPOINT:
            self._queue.add(self._task(item, view.directory, self._index.get(path), round_))

    def committed(self, task: Task, stored: Stored) -> None:
        """Take a task out of the queue, and plan what has become of its item meanwhile."""
        assert task.outcome
        if (members := task.outcome.members) is not None:
            unchanged = members if task.next_round is None else ()
            self._dissolve(task, (path for path in task.paths if path not in unchanged), stored)
            return
        self._note_trimmed(task.path, task.outcome.seen)
        if task.next_round is None:
            if not task.outcome.seen.fingerprint:
                self._unfinished.setdefault(task.trial, set()).add(task.path)
            self._queue.remove(task.path)
        else:  # not removed first, since an item that has no task passes for stored
            self._queue.renew(task)
            self.revisit(task.trial, task.path, stored, HELD)

    def _note_trimmed(self, path: str, seen: Seen | None) -> None:
        if seen and seen.fingerprint.startswith(TRIMMED):
            self.trimmed = self.trimmed | {path}
        elif path in self.trimmed:
            self.trimmed = self.trimmed - {path}

    def _compare(self, view: TrialView, stored: Stored) -> Iterator[str]:
        """The paths that are not as the index says, and those that only the index has."""
        unchanged, gone = set(), []
        for path, seen in self._index.of_trial(view.directory):
            if (stamp := view.lone_file(path)) and _is_file_stored(path, stamp, seen, stored):
                unchanged.add(path)
            elif (item := view.item(path)) is None:
                gone.append(path)
            elif _is_stored(item, seen, stored):
                unchanged.add(path)
                self._note_trimmed(path, seen)
        yield from gone
        yield from (path for path in view.changes_since(None) if path not in unchanged)

    def _consider(
        self, view: TrialView, path: str, seen: Seen | None, stored: Stored, round_: float
    ) -> None:
        trial, queue = view.directory, self._queue
        task = queue.bundled.get(path) or queue.tasks.get(path)
        if task and (task.is_bundle or task.state is not State.WAITING):
            queue.note_change(task, round_)
            return
        item = view.item(path)
        self._note_trimmed(path, seen if item else None)
        if item is None:
            if task and task.trial == trial:
                queue.remove(path)
            if seen and seen.trial == trial and not view.stamp(path):
                self._deletions.note(path, seen)
            return
        self._deletions.discard(item.tops)
        # A trial that is being removed must not hand its files up to one that has content.
        if seen and seen.trial != trial and is_under(trial, seen.trial):
            self._index.update({path: (seen := seen._replace(trial=trial))})
        if seen and _is_stored(item, seen, stored):
            queue.remove(path)
        elif round_ == HELD and not task and item.role in {Role.FILE, Role.DIRECTORY}:
            self._held.setdefault(trial, set()).add(path)
        else:
            queue.add(self._task(item, trial, seen, round_))

    def _task(self, item: Item, trial: str, seen: Seen | None, round_: float) -> Task:
        return Task(item, trial, seen, fresh_until(item, self._settle), round_)


def _files_of(tasks: Mapping[str, Task]) -> int:
    return sum(len(task.paths) for task in tasks.values())


def _is_file_stored(path: str, stamp: Stamp, seen: Seen, stored: Stored) -> bool:
    """The quick yes of `_is_stored`, for nearly all of a restart's work."""
    return (
        not stored.lost
        and seen.fingerprint == fingerprint_of_file(path, stamp)
        and seen.version == stored.version_of_file(path)
    )


def _is_stored(item: Item, seen: Seen, stored: Stored) -> bool:
    """Whether the store's head has the very version that is on the disk, with all its bytes."""
    is_unchanged = seen.fingerprint.removeprefix(TRIMMED) == fingerprint(item.stamps)
    if item.role is Role.DIRECTORY:
        # It may be a checkpoint so far deleted that no kind knows it. And writers share folders.
        return bool(seen.checkpoint_kind) or (is_unchanged and stored.has(item.path))
    if not is_unchanged:
        return False
    entries = stored.entries_of(item)
    has_siblings = item.role is not Role.CHECKPOINT or not entries or entries.keys() >= {*item.tops}
    return (
        has_siblings
        and version_of(item.path, entries) == seen.version
        and not stored.has_lost(entries)
    )
