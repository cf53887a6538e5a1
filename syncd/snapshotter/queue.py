"""The upload queue, which alone moves a task from waiting to running to uploaded, and back."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from syncd.base.threads import Pool
from syncd.base.timing import Timings
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.root import VanishedError
from syncd.capture.view import Role, TrialView
from syncd.errors import SyncdError
from syncd.snapshotter.order import Order, Turn
from syncd.snapshotter.task import HELD, TINY_BYTES, Outcome, State, Task, fresh_until
from syncd.snapshotter.upload import Upload
from syncd.snapshotter.uploads import Uploads
from syncd.store import File

log = logging.getLogger(__name__)

DISPLACED = NotReadyError("is in a trial that another node has taken over", cause=Cause.DISPLACED)

_SOON_SECONDS = 0.2
_LATER_SECONDS = 2.0
_STALLED_SECONDS = 60
_FAILED_UPLOADS_WORTH_A_WAIT = 2
_CROWD = 64

Inbox = queue.SimpleQueue[tuple[Task, Outcome | Exception] | None]
"""Workers report here, and None only wakes the thread that drives the queue."""


class Queue:
    """One thread drives it. Any may read `all`, `bytes_read` and `store_error`.

    Logs, small items and big ones have a pool each, so that none waits behind another.
    """

    def __init__(
        self, capturer: Capturer, uploads: Uploads, order: Order, inbox: Inbox, timings: Timings
    ) -> None:
        self.tasks: dict[str, Task] = {}
        self.waiting: dict[str, Task] = {}
        self.running: dict[str, Task] = {}
        self.uploaded: dict[str, Task] = {}
        self.bundled: dict[str, Task] = {}
        """The bundle that each of these files is in."""
        self.displaced: set[str] = set()
        """The trials that this writer has lost."""
        self.is_flushing = False
        """An item that keeps changing then gets no new time to settle, or no flush would end."""
        self.bytes_read = 0
        self._groups = {
            State.WAITING: self.waiting,
            State.RUNNING: self.running,
            State.UPLOADED: self.uploaded,
        }
        self._capturer = capturer
        self._uploads = uploads
        self._order = order
        self._inbox = inbox
        self._timings = timings
        self._logs, self._light, self._heavy = Pool("logs", 4), Pool("light", 4), Pool("heavy", 16)
        # Their time goes to Python, where more threads would only fight for the GIL.
        self._tiny = Pool("tiny", 1)
        self._captures: dict[Task, Capture] = {}
        self._ahead: dict[str, Task] = {}
        """Shards on their way, whose checkpoints are not whole yet."""
        self._went_ahead: dict[str, Task] = {}
        """Those and the finished ones, until their checkpoints start."""
        self._store_error: SyncdError | None = None
        self._is_closed = False
        self._counting = threading.Lock()

    @property
    def store_error(self) -> SyncdError | None:
        """The store's last failure, while it holds a task up."""
        is_held_up = self._store_error and any(task.cause is Cause.STORE for task in self.all())
        return self._store_error if is_held_up else None

    @property
    def is_link_busy(self) -> bool:
        return bool(self._ahead) or any(task.is_heavy for task in self.running.values())

    def all(self) -> list[Task]:
        return [*self.tasks.values()]

    def awaited(self) -> set[str]:
        """The checkpoints that the pointers on their way name."""
        on_their_way = (*self.running.values(), *self.uploaded.values())
        return {path for task in on_their_way for path in task.needs}

    def add(self, task: Task) -> None:
        """It takes the place, and the turn, of a task that waits with an older version."""
        if old := self.tasks.get(task.path):
            task.round = min(task.round, old.round)
            if old.cause is not Cause.VANISHED:
                task.reason, task.cause = old.reason, old.cause
            if self.is_flushing and old.round < HELD and old.outcome is None:
                task.fresh_until, task.first_tried = old.fresh_until, old.first_tried
                task.ready_at, task.failed_uploads = old.ready_at, old.failed_uploads
            self._groups[old.state].pop(old.path)
        self.tasks[task.path] = self.waiting[task.path] = task
        if task.is_bundle:
            self.bundled.update(dict.fromkeys(task.paths, task))

    def unbundle(self, bundle: Task) -> None:
        for path in bundle.paths:
            self.bundled.pop(path, None)

    def renew(self, task: Task) -> None:
        """A committed task's item has changed, so it waits again, in the round that asked."""
        task.round = HELD if task.next_round is None else task.next_round
        self._move(task, State.WAITING)

    def remove(self, path: str) -> None:
        if task := self.tasks.pop(path, None):
            del self._groups[task.state][path]
            self._uploads.forget(task.item)
            self._recall_shards(task)

    def note_change(self, task: Task, round_: float) -> None:
        """The item of a task that is under way has changed or gone."""
        task.next_round = min(round_, HELD if task.next_round is None else task.next_round)

    def release(self, round_: float, is_wanted: Callable[[Task], object]) -> None:
        """Let held tasks start."""
        for task in self.tasks.values():
            if (task.round == HELD or task.next_round == HELD) and is_wanted(task):
                task.round = min(task.round, round_)
                if task.next_round is not None:
                    self.note_change(task, round_)

    def retry_all(self, settle: float) -> None:
        for task in self.waiting.values():
            task.fresh_until, task.failed_uploads = fresh_until(task.item, settle), 0
            if task.cause is not Cause.STORE:
                self.retry(task)

    def retry(self, task: Task) -> None:
        task.first_tried, task.retry_at = None, 0.0

    def start(self, views: Mapping[str, TrialView], *, logs: bool) -> None:
        """Start the logs, or all else, as far as their time has come and the link has room."""
        now = time.monotonic()
        due = [
            task
            for task in self.waiting.values()
            if task.round < HELD and task.retry_at <= now and task.is_log == logs
        ]
        if not due:
            return
        turn = self._order.turn([*self.all(), *self._ahead.values()], self.awaited())
        for task in turn.sorted(due):
            if task.trial in self.displaced:
                self.send_back(task, DISPLACED)
            elif not (turn.admits(task) and self._has_descriptors(task)):
                continue
            elif self._start(task, views, turn.unread):
                for other in turn.add(task):
                    other.gives_way = True
            elif task.is_checkpoint and task.cause is Cause.IN_FLIGHT:
                self._send_ahead(task, views, turn)

    def collect(self, timeout: float) -> list[Task]:
        """Take in what the workers have uploaded, waiting that long for the first."""
        if len(self.running) > _CROWD:  # waking for each would slow the workers
            time.sleep(timeout)
            timeout = 0
        uploaded = []
        try:
            while True:
                report, timeout = self._inbox.get(timeout=timeout), 0
                if report is None:
                    continue
                task, result = report
                if task.item.role is Role.PART:
                    del self._ahead[task.path]
                    continue
                self._captures.pop(task, None)
                if isinstance(result, Outcome):
                    self._succeed(task, result)
                    uploaded.append(task)
                else:
                    self.send_back(task, result, has_uploaded=True)
        except queue.Empty:
            return uploaded

    def send_back(self, task: Task, error: Exception, *, has_uploaded: bool = False) -> None:
        """Drop a task's upload, and let it wait for another try."""
        obstacle, now = self._obstacle(task, error), time.monotonic()
        task.failed_uploads += has_uploaded
        task.outcome, task.reason, task.cause = None, obstacle.reason, obstacle.cause
        # However long a failed upload took, the next try gets its own time to wait.
        is_afresh = has_uploaded and task.failed_uploads <= _FAILED_UPLOADS_WORTH_A_WAIT
        task.first_tried = now if is_afresh else task.first_tried or now
        if obstacle.cause is Cause.RANKS_AT_WORK and self._uploads.is_thorough:
            task.first_tried = None
        task.ready_at = None if obstacle.ready_in is None else now + obstacle.ready_in
        # A save in progress may be whole at any moment, and one that is overwritten only briefly.
        is_in_flight = now < task.fresh_until + _STALLED_SECONDS * task.is_checkpoint
        pause = _SOON_SECONDS if is_in_flight else _LATER_SECONDS
        if obstacle.cause is Cause.STORE:
            pause = self._timings.store_retry
        task.retry_at = now + max(0.02, min(pause, (task.ready_at or now + pause) - now))
        self._move(task, State.WAITING)
        error.__traceback__ = None  # its frames hold chunks

    def close(self) -> None:
        self._is_closed = True
        for capture in self._captures.values():
            self._capturer.release(capture)
        for pool in (self._logs, self._tiny, self._light, self._heavy):
            pool.close()

    def _move(self, task: Task, state: State) -> None:
        del self._groups[task.state][task.path]
        task.state, self._groups[state][task.path] = state, task

    def _succeed(self, task: Task, outcome: Outcome) -> None:
        task.outcome, task.cause = outcome, None
        self._move(task, State.UPLOADED)

    def _obstacle(self, task: Task, error: Exception) -> NotReadyError:
        if isinstance(error, NotReadyError):
            return error
        if isinstance(error, VanishedError):
            return NotReadyError("has vanished", cause=Cause.VANISHED)
        if isinstance(error, SyncdError):
            self._store_error = error
            return NotReadyError("is waiting for the store", cause=Cause.STORE)
        if isinstance(error, OSError):
            return NotReadyError.unreadable(error.strerror)
        if task.cause is not Cause.FAULT:
            log.error("syncd failed on %r; please report this", task.path, exc_info=error)
        return NotReadyError(f"made syncd fail: {error!r}", cause=Cause.FAULT)

    def _has_descriptors(self, task: Task) -> bool:
        is_alone = not task.is_checkpoint or not self._captures
        return is_alone or self._capturer.budget.can_pin(len(task.item.stamps))

    def _start(self, task: Task, views: Mapping[str, TrialView], unread: int) -> bool:
        try:
            upload = self._uploads.begin(task, views, self._meter(task))
            if not upload.is_moot:
                with self._capturer.releasing_on_error(upload.capture or Capture("")) as capture:
                    task.size = max(task.size, capture.size)  # it may have grown since the scan
                    self._uploads.require_room(task, unread)
        except Exception as error:  # noqa: BLE001 - each kind has its answer there
            self.send_back(task, error)
            return False
        if upload.capture:
            self._captures[task] = upload.capture
        # Bytes that are read a second time would make the link look faster than it is.
        task.bytes_read = max(task.bytes_read, self._recall_shards(task))
        task.needs, task.started_at, task.gives_way = upload.needs, time.monotonic(), False
        self._move(task, State.RUNNING)
        self._pool_of(task).submit(partial(self._work, task, upload))
        return True

    def _send_ahead(self, save: Task, views: Mapping[str, TrialView], turn: Turn) -> None:
        """Upload the closed shards of a save in progress, so that writing and sending overlap."""
        capturer = self._capturer
        if capturer.endings.is_over or time.monotonic() > save.fresh_until + _STALLED_SECONDS:
            return
        for item in self._uploads.shards_to_send_ahead(save):
            shard = Task(item, save.trial, None, 0, save.round, state=State.RUNNING)
            if item.path in self._ahead or capturer.writers.is_written(capturer.root, item.path):
                continue
            if not turn.admits(shard):
                return
            with suppress(NotReadyError):  # there is no room, which the checkpoint will report
                self._uploads.require_room(shard, turn.unread)
                self._ahead[item.path] = self._went_ahead[item.path] = shard
                turn.add(shard)
                upload = self._uploads.begin(shard, views, self._meter(shard))
                self._heavy.submit(partial(self._work, shard, upload))

    def _recall_shards(self, save: Task) -> int:
        """Stop the shards that went ahead of a save. Returns how many bytes they got through."""
        paths = save.item.stamps.keys() & self._went_ahead.keys()
        shards = [self._went_ahead.pop(path) for path in paths]
        for shard in shards:
            shard.gives_way = True
        return min(save.size, sum(shard.bytes_read for shard in shards))

    def _meter(self, task: Task) -> Callable[[int], None]:
        this_try = 0

        def on_read(count: int) -> None:
            nonlocal this_try
            if task.gives_way:
                raise NotReadyError("gave way to a checkpoint that saves more work")
            with self._counting:
                this_try += count
                if not task.is_log:  # a header is read twice
                    this_try = min(this_try, task.size)
                self.bytes_read += max(0, this_try - task.bytes_read)
                task.bytes_read = max(task.bytes_read, this_try)

        return on_read

    def _pool_of(self, task: Task) -> Pool:
        is_tiny = task.item.role in {Role.FILE, Role.DIRECTORY} and task.size < TINY_BYTES
        if task.is_bundle or (is_tiny and not self._capturer.writers.has_met_remote_files):
            return self._tiny
        if not task.is_log:
            return self._heavy if task.is_heavy else self._light
        stored = self._uploads.stored.entry(task.path)
        is_mostly_stored = isinstance(stored, File) and stored.size * 2 > task.size
        return self._logs if is_mostly_stored or not task.is_heavy else self._heavy

    def _work(self, task: Task, upload: Upload) -> None:
        if not self._is_closed:
            try:
                self._inbox.put((task, upload.run()))
            except Exception as error:  # noqa: BLE001 - the driving thread answers it
                self._inbox.put((task, error))
