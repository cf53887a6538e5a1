"""The snapshotter's loop: plan, upload, cut the logs, commit."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Event

from syncd.base.linux import return_freed_memory
from syncd.base.timing import Deadline
from syncd.capture.capturer import Capturer
from syncd.capture.omissions import Omissions
from syncd.capture.scanner import Scanner
from syncd.config.settings import Settings
from syncd.console.transcript import Transcripts
from syncd.errors import SyncdError
from syncd.snapshotter.audit import Audit
from syncd.snapshotter.commit import Committer
from syncd.snapshotter.console import ConsoleUploads
from syncd.snapshotter.deletions import Deletions
from syncd.snapshotter.index import SyncIndex
from syncd.snapshotter.order import Order
from syncd.snapshotter.plan import Planner
from syncd.snapshotter.queue import Inbox, Queue
from syncd.snapshotter.task import HELD
from syncd.snapshotter.uploads import Uploads
from syncd.store import Writer

_TICK_SECONDS = 0.05
_LINGER_SECONDS = 5.0
"""The most that a commit waits for slower uploads, which then join a later one."""

_HURRIED_SECONDS = 1.0


@dataclass(eq=False)
class Flush:
    """A request that all that is in the root now be stored."""

    give_up: Callable[[], bool]

    is_thorough: bool
    """Long logs are read whole, and the store is asked whether it still has what it was given."""

    is_over: Event = field(default_factory=Event)
    round: float = HELD
    settled_at: float = 0.0


@dataclass
class Requests:
    """What other threads ask of the loop. It outlasts a loop that has to join the store again."""

    inbox: Inbox = field(default_factory=Inbox)
    flushes: list[Flush] = field(default_factory=list)
    take_overs: deque[str] = field(default_factory=deque)
    notes: dict[str, Mapping[str, str]] = field(default_factory=dict)
    wants_a_pass: bool = False
    wants_an_audit: bool = False


class Loop:
    """One thread calls `turn` again and again. Each pass or flush is a round of tasks.

    A checkpoint does not wait for a pass, and takes the rest of its trial along.
    """

    def __init__(
        self,
        settings: Settings,
        scanner: Scanner,
        capturer: Capturer,
        writer: Writer,
        index: SyncIndex,
        uploads: Uploads,
        requests: Requests,
        on_checkpoint: Callable[[str, str, int | None], None],
        transcripts: Transcripts,
    ) -> None:
        self.writer = writer
        self._settings = settings
        self._scanner = scanner
        self._index = index
        self._requests = requests
        self._grace = grace = uploads.grace
        self._on_checkpoint = on_checkpoint
        self._uploads = uploads
        self.audit = Audit(capturer.root, writer, index)
        self.omissions: list[str] = []
        self._find_omissions = Omissions(settings.root, capturer.kinds).of
        self._order = Order(writer.limits, grace)
        self.queue = Queue(capturer, uploads, self._order, requests.inbox, settings.timings)
        self._deletions = Deletions(
            capturer, settings.node_rank, is_restored_in_part=settings.latest_checkpoint
        )
        self.planner = Planner(index, self.queue, self._deletions, settings.settle)
        self._committer = Committer(settings, writer, index, self.queue, uploads, self._deletions)
        self._console = ConsoleUploads(transcripts, writer, settings.trial or "")
        self._rounds = itertools.count()
        self._pass_at = self._early_pass_at = self._saves_at = self._retry_at = -math.inf
        self._commit_by = math.inf
        self._commit_error: SyncdError | None = None
        self._committed = 0

    @property
    def error(self) -> SyncdError | None:
        """The store's last failure, until it has taken all that was held up."""
        return self._commit_error or self.queue.store_error

    @property
    def progress(self) -> int:
        """Grows with each new byte that is uploaded and each item that is committed."""
        return self._committed + self.queue.bytes_read

    def turn(self, *, has_failed: bool) -> None:
        self.writer.background.is_urgent = self._grace.is_set
        flushes = self._requests.flushes
        for flush in [flush for flush in flushes if flush.give_up()]:
            flushes.remove(flush)
        self.queue.is_flushing = bool(flushes)
        self._uploads.is_thorough = any(flush.is_thorough for flush in flushes)
        if self._settings.once and not flushes:
            self._collect(self._settings.interval)
            return
        if has_failed or self.queue.tasks or not self.planner.has_seen(self._scanner.views):
            self.audit.freshen(has_failed=has_failed)
        self._begin_rounds()
        self._advance(logs=False)
        now = time.monotonic()
        is_due = self._commit_by < math.inf and (now >= self._commit_by or not self._is_busy())
        if (is_due or self.planner.is_full) and now >= self._retry_at:
            self._commit()
            if self._end_flushes():
                return
        self._collect(self._time_to_spare())

    def close(self) -> None:
        self.queue.close()
        self._index.close()

    def _begin_rounds(self) -> None:
        requests, now = self._requests, time.monotonic()
        while requests.take_overs:
            self._committer.take_over(requests.take_overs.popleft())
        if new := [flush for flush in requests.flushes if flush.round == HELD]:
            requests.wants_an_audit |= any(flush.is_thorough for flush in new)
            round_ = self._begin_pass()
            self.queue.retry_all(self._settings.settle)
            for flush in new:
                flush.round, flush.settled_at = round_, self._deletions.settled_at()
        elif now >= self._next_pass():
            if is_wanted := requests.wants_a_pass:
                self._early_pass_at, requests.wants_a_pass = now, False
            # The event of a write just before the request may still be on its way.
            self._scanner.scan(all_logs=True, full=is_wanted or not self._scanner.has_events)
            self._begin_pass()
            if not requests.flushes:
                self.queue.retry_all(self._settings.settle)
        self.planner.plan(self._scanner.views, self._uploads.stored)
        if now >= self._saves_at or self._grace.is_set:
            self.queue.release(next(self._rounds), lambda t: t.round == HELD and t.item.is_urgent)
        if (ranks := self._uploads.ranks) and (self.queue.tasks or self._commit_by < math.inf):
            for path in ranks.asked_for():  # it may be rotated away before the next pass
                self.planner.demand(
                    path, min((f.round for f in requests.flushes), default=next(self._rounds))
                )

    def _begin_pass(self) -> int:
        requests, is_urgent = self._requests, self._grace.is_set
        prefix = self._uploads.stored.prefix
        if self.audit.ask_the_store(prefix, is_wanted=requests.wants_an_audit, is_urgent=is_urgent):
            self.planner.distrust()
        requests.wants_an_audit = False
        if self._uploads.ranks:
            self._uploads.ranks.poll()
        self.planner.distrust(
            self.audit.changed_by_others(self._uploads.lineage(self._scanner.views))
        )
        round_, self._pass_at = next(self._rounds), time.monotonic()
        self.planner.plan(self._scanner.views, self._uploads.stored)
        self.planner.release(round_, self._uploads.stored)
        self._commit_within(self._linger)
        return round_

    def _next_pass(self) -> float:
        if self._grace.is_set:
            return self._pass_at + min(self._settings.interval, _HURRIED_SECONDS)
        early = self._early_pass_at + _LINGER_SECONDS if self._requests.wants_a_pass else math.inf
        return (
            math.inf if self._settings.once else min(early, self._pass_at + self._settings.interval)
        )

    @property
    def _linger(self) -> float:
        """A flush has time, and so makes few snapshots."""
        most = math.inf if self._uploads.is_thorough else _LINGER_SECONDS
        return min(self._settings.interval, _HURRIED_SECONDS if self._grace.is_set else most)

    def _commit_within(self, seconds: float) -> None:
        self._commit_by = min(self._commit_by, time.monotonic() + seconds)

    def _advance(self, *, logs: bool) -> None:
        self.planner.refill(self._uploads.stored)
        self.queue.start(self._scanner.views, logs=logs)

    def _collect(self, timeout: float) -> None:
        for task in self.queue.collect(timeout):
            if task.item.is_urgent:
                self.planner.release(task.round, self._uploads.stored, [task.trial])
                rest = _LINGER_SECONDS if self._uploads.is_thorough else _HURRIED_SECONDS
                is_last_chance = self._grace.left < _LINGER_SECONDS
                self._commit_within(
                    0 if is_last_chance else max(rest, self._saves_at - time.monotonic())
                )
        self._order.measure(self.queue.bytes_read, is_busy=self.queue.is_link_busy)

    def _time_to_spare(self) -> float:
        """Workers, flushes and changes in the root end the wait."""
        queue, now = self.queue, time.monotonic()
        if self._commit_by < math.inf or queue.running or self._requests.flushes:
            return _TICK_SECONDS
        due = [self._next_pass(), now + _HURRIED_SECONDS if self._uploads.ranks else math.inf]
        for task in queue.waiting.values():
            if task.round < HELD and not task.is_log:
                due.append(task.retry_at)
            elif task.item.is_urgent:
                due.append(self._saves_at)
        return max(_TICK_SECONDS, min(due) - now)

    def _is_busy(self, *, logs: bool = False) -> bool:
        """Whether a commit would do well to wait."""
        if not logs and (
            self.planner.backlog_round < HELD or time.monotonic() < self._deletions.settled_at()
        ):
            return True
        tasks = itertools.chain(self.queue.running.values(), self.queue.waiting.values())
        return any(t.is_log == logs and t.is_worth_a_wait(self._settings.settle) for t in tasks)

    def _commit(self) -> None:
        self._cut_logs()
        self.omissions = [*map(str, self._find_omissions(self._scanner.views.values()))]
        stored, now = self._uploads.stored, time.monotonic
        try:
            if self._console.look():
                self.audit.freshen(has_failed=False)
            console = [*self._console.changes(self._uploads.stored)]
            tasks = self._committer.commit(self._scanner.views, self._requests.notes, console)
            for task in tasks:
                if task.is_checkpoint:
                    self._order.safe_at[task.trial] = now()
                    self._on_checkpoint(task.trial, task.path, task.item.step)
                if task.item.is_urgent and task.outcome and task.outcome.change:
                    self._saves_at = task.started_at + self._settings.interval / 6
                self.planner.committed(task, self._uploads.stored)
            for task in (t for t in tasks if t.is_checkpoint and t.outcome and t.outcome.change):
                self.planner.revisit_saves(task.trial, self._uploads.stored, task.round)
            self.audit.note_commit(self._uploads.stored)
            self._committed += len(tasks) + (self._uploads.stored.snapshot is not stored.snapshot)
            if self._uploads.ranks:
                self._uploads.ranks.follow_up()
            if tasks and self.audit.is_due and not self._grace.is_set:
                self._requests.wants_an_audit = self._requests.wants_a_pass = True
            self._commit_error = None
        except SyncdError as error:
            self._commit_error = error
        self._commit_by = math.inf
        if not self.queue.running:
            return_freed_memory()
        if self.error:
            self._retry_at = now() + self._settings.timings.store_retry / 2
        is_left = any(task.is_checkpoint for task in self.queue.uploaded.values())
        if is_left or self.error or self._requests.flushes or self.planner.backlog_round < HELD:
            self._commit_within(self._linger)

    def _cut_logs(self) -> None:
        """Logs go last, so that no stored checkpoint is ahead of its log."""
        saved = {t.trial: t.round for t in self.queue.uploaded.values() if t.is_checkpoint}
        if saved:
            views = self._scanner.views
            self._scanner.scan(also=[p for t in saved.keys() & views.keys() for p in views[t].logs])
            self.planner.plan(self._scanner.views, self._uploads.stored)
            self.queue.release(min(saved.values()), lambda t: t.is_log and t.trial in saved)
        patience = Deadline(self._linger, within=[self._grace])
        self._advance(logs=True)
        while self._is_busy(logs=True) and not patience.is_over() and not self._is_wanted():
            self._collect(_TICK_SECONDS)
            self._advance(logs=True)

    def _is_wanted(self) -> bool:
        return any(flush.round == HELD or flush.give_up() for flush in self._requests.flushes)

    def _end_flushes(self) -> bool:
        """A flush is over once its tasks are stored, or waiting would not help them."""
        settle, flushes = self._settings.settle, self._requests.flushes
        rounds = (task.round for task in self.queue.all() if task.is_worth_a_wait(settle))
        unfinished = min((self.planner.backlog_round, *rounds))
        over = [
            f for f in flushes if f.round < unfinished and f.settled_at <= self._committer.began
        ]
        for flush in () if self.error else over:
            flushes.remove(flush)
            flush.is_over.set()
        return bool(over) and not self.error
