"""The life of a daemon: it starts the two pipelines, flushes them, and ends them in time."""

import math
import os
import threading
import time
from typing import Self

from syncd.base.ticker import Ticker
from syncd.config.settings import Settings
from syncd.daemon.attempts import Attempts, TrialDirectory
from syncd.daemon.components import Components
from syncd.daemon.flush import flush
from syncd.daemon.handover import leaving, take_lock
from syncd.daemon.reporting import Reporter
from syncd.daemon.state import StateLock
from syncd.metrics import State
from syncd.snapshotter import SnapshotService
from syncd.status import Status

_SCAN_SECONDS = 0.5
_SCAN_SHARE_OF_A_CORE = 0.1
_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 6.0
_HURRIED_CLOSE_SECONDS = 1.0
_EARLY_PASS_SECONDS = 5.0
_HURRIED_PASS_SECONDS = 1.0


class Daemon:
    """Syncs a root on background threads, between `start` and `stop` or inside a `with` block.

    The keyword arguments are the options of `syncd watch`, such as `to`, `track` and `interval`.
    A wrong one raises `SyncdError` here or in `start`. Later failures show in `status`.
    """

    def __init__(self, root: str | os.PathLike[str], **options: object) -> None:
        self.settings = Settings.of(root, options)
        self._components = parts = Components(self.settings)
        self._scanner, self._capturer = parts.scanner, parts.capturer
        self._snapshots, self._metrics = parts.snapshots, parts.metrics
        self._lock: StateLock | None = None
        self._scans = Ticker("syncd-scanner", self._scan)
        self._reporter = Reporter(parts)
        self._attempts = Attempts(parts)
        self._deadline = self._end = math.inf
        """Of the last pass, and of the closing after it."""
        self._wants_a_pass = False
        self._early_pass: tuple[float, threading.Event] | None = None
        self._linked_at: tuple[int, bool] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the root is scanned and the store has been tried."""
        self._lock = take_lock(self._components.state_dir, self._time_is_up)
        try:
            self._reporter.listen()
            self._join_store()
            self._scanner.scan(full=True)
            self._metrics.start()
            self._reporter.start()
        except BaseException:
            self._close()
            raise
        self._scans.start()

    def begin_attempt(self, trial: TrialDirectory) -> None:
        """A trial starts, or starts again, on this node, which so takes it and its runs over.

        `trial` is its directory: absolute, or relative to the root.
        """
        self._attempts.count(trial)
        self._attempts.take_over(trial)

    def announce(self, trial: TrialDirectory, state: State) -> None:
        """Set the state of a trial's runs, after the rows that are written by now."""
        self._attempts.announce(trial, state)

    def request_pass(self) -> None:
        """Have a pass start within seconds, however long the interval is. Does not wait for it."""
        self._wants_a_pass = True

    def flush(self, timeout: float | None = None) -> Status:
        """Wait until all that is written now is safe, or cannot be; `is_safe` tells which.

        Gives up after `timeout` seconds, and after two minutes without progress.
        """
        end = math.inf if timeout is None else time.monotonic() + timeout
        return flush(self._components, lambda: time.monotonic() >= min(end, self._deadline))

    def stop(self, grace: float | None = None, *, crashed: bool = False) -> Status:
        """Make a last pass and end. With `grace` that takes no longer, whatever is left.

        `crashed` says that the trainer failed, perhaps in the middle of a save.
        """
        if grace is not None:
            self.hurry(grace)
        self._scans.stop()
        with leaving(self._components.state_dir):
            try:
                # A trainer that ended by itself has finished what it was saving.
                self._capturer.completeness.waives_doubts = not (crashed or self._is_hurried())
                status = self.flush()
                # A pass that was stuck has not seen what came after it.
                if not status.is_safe and not (present := self.status()).is_safe:
                    status = present
                self._prune()
                return status
            finally:
                self._close()

    def hurry(self, grace: float) -> None:
        """Have `stop` return within `grace` seconds from now, and make pass after pass till then.

        Safe in a signal handler.
        """
        to_close = min(_HURRIED_CLOSE_SECONDS, grace / 5)
        self._end = min(self._end, time.monotonic() + grace - to_close / 2)
        self._deadline = min(self._deadline, self._end - to_close / 2)
        if self._snapshots:
            self._snapshots.hurry()

    def status(self) -> Status:
        return self._reporter.status()

    def _is_hurried(self) -> bool:
        return self._deadline < math.inf

    def _time_is_up(self) -> bool:
        return time.monotonic() >= self._deadline

    def _join_store(self) -> None:
        if not (service := self._snapshots):
            return
        service.start()
        while not service.has_tried.wait(_POLL_SECONDS) and not self._time_is_up():
            pass
        error = service.error
        if error and not service.snapshotter and (service.cannot_start or self.settings.once):
            raise error

    def _prune(self) -> None:
        """It can wait for another day, so a signal ends the wait for it."""
        if self._snapshots and not self._snapshots.error and not self._is_hurried():
            pruning = threading.Thread(target=self._snapshots.prune, daemon=True)
            pruning.start()
            while pruning.is_alive() and not self._is_hurried():
                pruning.join(_POLL_SECONDS)

    def _close(self) -> None:
        def close_snapshots(service: SnapshotService | None, lock: StateLock | None) -> None:
            if service:
                service.close()
            self._scanner.close()
            metrics.join()
            if lock:
                lock.release()

        self._scans.stop()
        self._reporter.close()
        # On threads, since a hung store or tracker must not keep us beyond the grace.
        lock, self._lock = self._lock, None
        metrics = threading.Thread(target=self._metrics.close, daemon=True)
        rest = threading.Thread(target=close_snapshots, args=(self._snapshots, lock), daemon=True)
        metrics.start()
        rest.start()
        rest.join(max(_POLL_SECONDS, min(_CLOSE_SECONDS, self._end - time.monotonic())))

    def _scan(self) -> float:
        started = time.thread_time()
        self._scanner.scan()
        self._link_runs()
        self._begin_early_pass()
        return max(_SCAN_SECONDS, min(5.0, (time.thread_time() - started) / _SCAN_SHARE_OF_A_CORE))

    def _link_runs(self) -> None:
        news = self._metrics.progress, bool(self._snapshots and self._snapshots.snapshotter)
        if news != self._linked_at:
            self._linked_at = news
            self._components.link_runs()

    def _begin_early_pass(self) -> None:
        if not self._snapshots or not (self._wants_a_pass or self._is_hurried()):
            return
        if self._components.flushes:
            return  # behind a flush it would expire, and count as a pass that was not finished
        now = time.monotonic()
        gap = _HURRIED_PASS_SECONDS if self._is_hurried() else _EARLY_PASS_SECONDS
        if (last := self._early_pass) and (now - last[0] < gap or not last[1].is_set()):
            return
        self._wants_a_pass = False
        # Cut short, since a flush that waits for a long upload plans nothing new meanwhile.
        self._early_pass = now, self._snapshots.flush(lambda: time.monotonic() > now + gap)
