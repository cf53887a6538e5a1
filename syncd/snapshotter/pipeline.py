"""From the root to snapshots: the one object that the daemon talks to."""

import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from syncd.base.linux import nearest_existing
from syncd.base.paths import join
from syncd.base.threads import in_thread, repeat, spawn, wait_until
from syncd.base.timing import Deadline
from syncd.capture.capturer import Capturer
from syncd.capture.readiness import Cause
from syncd.capture.scanner import Scanner
from syncd.config.settings import Settings
from syncd.console.transcript import Transcripts
from syncd.errors import StoreError, SyncdError
from syncd.snapshotter.index import SyncIndex
from syncd.snapshotter.loop import Flush, Loop, Requests
from syncd.snapshotter.pruner import Pruner, Rank
from syncd.snapshotter.ranks import with_rank
from syncd.snapshotter.task import HELD, Task
from syncd.snapshotter.uploads import Uploads
from syncd.snapshotter.waiting import list_waiting
from syncd.status import Status
from syncd.store import NewerFormatError, Snapshot, Store, StoreRefusedError, Writer
from syncd.store.bases import Bases
from syncd.store.errors import RolledBackError
from syncd.store.rollback import has_missed_a_rollback

log = logging.getLogger(__name__)

_BUDGET_SECONDS = 0.25
_TRIMMED = (
    "ends in an unfinished record, and is stored without it; end the file with a newline to have "
    "all of it stored"
)


