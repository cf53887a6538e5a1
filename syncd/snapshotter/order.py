"""Decides which uploads get the link: those that save the most work."""

import math
import time
from collections import deque
from collections.abc import Collection, Iterable

from syncd.base.timing import Deadline
from syncd.capture.view import Role
from syncd.snapshotter.task import State, Task
from syncd.store import Limits

_FIRST = {Role.POINTER: -4, Role.LINK: -3, Role.CHECKPOINT: -2, Role.LOG: -1}
_SAMPLED_SECONDS = 10.0
_MOST_AT_ONCE = 16


class Order:
    """Remembers how fast the link is, and when each trial's last checkpoint became safe."""

    def __init__(self, limits: Limits, grace: Deadline) -> None:
        self.limits = limits
        self.grace = grace
        self.safe_at: dict[str, float] = {}
        self.rate: float = limits.bandwidth or math.inf
        """Bytes of files a second, so that what need not be sent counts as speed."""
        self._samples: deque[tuple[float, int]] = deque()

    def measure(self, bytes_read: int, *, is_busy: bool) -> None:
        """Call it often. The first second of a transfer only fills the buffers."""
        now, samples = time.monotonic(), self._samples
        if not is_busy:
            samples.clear()
        elif not samples or now - samples[-1][0] >= 1:
            samples.append((now, bytes_read))
            while len(samples) > _SAMPLED_SECONDS:
                samples.popleft()
            if len(samples) > 2 and (moved := bytes_read - samples[1][1]):
                self.rate = moved / (now - samples[1][0])

    def turn(self, tasks: Collection[Task], awaited: set[str]) -> "Turn":
        return Turn(self, tasks, awaited)


class Turn:
    """The choice of what to start at one moment."""

    def __init__(self, order: Order, tasks: Collection[Task], awaited: set[str]) -> None:
        self._order = order
        self._awaited = awaited
        self._heavy = [
            task
            for task in tasks
            if task.state is State.RUNNING and _takes_long(task) and not task.gives_way
        ]
        self._awaits_a_commit = any(t.is_checkpoint and t.state is State.UPLOADED for t in tasks)
        self._newest: dict[str, int] = {}
        for item in (task.item for task in tasks if task.is_checkpoint and self._fits(task)):
            self._newest[item.series] = max(item.step or 0, self._newest.get(item.series, 0))

    @property
    def unread(self) -> int:
        return sum(map(_unread, self._heavy))

    def sorted(self, tasks: Iterable[Task]) -> list[Task]:
        """Of checkpoints the newest that can arrive, for the trial with most at risk, is first."""

        def place(task: Task) -> tuple[float, ...]:
            if not task.is_checkpoint:
                return (_FIRST.get(task.item.role, 0),)
            at_risk_since, step = self._order.safe_at.get(task.trial, 0), task.item.step or 0
            worth = not self._fits(task), self._is_outdated(task), at_risk_since, -step
            return _FIRST.get(task.item.role, 0), *worth

        return sorted(tasks, key=place)

    def admits(self, task: Task) -> bool:
        """Whether a task may start beside the large uploads that are running."""
        if self._awaits_a_commit and _takes_long(task) and not self._fits(task):
            return False  # its chunks would keep that commit waiting
        if not _takes_long(task) or not self._heavy or task.path in self._awaited:
            return True
        # Plain files never hold a checkpoint back.
        rivals = [t for t in self._heavy if t.is_checkpoint or not task.is_checkpoint]
        if self._order.grace.is_set:
            if self._is_outdated(task) or not task.is_checkpoint:
                return task.item.role is Role.PART and not any(t.is_checkpoint for t in rivals)
            if not self._fits(task):
                return not any(self._fits(t) or t.item.series == task.item.series for t in rivals)
            rivals = [t for t in rivals if not self._gives_way(t, task)]
            return len(rivals) < _MOST_AT_ONCE and self._fits(task, *rivals)
        # One of a series at a time, or a slow store would finish none.
        if task.is_checkpoint and any(t.item.series == task.item.series for t in rivals):
            return False
        limits, unread = self._order.limits, sum(map(_unread, rivals))
        has_room = unread < limits.concurrency * limits.chunk_size or 2 * task.size < unread
        return has_room and len(rivals) < min(_MOST_AT_ONCE, 2 * limits.concurrency)

    def add(self, task: Task) -> list[Task]:
        """Note that a task has started. Returns the running ones that have to give way to it."""
        self._awaited.update(task.needs)
        if not _takes_long(task):
            return []
        losers = [other for other in self._heavy if self._gives_way(other, task)]
        self._heavy = [*(other for other in self._heavy if other not in losers), task]
        return losers

    def _gives_way(self, running: Task, task: Task) -> bool:
        """In the grace, to a checkpoint that fits: what cannot arrive, and what it outdates."""
        if not (self._order.grace.is_set and task.is_checkpoint and self._fits(task)):
            return False
        if running.path in task.item.stamps:
            return False  # its own shard
        if not running.is_checkpoint or not self._fits(running):
            return True
        is_older = (running.item.step or 0) < (task.item.step or 0)
        if running.item.series != task.item.series or not is_older:
            return False
        # The estimate can be wrong, so one that is nearly through is finished if both fit.
        return 2 * running.bytes_read < running.size or not self._fits(task, running)

    def _is_outdated(self, task: Task) -> bool:
        return task.is_checkpoint and (task.item.step or 0) < self._newest.get(task.item.series, 0)

    def _fits(self, *tasks: Task) -> bool:
        grace = self._order.grace
        return not grace.is_set or sum(map(_unread, tasks)) / self._order.rate <= grace.left


def _takes_long(task: Task) -> bool:
    return task.is_heavy and not task.is_log


def _unread(task: Task) -> int:
    return max(0, task.size - task.bytes_read)
