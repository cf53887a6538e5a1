"""Passes over the root, each of which ends in at most one snapshot."""

import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from syncd.capture.capturer import Capturer
from syncd.capture.scanner import Scanner
from syncd.capture.view import Role, TrialView
from syncd.errors import SyncdError
from syncd.snapshotter.commit import DISPLACED, Committer
from syncd.snapshotter.index import SyncIndex
from syncd.snapshotter.plan import Planner
from syncd.snapshotter.pointers import Pointers
from syncd.snapshotter.queue import Uploads
from syncd.snapshotter.ranks import Ranks
from syncd.snapshotter.task import Task
from syncd.snapshotter.upload import InTheWayError
from syncd.snapshotter.waiting import Waiting, list_waiting
from syncd.store import Writer

_TICK_SECONDS = 0.05
_URGENT_LINGER_SECONDS = 1.0
_SECONDS_AFTER_A_FAILURE = 1.0


class Snapshotter:
    """One thread calls `run_pass` and the methods after it; any may call those before.

    A pass uploads checkpoints and files, then cuts the logs, then commits. It lingers only so long
    for an upload, which goes on in the background and joins a later snapshot.
    """

    def __init__(
        self,
        scanner: Scanner,
        capturer: Capturer,
        writer: Writer,
        *,
        state_dir: Path,
        store_url: str,
        prefix: str = "",
        nodes: int = 1,
        on_checkpoint: Callable[[str, str, int | None], None] = lambda *_: None,
    ) -> None:
        identity = repr((store_url, writer.experiment.id, prefix, str(scanner.root.path)))
        name = hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()
        self._index = SyncIndex(state_dir / f"ledger-{name}.db")
        pointers = Pointers(capturer.kinds)
        self._scanner = scanner
        self._capturer = capturer
        self._background = writer.background
        self._planner = Planner(capturer, self._index)
        self._ranks = Ranks(nodes, capturer, writer, prefix) if nodes > 1 else None
        self._asked_for: set[str] = set()
        self._uploads = Uploads(capturer, writer, pointers, prefix, self._ranks)
        self._committer = Committer(
            capturer, writer, self._index, self._uploads, pointers, on_checkpoint
        )
        self.last_plan: tuple[Mapping[str, TrialView], Mapping[str, Task]] = ({}, {})
        """The views that the last pass planned from, and a task for each item the store lacked."""
        self._clean: dict[str, TrialView] = {}
        self._notes: list[tuple[str, Mapping[str, str]]] = []
        self._offered_notes: dict[str, dict[str, str]] = {}
        self._commit_error: SyncdError | None = None
        self._committed = 0
        self._last_commit = time.monotonic()

    @property
    def error(self) -> SyncdError | None:
        """The store's last failure, until it has taken all that was held up."""
        return self._commit_error or self._uploads.store_error

    @property
    def progress(self) -> int:
        """Grows with each new byte that is uploaded and each item that is committed."""
        return self._committed + self._uploads.bytes_read

    def upload_progress(self) -> tuple[int, int]:
        """Bytes done and bytes in all, of what is on its way now."""
        tasks = [task for task in self._uploads.all() if not task.obstacle or task.bytes_read]
        done = sum(t.size if t.outcome else min(t.size, t.bytes_read) for t in tasks)
        return done, sum(task.size for task in tasks)

    def hurry(self) -> None:
        """From now on, commit each thing as it arrives, and the newest checkpoints first."""
        self._uploads.is_urgent = self._background.is_urgent = True

    def annotate(self, trial: str, notes: Mapping[str, str]) -> None:
        """Have the next snapshot record these notes on a trial."""
        offered = self._offered_notes.setdefault(trial, {})
        if not notes.items() <= offered.items():
            offered.update(notes)
            self._notes.append((trial, notes))

    def has_notes_to_store(self) -> bool:
        return bool(self._notes)

    def waiting(self) -> list[Waiting]:
        """All that is not yet in the store, as of the last pass, and why."""
        return sorted(list_waiting(self._uploads, self._scanner.views), key=lambda w: w.path)

    def has_work(self) -> bool:
        views = self._scanner.views
        return any(self._clean.get(trial) is not view for trial, view in views.items())

    def run_pass(self, linger: float, should_stop: Callable[[], bool]) -> None:
        self._scanner.scan(all_logs=True, full=not self._scanner.has_events)
        self._plan()
        self._upload_and_commit(linger, should_stop)

    def idle(self, until: float, linger: float, should_stop: Callable[[], bool]) -> None:
        """Between passes, try again what had to wait, and commit checkpoints that arrive."""
        uploads = self._uploads
        while (left := until - time.monotonic()) > 0 and not should_stop():
            if self._ranks and self.has_work():
                self._ranks.poll()
                if self._ranks.asked_for() - self._asked_for:
                    return  # it may be rotated away before the next pass
            uploads.start(self._waiting(logs=False), self._scanner.views)
            is_busy = uploads.waiting or uploads.running
            uploads.collect(min(left, _TICK_SECONDS if is_busy else 4 * _TICK_SECONDS))
            has_news = any(task.is_checkpoint for task in uploads.done.values())
            is_due = has_news and time.monotonic() - self._last_commit >= linger
            if is_due or uploads.needs_a_commit:
                self._cut_logs_and_commit(linger, should_stop)

    def flush(self, linger: float, should_stop: Callable[[], bool]) -> bool:
        """Go on until all that is in the root now is stored, or waiting would not help.

        Returns False if it was stopped before that.
        """
        uploads = self._uploads
        uploads.is_flushing = True
        try:
            # What is on its way already may have changed again since, and needs a second round.
            for _ in range(2 if uploads.running or uploads.done else 1):
                self._scanner.scan(full=True)
                self._plan()
                while self._upload_and_commit(linger, should_stop):
                    if should_stop():
                        return False
        finally:
            uploads.is_flushing = False
        return True

    def take_over(self, trial: str) -> None:
        self._committer.displaced.discard(trial)
        self._committer.assigned.add(trial)

    def close(self) -> None:
        self._uploads.close()
        self._index.close()

    def _plan(self) -> None:
        uploads, views = self._uploads, self._scanner.views
        earlier, wanted = uploads.waiting, {}
        if self._ranks:
            self._ranks.poll()
            self._asked_for = self._ranks.asked_for()
        self._clean = {trial: view for trial, view in self._clean.items() if trial in views}
        self._planner.keep_only(views)
        for trial, view in views.items():
            if self._clean.get(trial) is view and self._asked_for.isdisjoint(view.listings):
                continue
            plan = self._planner.plan(view, uploads.stored, self._asked_for)
            self._committer.deletions.note(trial, plan.missing)
            for task in plan.tasks:
                if old := earlier.get(task.path):
                    task.reason, task.obstacle = old.reason, old.obstacle
                wanted[task.path] = task
            if not plan.tasks:
                self._clean[trial] = view
        busy = uploads.running.keys() | uploads.done.keys()
        uploads.waiting = {path: task for path, task in wanted.items() if path not in busy}
        self.last_plan = views, wanted | uploads.running | uploads.done

    def _waiting(self, *, logs: bool) -> list[Task]:
        tasks, log = [*self._uploads.waiting.values()], Role.LOG
        if displaced := self._committer.displaced:
            for task in tasks:
                if task.trial in displaced:
                    task.postpone(DISPLACED)
            tasks = [task for task in tasks if task.trial not in displaced]
        return [task for task in tasks if (task.item.role is log) == logs]

    def _upload_and_commit(self, linger: float, should_stop: Callable[[], bool]) -> bool:
        """Tells whether more is to come of it."""
        self._work(linger, should_stop, logs=False)
        self._cut_logs_and_commit(linger, should_stop)
        uploads = self._uploads
        for task in uploads.waiting.values():
            if isinstance(task.obstacle, InTheWayError) and not uploads.stored.children(task.path):
                task.try_at_once()
        return bool(
            uploads.running
            or uploads.done
            or self.error
            or self._is_worth_a_wait(logs=False)
            or self._is_worth_a_wait(logs=True)
        )

    def _cut_logs_and_commit(self, linger: float, should_stop: Callable[[], bool]) -> None:
        uploads, views = self._uploads, self._scanner.views
        saved = {task.trial for task in uploads.done.values() if task.is_checkpoint}
        for trial in saved & views.keys():
            for path in views[trial].logs:
                if path in uploads.waiting:
                    uploads.waiting[path].retry_at = 0
                elif task := self._planner.changed_log(path, trial, uploads.stored):
                    uploads.add(task)
        self._work(linger, should_stop, logs=True)
        try:
            notes = self._notes.copy()
            self._committed += self._committer.commit(views, notes)
            del self._notes[: len(notes)]
            if self._ranks:
                self._ranks.follow_up()
            self._commit_error = None
        except SyncdError as error:
            self._commit_error = error
        if self.error:
            time.sleep(_SECONDS_AFTER_A_FAILURE)
        self._last_commit = time.monotonic()

    def _work(self, linger: float, should_stop: Callable[[], bool], *, logs: bool) -> None:
        uploads, started = self._uploads, time.monotonic()
        while True:
            uploads.start(self._waiting(logs=logs), self._scanner.views)
            is_running = any((t.item.role is Role.LOG) == logs for t in uploads.running.values())
            if not is_running and not self._is_worth_a_wait(logs=logs):
                return
            uploads.collect(_TICK_SECONDS)
            limit = min(linger, _URGENT_LINGER_SECONDS) if uploads.is_urgent else linger
            is_blocked = not logs and uploads.needs_a_commit
            if is_blocked or time.monotonic() - started >= limit or should_stop():
                return

    def _is_worth_a_wait(self, *, logs: bool) -> bool:
        if not logs and time.monotonic() < self._committer.deletions.settled_at():
            return True
        settle = self._capturer.readiness.settle
        return any(task.is_worth_a_wait(settle) for task in self._waiting(logs=logs))
