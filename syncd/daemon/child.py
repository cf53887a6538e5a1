"""The main module of a supervised daemon."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn, cast

import msgspec

from syncd.base.log_output import start_logging
from syncd.base.threads import repeat, spawn
from syncd.base.timing import Deadline
from syncd.base.tuning import raise_descriptor_limit, tune_process
from syncd.config.settings import Settings
from syncd.daemon import messages
from syncd.daemon.daemon import Daemon
from syncd.daemon.state import leaving
from syncd.daemon.watchman import Watchman
from syncd.errors import SyncdError, UsageError
from syncd.metrics import Attempt
from syncd.process import Parent
from syncd.status import State, Status

log = logging.getLogger("syncd.daemon.child")

_POLL_SECONDS = 0.05
_SECONDS_FOR_A_LAST_WORD = 0.5
_PROGRESS_SECONDS = 0.5
_SHARE_OF_A_CORE = 0.05


class Servant:
    """Carries out the supervisor's orders, and ends the daemon if the supervisor is gone."""

    def __init__(self, daemon: Daemon, parent: Parent) -> None:
        self._daemon = daemon
        self._parent = parent
        self._orders: queue.SimpleQueue[messages.Order] = queue.SimpleQueue()
        self._unrecorded: list[tuple[messages.Order, Callable[[], bool]]] = []
        self._states: dict[str, str] = {}
        self._is_hurried = False
        self._told = messages.Progress((0, 0), None)

    def serve(self) -> None:
        spawn("orders", self._listen)
        spawn("outlive", self._outlive)
        self._daemon.start()
        self._parent.send(messages.Started())
        repeat("progress", self._report, threading.Event(), 0)
        while not isinstance(order := self._next_order(), messages.Stop):
            try:
                self._obey(order)
            except SyncdError as error:
                log.warning("%s", error)
                self._answer(order)
        if order.number is None:
            for trial in (trial for trial, state in self._states.items() if state == "running"):
                self._daemon.announce(trial, "paused")
        status = self._daemon.stop(crashed=order.crashed)
        self._answer(order, status)
        if self._parent.is_gone.is_set():
            status.write_to_log()
            if self._daemon.settings.has_command:
                watchman = Watchman(self._daemon.settings)
                watchman.has_ended(status, "is synced no more, since `syncd run` was killed")
                watchman.close()

    def _next_order(self) -> messages.Order:
        while True:
            self._confirm_records()
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=_POLL_SECONDS if self._unrecorded else None)

    def _obey(self, order: messages.Order) -> None:
        daemon = self._daemon
        match order:
            case messages.CountAttempt(trial):
                self._unrecorded.append((order, daemon.count_attempt(trial)))
            case messages.TakeOver(trial):
                self._unrecorded.append((order, daemon.take_over(trial)))
            case messages.Announce(trial, state):
                daemon.announce(trial, cast(State, state))
                self._states[trial] = state
            case messages.AnnounceJob(state, began):
                daemon.announce_job(cast(State, state), began)
            case messages.BeginCommand(attempt):
                daemon.begin_command(msgspec.convert(attempt, Attempt))
            case messages.Annotate(trial, notes):
                daemon.annotate(trial, notes)
            case messages.Refer(trial, checkpoint, step):
                self._unrecorded.append((order, daemon.refer(trial, checkpoint, step)))
            case messages.RequestPass():
                daemon.request_pass()
            case messages.Ask():
                self._answer(order, daemon.status())
            case messages.Ended(ending):
                daemon.note_ending(ending)
                self._answer(order)
            case messages.Flush(end, final):
                spawn(
                    "flush",
                    lambda: self._answer(order, daemon.flush(end - time.monotonic(), final=final)),
                )

    def _confirm_records(self) -> None:
        for order, is_recorded in [*self._unrecorded]:
            with contextlib.suppress(SyncdError):  # the store's failures are reported elsewhere
                if is_recorded():
                    self._answer(order)
                    self._unrecorded.remove((order, is_recorded))

    def _answer(self, order: messages.Order, status: Status | None = None) -> None:
        self._parent.send(messages.Done(status, number=order.number))

    def _listen(self) -> None:
        for order in self._parent.messages(messages.Order):
            if isinstance(order, messages.Hurry):  # at once, since `start` or `stop` may be waiting
                self._daemon.hurry(order.deadline - time.monotonic())
                self._is_hurried = True
            else:
                self._orders.put(order)

    def _report(self) -> float:
        started, daemon = time.thread_time(), self._daemon
        status = daemon.status() if self._is_hurried else None
        vitals = daemon.vitals() if daemon.settings.notify else None
        if (news := messages.Progress(daemon.upload_progress(), status, vitals)) != self._told:
            self._parent.send(news)
            self._told = news
        return max(_PROGRESS_SECONDS, (time.thread_time() - started) / _SHARE_OF_A_CORE)

    def _outlive(self) -> None:
        self._parent.is_gone.wait()
        grace = Deadline(seconds := self._daemon.settings.grace)
        self._daemon.hurry(Deadline(within=[grace], margin=_SECONDS_FOR_A_LAST_WORD).left)
        with leaving(self._daemon.state_dir):
            self._orders.put(messages.Stop(crashed=True))
            log.warning("the supervisor is gone; making a last pass, within %g s", seconds)
            time.sleep(grace.left)
            os._exit(1)


def main() -> NoReturn:
    tune_process()
    raise_descriptor_limit()
    # A scheduler signals every process of a job. It is for the supervisor to say when to end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    parent, code = Parent(), 1
    try:
        if start := next(parent.messages(messages.Start), None):
            start_logging(Settings.of(start.root, start.options).log_format)
            Servant(Daemon(start.root, **start.options), parent).serve()
        code = 0
    except SyncdError as error:
        parent.send(messages.Refused(error.problem, error.remedy, isinstance(error, UsageError)))
    except Exception:
        log.exception("the daemon failed; please report this")
    os._exit(code)  # a thread that waits for a hung store must not keep the process


if __name__ == "__main__":
    main()
