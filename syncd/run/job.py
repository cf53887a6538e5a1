"""`syncd run`: prepare the root, run the command beside a daemon, and drain."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from msgspec.structs import replace

from syncd.base import linux
from syncd.base.grace import Grace
from syncd.base.threads import in_thread
from syncd.base.timing import Backoff, Deadline
from syncd.capture.checkpoints.endings import Ending
from syncd.config.settings import Settings
from syncd.daemon.state import take_lock
from syncd.daemon.supervised import DaemonProcess
from syncd.daemon.watchman import Watchman
from syncd.errors import SyncdError, UsageError
from syncd.process.spot import Notice, watch_for_notice
from syncd.run import subreaper as subreaper
from syncd.run.command import Command
from syncd.run.fingerprint import fingerprints
from syncd.run.output import Output
from syncd.run.own_tracking import attempt_of, require_tracker, run_variables
from syncd.run.preparation import Attempt, Preparation
from syncd.run.resumption import ResumeCheck
from syncd.run.signals import ENDING, WARNING, Signal, Signals
from syncd.run.trials import CommandTrials
from syncd.status import State, Status

T = TypeVar("T")
ShowProgress = Callable[[str, Callable[[], tuple[int, int]]], AbstractContextManager[None]]

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 0.25
_RESTARTS = Backoff(1, 60)
_HEALTHY_SECONDS = 600.0
_SECONDS_TO_RECORD_AN_ATTEMPT = 15.0
_SECONDS_FOR_THE_OTHER_RANKS = 20.0
_SECONDS_FOR_LAST_WORDS = 0.25
_CODES_OF_AN_INTERRUPTION = {128 + n for n in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}
_FOR_THE_DAEMON_ALONE = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "SYNCD_NOTIFY")


class _InterruptedError(Exception):
    """A signal came while no command ran."""


class Job:
    """The main thread only ever waits for signals. All that can block is done on others."""

    def __init__(
        self,
        root: Path,
        options: Mapping[str, object],
        arguments: Sequence[str],
        signals: Signals,
        show_progress: ShowProgress,
    ) -> None:
        options = {**options, "single_run": True, "has_command": True}
        self._settings = settings = Settings.of(root, options)
        if settings.trainer_tracks:
            require_tracker(settings)
            if not settings.to:
                remedy = "give --to STORE, or use `syncd run-id` alone"
                raise UsageError("with --trainer-tracks there is nothing to sync", remedy)
        if settings.nodes > 1 and not settings.to:
            remedy = "give --to STORE, or use syncd on one node alone"
            raise UsageError("with --nodes the ranks need a store to agree through", remedy)
        self._arguments, self._signals, self._show_progress = arguments, signals, show_progress
        self._environment = {k: v for k, v in os.environ.items() if k not in _FOR_THE_DAEMON_ALONE}
        self._daemon = DaemonProcess(settings.root, **options)
        self._watchman = Watchman(settings)
        _create(settings.root)
        self._preparation = Preparation(self._daemon.settings, fingerprints(arguments))
        self._output = Output(settings, self._preparation.state_dir)
        self._command: Command | None = None
        self._code = 0
        self._ending: int | None = None
        """The signal that ends the job."""
        self._notices: SimpleQueue[Notice] = SimpleQueue()
        self._typed_at = -math.inf
        self._healthy = Deadline()
        self._grace = Grace(settings.grace, lambda: self._code or 1)

    def run(self) -> int:
        """The exit code."""
        linux.adopt_orphans()
        if cloud := self._settings.spot:
            endpoint = self._settings.spot_endpoint
            watch_for_notice(cloud, endpoint, self._notices.put, threading.Event())
        try:
            return self._run()
        except SyncdError as error:
            self._watchman.has_ended(Status(problems=(str(error),)), "could not start")
            raise
        finally:
            self._watchman.close(lambda: not self._grace.left)

    def _run(self) -> int:
        try:
            with self._show_progress("restoring", lambda: self._preparation.progress):
                attempt, trials = self._unless_interrupted(self._prepare)
        except _InterruptedError:
            log.info("stopped before the command started")
            return 128 + (self._ending or 0)
        self._watchman.start(self._daemon.vitals)
        errors = []
        try:
            self._run_attempts(attempt, trials)
        except _InterruptedError:
            self._code = self._code or 128 + (self._ending or 0)
        except SyncdError as error:
            log.error("%s", error)
            self._code = self._code or error.exit_code
            errors.append(str(error))
        self._watchman.stand_down()
        with self._show_progress("uploading", self._daemon.upload_progress):
            status = self._meanwhile(lambda: self._drain(trials), lambda: False)
        if self._code:
            lines = [*errors, *self._output.last_lines()]
            self._watchman.has_ended(status, f"failed with {self._code}", lines)
        else:
            self._watchman.has_ended(status)
        while not self._output.is_forwarded() and self._grace.left:
            self._listen(_POLL_SECONDS)
        return self._code or (0 if status.is_safe else 1)

    def _prepare(self) -> tuple[Attempt, CommandTrials]:
        lock = take_lock(self._preparation.state_dir)  # no other syncd may be at work in the root
        try:
            attempt = self._preparation.first()
        finally:
            lock.release()
        if self._settings.trainer_tracks and not self._settings.node_rank:
            self._environment |= run_variables(self._settings, self._preparation.experiment)
        self._daemon.start()
        return attempt, self._preparation.trials()

    def _run_attempts(self, attempt: Attempt, trials: CommandTrials) -> None:
        in_a_row, restarts = 0, self._settings.max_restarts
        while True:
            self._healthy = healthy = Deadline(_HEALTHY_SECONDS)
            self._run_attempt(attempt, trials)
            if not self._code or self._was_interrupted() or not restarts:
                return
            in_a_row = 1 if healthy.is_over() else in_a_row + 1
            pause = _RESTARTS.pause(in_a_row)
            log.warning("the command failed with %d; starting it again in %g s", self._code, pause)
            self._watchman.restarts(self._code, self._output.last_lines())
            attempt = self._unless_interrupted(partial(self._prepare_again, attempt, pause))
            restarts -= 1

    def _prepare_again(self, failed: Attempt, pause: float) -> Attempt:
        assert self._command
        self._daemon.request_pass()
        self._command.signal_orphans(signal.SIGTERM)  # they would hold the GPUs, and write on
        time.sleep(pause)
        self._command.signal_orphans(signal.SIGKILL)
        if self._settings.nodes > 1:
            self._store_own_parts()
        attempt = self._preparation.after(failed)
        self._daemon.annotate("", self._preparation.notes(attempt.number))
        return attempt

    def _store_own_parts(self) -> None:
        """A part waits for rank 0 to announce its checkpoint, and is moved aside if left."""
        deadline = Deadline(_SECONDS_FOR_THE_OTHER_RANKS)
        while self._daemon.flush(deadline.left).waiting and not deadline.is_over():
            time.sleep(_IDLE_SECONDS)

    def _run_attempt(self, attempt: Attempt, trials: CommandTrials) -> None:
        check = self._unless_interrupted(lambda: self._begin(attempt, trials))
        point = attempt.resume_from
        resume_from = str(self._settings.root / point.target) if point else ""
        log.info("attempt %d, from %s", attempt.number, point.target if point else "no checkpoint")
        variables = {"SYNCD_ATTEMPT": str(attempt.number), "SYNCD_RESUME_FROM": resume_from}
        # Always set, since a `syncd` inside the command would take it for its own --init-from.
        variables["SYNCD_INIT_FROM"] = str(attempt.init_from or "")
        began_ns = time.time_ns()
        environment = self._environment | variables
        self._command = command = self._output.start(self._arguments, environment, attempt.number)
        with check.watching() if check else contextlib.nullcontext():
            self._wait_for(command)
            # An exit of 0 after a signal may be that of a handler, in the middle of a save.
            if self._code or not self._was_interrupted():
                ending = (
                    Ending.death(self._settings.settle)
                    if self._code
                    else Ending.now("well", began_ns)
                )
                self._daemon.note_ending(ending)
                self._preparation.note_ending(ending)
        self._finish_output()

    def _finish_output(self) -> None:
        least = Deadline(_SECONDS_FOR_LAST_WORDS)

        def give_up() -> bool:
            return least.is_over() and self._grace.is_time_for_the_last_pass

        self._meanwhile(lambda: self._output.finish(give_up), lambda: False)

    def _begin(self, attempt: Attempt, trials: CommandTrials) -> ResumeCheck | None:
        self._daemon.announce_job("running", self._preparation.since_ns / 1e9)
        if self._settings.track:
            self._daemon.begin_command(
                attempt_of(attempt.number, self._arguments, parent=self._preparation.parent)
            )
        for trial in trials.now():
            self._daemon.begin_attempt(trial)
        check = attempt.resume_from and self._preparation.resume_check(attempt.resume_from)
        # Or the command's first rows would count as the last of the attempt before.
        self._daemon.wait_for_attempts(_SECONDS_TO_RECORD_AN_ATTEMPT)
        return check

    def _wait_for(self, command: Command) -> None:
        while (code := command.poll()) is None or (
            self._ending and command.signal_orphans(self._ending)
        ):
            if self._grace.is_time_for_the_last_pass:
                log.warning("killing the command, since it has not ended and the grace nearly has")
                code = command.kill()
                break
            self._listen(_POLL_SECONDS if self._ending else _IDLE_SECONDS)
            command.reap_orphans(self._daemon.pid)
            if self._healthy.is_over():
                self._watchman.runs_well()
        self._code = code
        self._listen(0)  # a signal to the whole job may have reached the command first
        is_recent = time.monotonic() - self._typed_at < self._grace.seconds
        if not self._ending and (is_recent or (code and self._typed_at > -math.inf)):
            self._end(signal.SIGINT)

    def _drain(self, trials: CommandTrials) -> Status:
        is_paused = self._was_interrupted() or self._code in _CODES_OF_AN_INTERRUPTION
        state: State = "paused" if is_paused else "failed" if self._code else "finished"
        # A paused command may yet log elsewhere, and nothing would end the root's run then.
        for trial in trials.now() if is_paused else trials.at_the_end():
            self._daemon.announce(trial, state)
        self._daemon.announce_job(state, self._preparation.since_ns / 1e9)
        status = self._daemon.stop(crashed=bool(self._code))
        status = replace(status, problems=(*status.problems, *self._output.problems()))
        if not self._ending and (left := subreaper.children_in_our_session()):
            processes = ", ".join(map(str, sorted(left)))
            log.warning(
                "the command left pid %s running, whose files are synced no more", processes
            )
        status.write_to_log()
        if state == "failed" and self._command:
            log.error("the command failed with %d", self._code)
        return status

    def _was_interrupted(self) -> bool:
        return self._ending is not None

    def _unless_interrupted(self, work: Callable[[], T]) -> T:
        return self._meanwhile(work, self._was_interrupted)

    def _meanwhile(self, work: Callable[[], T], give_up: Callable[[], bool]) -> T:
        outcome = in_thread("job", work)
        while not outcome.done():
            self._listen(_POLL_SECONDS)
            if give_up():
                raise _InterruptedError
        return outcome.result()

    def _listen(self, timeout: float) -> None:
        if received := self._signals.next(timeout):
            self._on_signal(received)
        if not self._notices.empty():
            self._on_notice(self._notices.get())

    def _on_notice(self, notice: Notice) -> None:
        if self._ending:
            self._hurry(notice.seconds)
            return
        if self._command:
            self._command.pass_on(Signal(self._settings.on_notice, is_from_terminal=False))
        self._end(self._settings.on_notice, notice)

    def _on_signal(self, received: Signal) -> None:
        is_running = self._command is not None and self._command.poll() is None
        if self._command:
            self._command.pass_on(received)
        if received.number in WARNING:
            self._daemon.request_pass()
        elif received.number not in ENDING:
            return
        elif received.is_from_terminal and is_running:
            # The command may go on, as a debugger does, so the grace waits for its end.
            self._typed_at = time.monotonic()
        elif not self._ending:
            self._end(received.number)
        elif received.number == signal.SIGINT and not is_running:
            self._hurry(0)
        elif received.number == signal.SIGTERM:  # after a notice, the system may allow less
            self._hurry(self._grace.seconds)

    def _end(self, number: int, notice: Notice | None = None) -> None:
        self._ending = number
        cause = notice.cause if notice else signal.Signals(number).name
        self._hurry(seconds := notice.seconds if notice else self._grace.seconds)
        log.info("%s: finishing within %g s", cause, round(seconds, 1))
        is_preempted = bool(notice) or number == signal.SIGTERM
        self._watchman.is_stopped("is preempted" if is_preempted else "is stopped", cause, seconds)

    def _hurry(self, seconds: float) -> None:
        self._grace.begin(seconds)
        self._daemon.hurry(self._grace.left)


def _create(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = "give a directory that this user can write"
        raise UsageError(f"cannot create {root}: {error.strerror}", remedy) from None
