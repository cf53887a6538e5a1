"""The daemon: it starts the two pipelines, passes news between them, and ends them in time."""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, get_args

from msgspec.structs import replace

from syncd.base.paths import join, parent_of
from syncd.base.threads import POLL_SECONDS, repeat, spawn, wait_until
from syncd.base.timing import Deadline
from syncd.capture.checkpoints.endings import Ending
from syncd.capture.survey import describe_files, describe_left_out
from syncd.capture.view import TrialView
from syncd.config.settings import Settings
from syncd.console.transcript import ROWS, Transcripts
from syncd.daemon import wiring
from syncd.daemon.heart import Heart
from syncd.daemon.hint import RowsHint
from syncd.daemon.quiescence import wait_until_quiet
from syncd.daemon.references import References
from syncd.daemon.reporting.builder import ReportBuilder
from syncd.daemon.reporting.health import Health
from syncd.daemon.reporting.history import TrialHistory
from syncd.daemon.reporting.reporter import Reporter
from syncd.daemon.reporting.writer import ReportWriter
from syncd.daemon.state import StateLock, leaving, state_directory, take_lock
from syncd.daemon.vitals import Vitals, vitals_of
from syncd.errors import UsageError
from syncd.metrics import Attempt
from syncd.snapshotter import SnapshotPipeline
from syncd.snapshotter.loop import Flush
from syncd.status import State, Status, Waiting

if TYPE_CHECKING:
    from syncd.daemon.reporting.endpoint import Endpoint

log = logging.getLogger(__name__)

TrialDirectory = str | os.PathLike[str]

_SCAN_SECONDS = 0.5
_IDLE_SCAN_SECONDS = 1.5
_LONGEST_SCAN_PAUSE = 5.0
_SCAN_SHARE_OF_A_CORE = 0.1
_SECONDS_TO_CLOSE = 1.0


