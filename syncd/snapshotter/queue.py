"""Takes tasks from waiting, through a worker's upload, to done."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from syncd.base.lane import Lane
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.completeness import History, StoredVersionStandsError
from syncd.capture.recognition import series_of
from syncd.capture.root import VanishedError, join, parent_of
from syncd.capture.view import Role, TrialView
from syncd.capture.writers import NotReadyError
from syncd.errors import SyncdError
from syncd.snapshotter.log_checks import LogCheck, Visits
from syncd.snapshotter.pointers import Pointers
from syncd.snapshotter.ranks import AwaitingRanksError, Ranks
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import Outcome, Task
from syncd.snapshotter.upload import Transfer
from syncd.store import Content, File, Writer

log = logging.getLogger(__name__)

_SECONDS_AFTER_A_STORE_ERROR = 2.0
_TINY_BYTES = 64 * 1024
_MOST_UNCOMMITTED = 10_000  # plain files, each of which takes some kilobytes until its commit
_CROWD = 64
_SECONDS_PER_WAITING_TASK = 5e-6


class Uploads:
    """All tasks by path. One thread drives it; the workers only report back.

    Logs, small items and big ones have a lane each, so that none waits behind another.
    """

    def __init__(
        self,
        capturer: Capturer,
        writer: Writer,
        pointers: Pointers,
        prefix: str,
        ranks: Ranks | None,
    ) -> None:
        self.ranks = ranks
        self.waiting: dict[str, Task] = {}
        self.running: dict[str, Task] = {}
        self.done: dict[str, Task] = {}
        self.bytes_read = 0
        self.is_urgent = False
        """Time is short, so older checkpoints get the link only when nothing else wants it."""
        self.is_flushing = False
        """No later pass may come, so logs get time to settle, and other ranks to catch up."""
        self._capturer = capturer
        self._writer = writer
        self._pointers = pointers
        self._prefix = prefix
        self._logs = Lane("syncd-logs", 4)
        # Their time goes to Python, where more threads would only fight for the GIL.
        self._tiny = Lane("syncd-tiny", 1)
        self._light = Lane("syncd-light", 4)
        self._heavy = Lane("syncd-heavy", 16)
        self._captures: dict[Task, Capture] = {}
        self._finished: queue.SimpleQueue[tuple[Task, Outcome | Exception]] = queue.SimpleQueue()
        self._visits: Visits = {}
        self._store_has_failed = False
        self._is_closed = False
        self._counting = threading.Lock()
        self._moving = threading.Lock()

    @property
    def stored(self) -> Stored:
        return Stored(self._writer.head, self._prefix)

    @property
    def store_error(self) -> SyncdError | None:
        """A failure of the store that still holds a task up. Safe to ask from any thread."""
        obstacles = (task.obstacle for task in self.all()) if self._store_has_failed else ()
        return next((error for error in obstacles if isinstance(error, SyncdError)), None)

    @property
    def is_full(self) -> bool:
        """No more plain files start before a commit."""
        return len(self.running) + len(self.done) >= _MOST_UNCOMMITTED

    @property
    def needs_a_commit(self) -> bool:
        return len(self.done) >= _MOST_UNCOMMITTED - _CROWD

    def all(self) -> list[Task]:
        """Safe to call from any thread."""
        with self._moving:
            groups = self.waiting.copy(), self.running.copy(), self.done.copy()
        return [task for group in groups for task in group.values()]

    def add(self, task: Task) -> None:
        if task.path not in self.running and task.path not in self.done:
            self.waiting[task.path] = task

    def send_back(self, task: Task, reason: str, ready_in: float | None = None) -> None:
        """Drop a task's upload, and let it wait."""
        task.postpone(reason, ready_in)
        self._move(task, self.waiting)

    def start(self, tasks: Iterable[Task], views: Mapping[str, TrialView]) -> None:
        """Start those of the waiting `tasks` whose time has come and that have a lane."""
        now = time.monotonic()
        barred = Role.FILE if self.is_full else None
        if not (due := [t for t in tasks if t.item.role is not barred and t.retry_at <= now]):
            return
        outdated, awaited = _outdated(self.all()), self.awaited()
        due.sort(key=lambda task: (_ORDER[task.item.role], task in outdated, -(task.step or 0)))
        heavy = [task for task in self.running.values() if task.is_heavy]
        for task in due:
            if task.item.role is Role.FILE and self.is_full:
                break  # they come last
            has_to_queue = task.path not in awaited and self._is_behind(task, heavy, outdated)
            if has_to_queue or self._lacks_descriptors(task) or not self._start(task, views):
                continue
            awaited.update(task.needs)
            if task.is_heavy:
                heavy.append(task)
                if self.is_urgent:
                    self._clear_the_way(task, heavy)

    def collect(self, timeout: float) -> None:
        """Take in what the workers have finished, waiting that long for the first."""
        self._capturer.budget.enforce()
        # Waking for each task of a crowd, to go through all that wait, would slow the workers.
        time.sleep(len(self.waiting) * _SECONDS_PER_WAITING_TASK)
        if len(self.running) > _CROWD:
            time.sleep(timeout)
            timeout = 0
        try:
            while True:
                task, result = self._finished.get(timeout=timeout)
                timeout = 0
                self._captures.pop(task, None)
                if isinstance(result, Outcome):
                    task.outcome, task.obstacle = result, None
                    self._move(task, self.done)
                else:
                    task.count_failed_upload()
                    self._fail(task, result)
        except queue.Empty:
            return

    def awaited(self) -> set[str]:
        """The checkpoints that the pointers on their way name."""
        on_their_way = (*self.running.values(), *self.done.values())
        return {path for task in on_their_way for path in task.needs}

    def close(self) -> None:
        self._is_closed = True
        for capture in self._captures.values():
            self._capturer.release(capture)
        for lane in (self._logs, self._tiny, self._light, self._heavy):
            lane.close()

    def _move(self, task: Task, to: dict[str, Task] | None) -> None:
        """In one step, since a task that is in no group passes for stored."""
        with self._moving:
            for group in (self.waiting, self.running, self.done):
                group.pop(task.path, None)
            if to is not None:
                to[task.path] = task

    def _is_behind(self, task: Task, heavy: list[Task], outdated: set[Task]) -> bool:
        """Whether a task has to wait for the big uploads that are running."""
        if not task.is_heavy or task.item.role is Role.LOG:
            return False
        if not self._heavy.has_room:
            return True
        if self.is_urgent:
            return task in outdated and bool(heavy)
        # One at a time and newest first, or a slow store would finish none of a series.
        return task.series is not None and any(other.series == task.series for other in heavy)

    def _clear_the_way(self, newest: Task, heavy: list[Task]) -> None:
        """Give up older checkpoints of its series, unless most of them is through."""
        for task in heavy:
            is_older = task.series == newest.series and (task.step or 0) < (newest.step or 0)
            if is_older and task.bytes_read * 2 < task.size:
                for file in self._captures[task].files:
                    file.abandon("gave way to a newer checkpoint")

    def _lacks_descriptors(self, task: Task) -> bool:
        fits = not self._captures or self._capturer.budget.can_pin(len(task.item.stamps))
        return task.is_checkpoint and not fits

    def _start(self, task: Task, views: Mapping[str, TrialView]) -> bool:
        stored = self.stored
        check = self._log_check(stored, task) if task.item.role is Role.LOG else None
        transfer = Transfer(self._capturer, self._writer, stored, task, self._meter(task), check)
        # What can be rotated away is opened here and now. The rest is opened by its worker.
        capture, run = None, transfer.run
        try:
            if task.item.role in {Role.CHECKPOINT, Role.POINTER, Role.LINK}:
                capture = self._open_now(task, views)
                if self.ranks and task.item.is_directory:
                    note = self.ranks.note_on(task, capture)
                    run = partial(transfer.run_part, ranks=self.ranks, note=note)
                elif not task.is_checkpoint:
                    task.needs = self._pointers.named_by(task.item, capture, views)
                self._captures[task] = capture
        except StoredVersionStandsError:
            transfer = replace(transfer, stored=self.stored)  # another rank may just have stored it
            task.outcome = transfer.keep_stored()
            self._move(task, self.done)
            return False
        except Exception as error:  # noqa: BLE001 - each kind has its answer there
            if capture:
                self._capturer.release(capture)
            self._fail(task, error)
            return False
        task.started_at = time.monotonic()
        self._move(task, self.running)
        self._lane_of(task).submit(partial(self._work, transfer, run, capture))
        return True

    def _log_check(self, stored: Stored, task: Task) -> LogCheck:
        entry = stored.entry(task.path)
        content = entry.content if isinstance(entry, File) else Content()
        is_thorough = self.is_flushing and not self.is_urgent
        return LogCheck(content, self._visits, self._writer.background, is_thorough=is_thorough)

    def _meter(self, task: Task) -> Callable[[int], None]:
        this_try = 0

        def on_read(count: int) -> None:
            nonlocal this_try
            with self._counting:
                this_try += count
                self.bytes_read += max(0, this_try - task.bytes_read)
                task.bytes_read = max(task.bytes_read, this_try)

        return on_read

    def _lane_of(self, task: Task) -> Lane:
        role = task.item.role
        is_tiny = role in {Role.FILE, Role.DIRECTORY} and task.size < _TINY_BYTES
        if is_tiny and not self._capturer.readiness.has_met_remote_files:
            return self._tiny
        if role is not Role.LOG:
            return self._heavy if task.is_heavy else self._light
        stored = self.stored.entry(task.path)
        is_mostly_stored = isinstance(stored, File) and stored.size * 2 > task.size
        return self._logs if is_mostly_stored or not task.is_heavy else self._heavy

    def _open_now(self, task: Task, views: Mapping[str, TrialView]) -> Capture:
        item, ranks = task.item, self.ranks
        if not item.is_directory:
            if ranks and ranks.rank and item.role is Role.POINTER:
                raise StoredVersionStandsError  # rank 0 says which checkpoint is the latest
            return self._capturer.open(item)
        view = views.get(task.trial)
        if view is None or item.path not in view.listings:
            raise VanishedError
        if ranks:
            is_ending = self.is_urgent or self._capturer.completeness.waives_doubts
            ranks.require_turn(task, is_ending=is_ending)
        history = ranks.history(task) if ranks else self._history(task)
        return self._capturer.open_checkpoint(item, view.listings, history)

    def _history(self, task: Task) -> History:
        stored, parent = self.stored, parent_of(task.path)
        own = {name: (f.size, f.mtime_ns) for name, f in stored.files_in(task.path).items()}
        earlier = [
            (step, other)
            for other in (join(parent, name) for name in stored.children(parent))
            if series_of(other) == task.series
            and (step := self._capturer.kinds.step(task.item.kind, other)) is not None
            and step < (task.step or 0)
        ]
        return History(own, stored.files_in(max(earlier)[1]) if earlier else ())

    def _work(
        self, transfer: Transfer, run: Callable[[Capture], Outcome], capture: Capture | None
    ) -> None:
        if self._is_closed:
            return
        result: Outcome | Exception
        try:
            capture = capture or self._open_in_worker(transfer)
            result = run(capture)
        except Exception as error:  # noqa: BLE001 - the driving thread answers it
            result = error
        if capture:
            self._capturer.release(capture)
        self._finished.put((transfer.task, result))

    def _open_in_worker(self, transfer: Transfer) -> Capture:
        task = transfer.task
        if not (check := transfer.log_check):
            return self._capturer.open(task.item)
        entry = transfer.stored.entry(task.path)
        stored = entry if isinstance(entry, File) else None
        extends = check.extends_stored if stored else lambda _: False
        capture = self._capturer.open_log(task.path, stored.size if stored else 0, extends)
        if capture.unsettled_tail and self.is_flushing and not task.failed_uploads:
            self._capturer.release(capture)
            raise NotReadyError("has not settled yet", ready_in=capture.unsettled_tail)
        return capture

    def _fail(self, task: Task, error: Exception) -> None:
        if isinstance(error, VanishedError):
            self._move(task, None)
            return
        is_news = type(error) is not type(task.obstacle)
        task.obstacle = error
        if isinstance(error, NotReadyError):
            self.send_back(task, error.reason, error.ready_in)
            if self.is_flushing and isinstance(error, AwaitingRanksError) and error.is_promising:
                task.first_tried = None
        elif isinstance(error, SyncdError):
            self._store_has_failed = True
            self.send_back(task, "is waiting for the store")
            task.retry_at = time.monotonic() + _SECONDS_AFTER_A_STORE_ERROR
        elif isinstance(error, OSError):
            remedy = "make it readable to this user, or --exclude it"
            self.send_back(task, f"cannot be read: {error.strerror}; {remedy}")
        else:
            if is_news:
                log.error("syncd failed on %r; please report this", task.path, exc_info=error)
            self.send_back(task, f"made syncd fail: {error!r}")
        error.__traceback__ = None  # its frames hold chunks


_ORDER = {
    role: place
    for place, role in enumerate(
        (Role.POINTER, Role.LINK, Role.CHECKPOINT, Role.LOG, Role.DIRECTORY, Role.FILE)
    )
}


def _outdated(tasks: Iterable[Task]) -> set[Task]:
    """The checkpoints that have a later one of their series ready or on its way."""
    checkpoints = [task for task in tasks if task.step is not None]
    newest: dict[str | None, int] = {}
    for task in checkpoints:
        newest[task.series] = max(task.step or 0, newest.get(task.series, 0))
    return {task for task in checkpoints if task.step != newest[task.series]}