class SnapshotPipeline:
    """Every method is thread-safe. Only `start`, `prune` and `close` wait for the store."""

    def __init__(
        self,
        settings: Settings,
        open_store: Callable[[], Store],
        scanner: Scanner,
        capturer: Capturer,
        state_dir: Path,
        grace: Deadline,
        on_checkpoint: Callable[[str, str, int | None], None],
        rank: Rank | None = None,
    ) -> None:
        self.store = open_store()
        self._open_store = open_store
        self._experiment = settings.experiment
        self.turns = 0
        """Stands still while the loop hangs, and for an interval at most otherwise."""
        self._settings = settings
        self._scanner = scanner
        self._capturer = capturer
        self._state_dir = state_dir
        self._grace = grace
        self._on_checkpoint = on_checkpoint
        self._bases = Bases(state_dir / "bases", capturer.budget.room_for_bases)
        self._requests = Requests()
        self._loop: Loop | None = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._failure: SyncdError | None = None
        self._pruner = Pruner(settings, rank, self._ask_for_an_audit)

    @property
    def writer(self) -> Writer | None:
        """None until the store has answered."""
        return loop.writer if (loop := self._loop) else None

    @property
    def error(self) -> SyncdError | None:
        return self._failure or (loop.error if (loop := self._loop) else None)

    @property
    def progress(self) -> int:
        return loop.progress if (loop := self._loop) else 0

    def tasks(self) -> list[Task]:
        return loop.queue.all() if (loop := self._loop) else []

    def news(self) -> object:
        """Changes with all that can alter the status of a daemon that has nothing to do."""
        loop = self._loop
        seen = loop and (loop.omissions, loop.audit.problems, len(loop.queue.tasks))
        return self.progress, str(self.error), self._pruner.warning, seen

    def upload_progress(self) -> tuple[int, int]:
        """Bytes done and bytes in all, of what is on its way now."""
        tasks = [t for t in self.tasks() if t.round < HELD and (not t.cause or t.bytes_read)]
        done = sum(t.size if t.outcome else min(t.size, t.bytes_read) for t in tasks)
        return done, sum(task.size for task in tasks)

    def start(self) -> None:
        """Returns once the store has been tried. Raises if waiting will not change its answer."""
        self._bases.load()
        self._thread = spawn("snapshots", self._serve)
        repeat("budget", self._enforce_the_budget, self._closing, _BUDGET_SECONDS)
        if not self._settings.once:
            repeat("prune", self._prune_if_due, self._closing, self._pruner.pause())
        wait_until(lambda: self._loop or self._failure, self._grace.is_over)
        if (error := self._failure) and not self._loop:
            is_final = isinstance(error, StoreRefusedError | NewerFormatError)
            if is_final or self._settings.once or not isinstance(error, StoreError):
                raise error

    def flush(self, deadline: Deadline, *, is_thorough: bool = True) -> Flush:
        """Ask for all that the scanner has seen to be stored, while that makes progress."""
        stall = self._settings.timings.without_progress
        flush = Flush(deadline.or_stalled(lambda: self.progress, stall), is_thorough)
        self._requests.flushes.append(flush)
        self.wake()
        return flush

    def status(self, flush: Flush | None = None) -> Status:
        """With a flush that is over, it covers only what was written before that flush."""
        loop, views, prefix = self._loop, self._scanner.views, self._settings.trial or ""
        round_ = flush.round if flush and flush.is_over.is_set() else HELD
        if loop:
            unqueued = loop.planner.unqueued(views, round_)
            waiting = list_waiting(
                lambda: [t for t in loop.queue.all() if t.round <= round_], unqueued, views, prefix
            )
        else:
            everything = ((t, path) for t in views for path in views[t].changes_since(None))
            waiting = list_waiting(list, everything, views, prefix, "is waiting for the store")
        problems = [
            *([str(error)] if (error := self.error) else []),
            *(loop.audit.problems if loop else ()),
        ]
        trimmed = (f"{path} {_TRIMMED}" for path in sorted(loop.planner.trimmed if loop else ()))
        warnings = (self._pruner.warning, *(loop.omissions if loop else ()), *trimmed)
        if flush and not (flush.is_over.is_set() or waiting or problems):
            problems.append("the store did not answer in time, so the last pass is not finished")
        return Status(
            snapshot=(loop.writer.head.id or None) if loop else None,
            waiting=tuple(waiting),
            problems=tuple(problems),
            warnings=tuple(filter(None, warnings)),
            rests_on_settle_time=self._capturer.writers.rests_on_settle_time,
        )

    def close(self) -> None:
        """Waits for a request in flight."""
        self._closing.set()
        self.wake()
        if self._thread and not self._settings.once:  # the next single pass can use them
            self._bases.clear()
        if self._thread:
            self._thread.join()
        self.store.close()

    def wake(self) -> None:
        """Something has changed. Safe in a signal handler."""
        self._requests.inbox.put(None)

    def request_pass(self) -> None:
        self._requests.wants_a_pass = True
        self.wake()

    def take_over(self, trial: str) -> None:
        """Claim a trial with the next snapshot, whoever owns it. It is named as under the root."""
        self._requests.take_overs.append(trial)

    def owns(self, trial: str) -> bool:
        writer, name = self.writer, join(self._settings.trial or "", trial)
        record = writer.head.trial(name) if writer else None
        owner = record.owners.get(self._settings.node_rank) if record else None
        return bool(writer and owner and owner.writer == writer.name)

    def annotate(self, trial: str, notes: Mapping[str, str]) -> None:
        """Have the next snapshot record these notes on a trial."""
        self._requests.notes[trial] = {**self._requests.notes.get(trial, {}), **notes}

    def has_notes_to_store(self) -> bool:
        return bool(self._requests.notes)

    def prune(self, give_up: Callable[[], bool]) -> None:
        wait_until(in_thread("prune", self._pruner.finish).done, give_up)

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                self._loop = self._loop or self._join()
                self._loop.turn(has_failed=bool(self._failure))
                self._failure = None
            except SyncdError as failure:
                self._failure = failure
            except Exception as bug:
                if not self._failure:
                    log.exception("a pass failed; please report this")
                self._failure = SyncdError(f"a pass failed with {bug!r}", "please report this")
            self.turns += 1
            if self._loop and isinstance(error := self.error, RolledBackError):
                self._start_over(self._loop, error)
            elif self._failure:
                self._closing.wait(self._settings.timings.store_retry)
        if self._loop:
            self._loop.close()

    def _start_over(self, loop: Loop, error: RolledBackError) -> None:
        """All that we knew of the store is void, as after a restart."""
        self._failure, self._loop = error, None
        loop.close()
        self.store.close()
        self.store, self._experiment = self._open_store(), loop.writer.experiment.name
        for flush in self._requests.flushes:
            flush.round = HELD

    def _join(self) -> Loop:
        settings = self._settings
        writer = self.store.writer(
            writer_name(settings.root, settings.node_rank),
            experiment=self._experiment,
            state_dir=self._state_dir,
            compress=settings.compress,
            bases=self._bases,
        )
        self._pruner.join(self.store, writer)
        identity = (self.store.url, writer.experiment.id, settings.trial or "", str(settings.root))
        name = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
        index = SyncIndex(self._state_dir / f"ledger-{name}.db")
        self._failure = None
        local = self.store.local_path
        shares_the_disk = (
            local and os.stat(local).st_dev == os.stat(nearest_existing(settings.root)).st_dev
        )
        uploads = Uploads(
            settings, self._capturer, writer, self._grace, local if shares_the_disk else None
        )
        return Loop(
            settings, self._scanner, self._capturer, writer, index, uploads, self._requests,
            self._on_checkpoint, Transcripts(self._state_dir),
        )  # fmt: skip

    def _enforce_the_budget(self) -> float:
        """On a thread of its own, since the trainer's disk must not wait for the store."""
        is_holding = self._capturer.budget.enforce()
        self._bases.trim()
        return _BUDGET_SECONDS if is_holding else 4 * _BUDGET_SECONDS

    def _prune_if_due(self) -> float:
        # What an earlier prune released can be deleted only an hour later.
        is_urgent = any(task.cause is Cause.NO_ROOM for task in self.tasks())
        return self._pruner.prune_if_due(is_urgent=is_urgent)

    def _ask_for_an_audit(self) -> None:
        self._requests.wants_an_audit = True


def writer_name(root: Path, rank: int = 0) -> str:
    """Outlasts a restart and the loss of the state, and differs between nodes and between roots."""
    host = socket.gethostname()
    digest = hashlib.blake2b(os.fsencode(f"{host}\0{root}"), digest_size=4).hexdigest()
    return with_rank(f"{host.partition('.')[0][:24]}-{digest}", rank)


def is_rolled_back(root: Path, snapshot: Snapshot) -> bool:
    """Whether the store's root has been rolled back since this node last worked in `root`."""
    trial = snapshot.trial("")
    return trial is not None and has_missed_a_rollback(trial, writer_name(root.resolve()), 0)
