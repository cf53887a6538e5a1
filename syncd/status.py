"""What a daemon tells about itself: above all, what is not yet safe."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from syncd.capture.completeness import EmptyCheckpointError
from syncd.capture.root import join, parent_of
from syncd.capture.view import Item, Role, TrialView
from syncd.config.units import count
from syncd.daemon.components import Components
from syncd.metrics import RunStatus
from syncd.snapshotter import Waiting
from syncd.snapshotter.index import fingerprint
from syncd.snapshotter.task import Task


class Status(Struct, frozen=True, kw_only=True):
    snapshot: int | None = None
    """The newest one that this daemon knows of."""

    waiting: tuple[Waiting, ...] = ()
    """What is not in the store yet. After a flush, only what was written before it."""

    runs: dict[str, list[RunStatus]] = {}
    """By trial."""

    problems: tuple[str, ...] = ()
    """Failures of the store, the root and the trackers, and rows that have not arrived."""

    rests_on_settle_time: bool = False
    """Open files cannot be told from closed ones here, so a long stall can pass for an end."""

    @property
    def is_safe(self) -> bool:
        return not self.waiting and not self.problems

    @property
    def verdict(self) -> str:
        """As in "all is safe: snapshot 7, 120 rows in 2 runs"."""
        runs = [run for of_trial in self.runs.values() for run in of_trial]
        rows = count(sum(run.delivered for run in runs), "row")
        held = [f"snapshot {self.snapshot}"] if self.snapshot else []
        held += [f"{rows} in {count(len(runs), 'run')}"] if runs else []
        verdict = "all is safe" if self.is_safe else "not all is safe"
        return f"{verdict}: {', '.join(held)}" if held else verdict

    def left(self, most: int = 50) -> list[str]:
        """A line for each thing that is not safe, up to `most`."""
        lines = [*self.problems, *(f"not stored: {item}" for item in self.waiting)]
        return [*lines[:most], f"and {len(lines) - most:,} more"] if len(lines) > most else lines


def status_of(parts: Components) -> Status:
    """As of the last pass. Safe to call from any thread; it asks neither store nor tracker."""
    problems, service = parts.metrics.problems(), parts.snapshots
    if service and (error := service.error):
        problems.insert(0, str(error))
    elif service and service.is_behind:
        problems.insert(0, "the store did not answer in time, so the last pass is not finished")
    if not parts.scanner.views:
        problems.append(f"the root {parts.settings.root} is gone")
    return Status(
        snapshot=(service.writer.head.id or None) if service and service.writer else None,
        waiting=tuple(service.snapshotter.waiting()) if service and service.snapshotter else (),
        runs=parts.metrics.status(),
        problems=tuple(problems),
        rests_on_settle_time=parts.capturer.readiness.rests_on_settle_time,
    )


def present_status_of(parts: Components) -> Status:
    """The same, with all that the scanner has seen change since the last pass."""
    service, prefix = parts.snapshots, parts.settings.trial or ""
    unread = parts.metrics.unread()
    status = status_of(parts)
    waiting = {item.path: item for item in status.waiting}
    if service:
        snapshotter = service.snapshotter
        reason = "has changed since the last pass" if snapshotter else "is waiting for the store"
        planned, tasks = snapshotter.last_plan if snapshotter else ({}, {})
        for trial, item in _unproven(parts.scanner.views, planned, tasks):
            waiting.setdefault(
                item.path, Waiting(join(prefix, trial), item.path, reason, item.size)
            )
    logs = [
        Waiting(name, "." if prefix else name or ".", "has logs that are not read to their end")
        for name in sorted(unread - {item.trial for item in waiting.values()})
    ]
    return replace(status, waiting=(*(waiting[path] for path in sorted(waiting)), *logs))


def _unproven(
    views: Mapping[str, TrialView], planned: Mapping[str, TrialView], tasks: Mapping[str, Task]
) -> Iterator[tuple[str, Item]]:
    """The items that neither the last pass found stored, nor a commit has stored since."""
    busy: dict[str, set[str]] = defaultdict(set)
    for task in tasks.values():
        if not task.is_committed:
            busy[task.trial].add(parent_of(task.path))
    for trial, view in views.items():
        earlier = planned.get(trial)
        if view is earlier and trial not in busy:
            continue
        # A trial can have many files, of which few directories have news.
        directories = busy[trial] | {
            directory
            for directory, claims in view.claims.items()
            if claims
            or not earlier
            or earlier.listings.get(directory) is not view.listings[directory]
        }
        known = {item.path: item.stamps for item in _items_in(earlier, directories)}
        for item in _items_in(view, directories):
            is_as_planned = known.get(item.path) == item.stamps
            if not _is_stored(item, tasks.get(item.path), is_as_planned=is_as_planned):
                yield trial, item


def _items_in(view: TrialView | None, directories: set[str]) -> Iterator[Item]:
    if view:
        claims = {
            directory: view.claims[directory] for directory in directories & view.claims.keys()
        }
        items = TrialView(view.directory, view.listings, claims).items()
        yield from (item for item in items if item.role is not Role.DIRECTORY)


def _is_stored(item: Item, task: Task | None, *, is_as_planned: bool) -> bool:
    if task is None:
        return is_as_planned
    if task.is_committed and (outcome := task.outcome):
        return task.item.stamps == item.stamps or outcome.seen.fingerprint == fingerprint(
            item.stamps
        )
    return is_as_planned and isinstance(task.obstacle, EmptyCheckpointError)