class Daemon:
    """Syncs a root on background threads, between `start` and `stop` or inside a `with` block.

    The keyword arguments are the options of `syncd watch`, such as `to`, `track` and `interval`.
    A wrong one raises `SyncdError` here or in `start`. Later failures show in `status`.
    """

    def __init__(self, root: str | os.PathLike[str], **options: object) -> None:
        self.settings = settings = Settings.of(root, options)
        self.state_dir = state_dir = state_directory(settings.root, settings.state)
        self._grace = Deadline()
        self._closing_time = Deadline(within=[self._grace], margin=_SECONDS_TO_CLOSE / 2)
        self._working_time = Deadline(within=[self._grace], margin=_SECONDS_TO_CLOSE)
        store, catalog = wiring.store_for(settings), wiring.catalog_for(settings)
        self._ours = ours = wiring.own_directories(state_dir, store)
        self._scanner, self._capturer = wiring.capture_for(settings, catalog, ours)
        self._scanner.on_change = self._on_change
        self._metrics = wiring.metrics_for(
            settings, catalog, state_dir, self._experiment, self._store_error
        )
        self._references = References(self._metrics, self._capturer.kinds)
        self._snapshots: SnapshotPipeline | None = None
        if store:
            self._snapshots = SnapshotPipeline(
                settings,
                partial(wiring.open_store, settings),
                self._scanner,
                self._capturer,
                state_dir,
                self._working_time,
                self._on_checkpoint,
                wiring.rank_for(settings),
            )
        self._heart = Heart(settings, self._scanner, catalog, self._snapshots)
        self._health: Health | None = None
        self._reporter: Reporter | None = None
        self._endpoint: Endpoint | None = None
        self._started_ns = time.time_ns()
        self._lock: StateLock | None = None
        self._is_closed = threading.Event()
        self._stopping = threading.Lock()
        self._last: Status | None = None
        self._trusts_its_scan = False
        self._links: dict[str, Mapping[str, str]] = {}
        self._linked_at = -1
        self._transcripts = Transcripts(state_dir)
        self._printed: object = None
        self._hint = RowsHint(settings, self._metrics)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        self.stop(crashed=kind is not None)

    def start(self) -> None:
        """Returns once the root is scanned and the store has been tried."""
        self._lock = take_lock(self.state_dir, self._working_time.is_over)
        try:
            self._listen()
            self._capturer.endings.load()
            self._scanner.scan(full=True)
            if self._snapshots:
                self._snapshots.start()
            self._metrics.start()
            self._start_reporting()
        except BaseException:
            self.close()
            raise
        repeat("scanner", self._scan, self._is_closed, _SCAN_SECONDS)
        self._heart.start(self._is_closed)

    def begin_attempt(self, trial: TrialDirectory) -> None:
        """Say that a trial starts, or starts again. This node then takes it and its runs over.

        `trial` is its directory: absolute, or relative to the root.
        """
        self.count_attempt(trial)
        self.take_over(trial)

    def announce(self, trial: TrialDirectory, state: State) -> None:
        """Set the state of a trial's runs, after the rows that are written by now."""
        if state not in (states := get_args(State)):
            raise UsageError(f"{state!r} is not a state", f"give one of {', '.join(states)}")
        self._scanner.scan()
        self._metrics.announce(self._name(self._directory(trial)), state)
        self._heart.announce(self._directory(trial), state)

    def request_pass(self) -> None:
        """Have a pass start within seconds, however long the interval is. Does not wait for it."""
        if self._snapshots:
            self._snapshots.request_pass()

    def flush(self, timeout: float | None = None, *, final: bool = False) -> Status:
        """Wait until all that is written now is safe, or cannot be; `is_safe` tells which.

        Gives up after `timeout` seconds, and after two minutes without progress. `final` says
        that the trainer has ended well, so that its last save is whole whatever its looks.
        """
        return self._last or self._flush(Deadline(timeout), final)

    def stop(self, grace: float | None = None, *, crashed: bool = False) -> Status:
        """Make a last pass and end. With `grace` that takes no longer, whatever is left.

        `crashed` says that the trainer failed, perhaps in the middle of a save.
        """
        if grace is not None:
            self.hurry(grace)
        with self._stopping, leaving(self.state_dir):
            if self._last is None and not self._lock:
                return Status(problems=("the daemon is not running",))
            try:
                if self._last is None:
                    self._last = self._last_pass(crashed=crashed)
                    self._heart.end(self._last, self._closing_time, crashed=crashed)
            finally:
                self.close()
            return self._last

    def hurry(self, grace: float) -> None:
        """Have `stop` return within `grace` seconds from now, and make pass after pass till then.

        Safe in a signal handler.
        """
        self._grace.shorten(grace)
        if self._snapshots:
            self._snapshots.wake()

    def status(self) -> Status:
        """Asks neither the store nor a tracker."""
        unread, status = self._metrics.unread(), self._status()
        reason = "has logs that are not read to their end"
        logs = [
            Waiting(name, "." if self.settings.trial else name or ".", reason)
            for name in sorted(unread - {item.trial for item in status.waiting})
        ]
        return replace(status, waiting=(*status.waiting, *logs))

    # For syncd's own processes. These are not part of the public API.

    def stop_after_one_pass(self) -> Status:
        """Right after `start`, whose scan then serves for the pass too."""
        self._trusts_its_scan = True
        return self.stop()

    def count_attempt(self, trial: TrialDirectory) -> Callable[[], bool]:
        """The function returned tells whether the journal has the attempt."""
        name = self._name(self._directory(trial))
        self._scanner.scan()  # so that it follows the rows of files that are new
        self._metrics.begin_attempt(name)
        self._heart.announce(self._directory(trial), "running")
        return lambda: self._metrics.has_heard(name)

    def take_over(self, trial: TrialDirectory) -> Callable[[], bool]:
        """The function returned tells whether the store has the takeover."""
        directory, snapshots = self._directory(trial), self._snapshots
        if snapshots:
            snapshots.take_over(directory)
        return lambda: not snapshots or snapshots.owns(directory)

    def refer(self, trial: TrialDirectory, checkpoint: str, step: int | None) -> Callable[[], bool]:
        """The function returned tells whether the journal has the reference."""
        directory = self._directory(trial)
        if self._snapshots:
            self._on_checkpoint(directory, checkpoint, step)
        return lambda: self._metrics.has_heard(self._name(directory))

    def annotate(self, trial: TrialDirectory, notes: Mapping[str, str]) -> None:
        if self._snapshots:
            self._snapshots.annotate(self._directory(trial), notes)

    def announce_job(self, state: State, began: float) -> None:
        self._heart.announce_job(state, began)

    def begin_command(self, attempt: Attempt) -> None:
        self._metrics.begin_command(attempt)

    def note_ending(self, ending: Ending) -> None:
        self._capturer.endings.record(ending)

    def vitals(self) -> Vitals:
        views, alarms = self._scanner.views.values(), self._health.alarms() if self._health else []
        return vitals_of(self.settings, views, self._transcripts, self._status(), alarms)

    def upload_progress(self) -> tuple[int, int]:
        return self._snapshots.upload_progress() if self._snapshots else (0, 0)

    def wait_until_quiet(self, give_up: Callable[[], bool]) -> None:
        """Go on syncing until the trainer seems to have ended."""
        with leaving(self.state_dir):
            quiet = self.settings.timings.quiet
            wait_until_quiet(self._scanner, self._capturer.writers, quiet, give_up)

    def close(self) -> None:
        """End with no last pass. A hung store or tracker is left behind."""
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        if self._reporter:
            self._reporter.close()
        if self._endpoint:
            self._endpoint.close()
        patience = Deadline(self.settings.timings.close + 1, within=[self._closing_time])
        spawn("close", self._close_pipelines).join(max(POLL_SECONDS, patience.left))

    def _listen(self) -> None:
        """Take the port of `--listen` first, so that one in use costs nothing."""
        if self.settings.listen:
            from syncd.daemon.reporting.endpoint import Endpoint

            self._endpoint = Endpoint(self.settings.listen)

    def _start_reporting(self) -> None:
        settings, scanner, snapshots = self.settings, self._scanner, self._snapshots
        log.info("found %s in %s", describe_files(scanner.views.values()), settings.root)
        for line in describe_left_out(scanner.views.values()):
            log.info("%s", line)
        took = (time.time_ns() - self._started_ns) / 1e9
        self._health = health = Health(settings, scanner, snapshots, self._metrics, first_scan=took)
        history = TrialHistory(self._capturer.kinds)
        builder = ReportBuilder(settings, self._ours, scanner, snapshots, self.status, history)

        def news() -> object:
            return scanner.views, self._metrics.progress, snapshots and snapshots.news()

        writer = ReportWriter(self.state_dir, builder, history, health, snapshots, news)
        self._reporter = Reporter(
            writer, health, self._flush, lambda: not snapshots or bool(snapshots.writer)
        )
        self._reporter.start(self._endpoint)

    def _close_pipelines(self) -> None:
        metrics = spawn("close", self._metrics.close)
        if self._snapshots:
            self._snapshots.close()
        self._scanner.close()
        metrics.join()
        if self._lock:
            self._lock.release()

    def _last_pass(self, *, crashed: bool) -> Status:
        if crashed:
            self.note_ending(Ending.death(self.settings.settle))
        elif not self._grace.is_set:
            self._capturer.endings.is_over = True
        status = self._flush(Deadline())
        self._hint.look(is_last=True)
        if self._snapshots and not self._snapshots.error and not self._grace.is_set:
            self._snapshots.prune(lambda: self._grace.is_set)  # it can wait for another day
            return replace(status, warnings=self._snapshots.status().warnings)
        return status

    def _flush(self, asked: Deadline, is_final: bool = False) -> Status:
        """Several threads may flush at once."""
        if is_final:
            self.note_ending(Ending.now("well", self._started_ns))
        snapshots, deadline = self._snapshots, Deadline(within=[asked, self._working_time])
        self._scanner.scan(full=not self._trusts_its_scan)
        flush = snapshots.flush(deadline) if snapshots else None
        give_up = self._metrics.flush(deadline)
        is_stored = flush and wait_until(flush.is_over.is_set, flush.give_up)
        if is_final:
            self._heart.finish(deadline)
        # Each side has now learnt something for the other: checkpoints to note, and links to runs.
        self._metrics.drain(give_up)
        status = self._status(flush)
        self._link_runs()
        if snapshots and is_stored and snapshots.has_notes_to_store() and not deadline.is_over():
            flush = snapshots.flush(deadline, is_thorough=False)
            # The links are a convenience, so only their success alters the verdict.
            if wait_until(flush.is_over.is_set, flush.give_up):
                return self._status(flush)
        return status

    def _status(self, flush: Flush | None = None) -> Status:
        status = self._snapshots.status(flush) if self._snapshots else Status()
        gone = [] if self._scanner.views else [f"the root {self.settings.root} is gone"]
        problems = (*status.problems, *self._metrics.problems(), *gone)
        return replace(status, runs=self._metrics.status(), problems=problems)

    def _scan(self) -> float:
        started = time.thread_time()
        self._scanner.scan()
        self._look_for_printed_rows()
        self._hint.look()
        if (progress := self._metrics.progress) != self._linked_at:
            self._linked_at = progress
            self._link_runs()
        pause = (time.thread_time() - started) / _SCAN_SHARE_OF_A_CORE
        longest = min(_LONGEST_SCAN_PAUSE, self.settings.timings.stuck / 4)
        next_scan = Deadline(min(max(_SCAN_SECONDS, pause), longest))
        if not self.settings.parse:  # printed rows raise no event
            self._scanner.rest(min(_IDLE_SCAN_SECONDS, longest))
        return next_scan.left

    # What passes between the scanner and the two pipelines

    def _on_change(self, directory: str, view: TrialView | None) -> None:
        if view is None:
            self._metrics.forget(self._name(directory))
            self._links.pop(self._name(directory), None)
        elif self.settings.track:
            trial = view.as_trial(self.settings.root, self.settings.trial)
            is_kept = partial(self._is_kept, parent_of(directory))
            self._metrics.observe(dataclasses.replace(trial, is_kept_above=is_kept))
        if self._snapshots:
            self._snapshots.wake()

    def _look_for_printed_rows(self) -> None:
        """They grow outside the root, where the scanner does not look."""
        if self.settings.parse and self.settings.has_command:
            sizes = [self._transcripts.sizes(each).get(ROWS) for each in self._transcripts.all()]
            if sizes != self._printed and (view := self._scanner.views.get("")):
                self._printed = sizes
                self._on_change("", view)

    def _is_kept(self, directory: str, name: str) -> bool:
        return not self._scanner.root.exclusions.reason(join(directory, name), is_directory=False)

    def _on_checkpoint(self, trial: str, path: str, step: int | None) -> None:
        if self.settings.track and self._snapshots and (writer := self._snapshots.writer):
            store = self._snapshots.store
            self._references.note(store, writer.head, self._name(trial), self._name(path), step)

    def _store_error(self) -> object:
        return self._snapshots and self._snapshots.error

    def _link_runs(self) -> None:
        for name, runs in self._metrics.links().items() if self._snapshots else ():
            links = {f"run {tracker}": url for tracker, url in runs.items()}
            if self._snapshots and links and links != self._links.get(name):
                self._snapshots.annotate("" if self.settings.trial else name, links)
                self._links[name] = links

    def _experiment(self) -> str | None:
        writer = self._snapshots and self._snapshots.writer
        return writer.experiment.name if writer else None

    def _name(self, path: str) -> str:
        """What the store and the trackers call a trial or a file of the root."""
        return join(self.settings.trial or "", path)

    def _directory(self, trial: TrialDirectory) -> str:
        root = self.settings.root
        path = Path(root, trial).resolve()
        if not path.is_relative_to(root):
            raise UsageError(f"the trial {path} is not in {root}", "give a directory of the root")
        return "" if path == root else str(path.relative_to(root))
