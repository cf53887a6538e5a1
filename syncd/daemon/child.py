"""The main module of a supervised daemon. Its standard input and output are the wire."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from syncd.base.log_output import start_logging
from syncd.base.tuning import tune_process
from syncd.config.settings import Settings
from syncd.daemon.hosted import HostedDaemon
from syncd.daemon.summary import sum_up
from syncd.errors import SyncdError, UsageError
from syncd.process.wire import HEARTBEAT_SECONDS, Message, decode, encode
from syncd.status import Status

log = logging.getLogger("syncd.daemon.child")

_POLL_SECONDS = 0.2
_SECONDS_FOR_A_LAST_WORD = 0.5
_REPORT_SECONDS = 0.5
_SHARE_OF_A_CORE = 0.05


class Pipes:
    """Moved off descriptors 0 and 1, where libraries print and their workers would keep them."""

    def __init__(self) -> None:
        self._orders = os.fdopen(os.dup(0), "rb")
        self._answers = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> Message | None:
        """None once the supervisor is gone."""
        return decode(self._orders.readline())

    def send(self, kind: str, **fields: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # `receive` notices
            self._answers.write(encode({"kind": kind, **fields}))
            self._answers.flush()


class Child:
    def __init__(self, daemon: HostedDaemon, pipes: Pipes, supervisor: int) -> None:
        self._daemon = daemon
        self._attempts = daemon.attempts
        self._pipes = pipes
        self._supervisor = supervisor
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._unrecorded: list[tuple[Message, Callable[[str], bool]]] = []
        self._states: dict[str, str] = {}
        self._is_orphan = threading.Event()
        self._is_hurried = threading.Event()
        self._has_started = threading.Event()

    def serve(self) -> None:
        for work in (self._listen, self._beat, self._report, self._outlive):
            threading.Thread(target=work, name=f"syncd{work.__name__}", daemon=True).start()
        self._daemon.start()
        self._has_started.set()
        self._pipes.send("started")
        while (order := self._next_order())["kind"] != "stop":
            try:
                self._obey(order)
            except SyncdError as error:
                log.warning("%s", error)
                self._answer(order)
        if "number" not in order:
            for trial in (trial for trial, state in self._states.items() if state == "running"):
                self._attempts.announce(trial, "paused")
        status = self._daemon.stop(crashed=order.get("crashed", False))
        self._answer(order, status)
        if self._is_orphan.is_set():
            sum_up(status)

    def _next_order(self) -> Message:
        while True:
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=_POLL_SECONDS / (4 if self._unrecorded else 1))
                self._confirm_records()
                return order
            self._confirm_records()

    def _obey(self, order: Message) -> None:
        match order["kind"]:
            case "count":
                self._attempts.count(order["trial"])
                self._unrecorded.append((order, self._attempts.is_counted))
            case "take_over":
                self._attempts.take_over(order["trial"])
                self._unrecorded.append((order, self._attempts.is_taken_over))
            case "announce":  # never answered, so that every successor hears it
                self._attempts.announce(order["trial"], order["state"])
                self._states[order["trial"]] = order["state"]
            case "annotate":
                self._attempts.annotate(order["trial"], order["notes"])
            case "pass":
                self._daemon.request_pass()
            case "status":
                self._answer(order, self._daemon.status())
            case "flush":
                threading.Thread(target=self._flush, args=(order,), daemon=True).start()

    def _flush(self, order: Message) -> None:
        self._answer(order, self._daemon.flush(order["deadline"] - time.monotonic()))

    def _confirm_records(self) -> None:
        unrecorded, self._unrecorded = self._unrecorded, []
        for order, is_recorded in unrecorded:
            with contextlib.suppress(SyncdError):  # the store's failures are reported elsewhere
                if is_recorded(order["trial"]):
                    self._answer(order)
                    continue
            self._unrecorded.append((order, is_recorded))

    def _answer(self, order: Message, status: Status | None = None) -> None:
        self._pipes.send("done", number=order.get("number"), status=msgspec.to_builtins(status))

    def _listen(self) -> None:
        while order := self._pipes.receive():
            if order["kind"] == "hurry":  # at once, since `start` or `stop` may be waiting
                self._daemon.hurry(order["deadline"] - time.monotonic())
                self._is_hurried.set()
            else:
                self._orders.put(order)
        self._is_orphan.set()

    def _beat(self) -> None:
        while True:
            self._pipes.send("alive", progress=self._daemon.upload_progress())
            time.sleep(HEARTBEAT_SECONDS)

    def _report(self) -> None:
        """So that the supervisor can name what was left, should our last word come too late."""
        self._is_hurried.wait()
        self._has_started.wait()
        while True:
            started = time.thread_time()
            self._pipes.send("status", status=msgspec.to_builtins(self._daemon.status()))
            time.sleep(max(_REPORT_SECONDS, (time.thread_time() - started) / _SHARE_OF_A_CORE))

    def _outlive(self) -> None:
        # The pipe stays open if the supervisor has forked, as for a data loader's workers.
        while not self._is_orphan.wait(_POLL_SECONDS) and os.getppid() == self._supervisor:
            pass
        self._is_orphan.set()
        grace = self._daemon.settings.grace
        self._daemon.hurry(grace - min(_SECONDS_FOR_A_LAST_WORD, grace / 6))
        with self._daemon.leaving():
            self._orders.put({"kind": "stop"})
            log.warning("the supervisor is gone; making a last pass, within %g s", grace)
            time.sleep(grace)
            os._exit(1)


def main() -> NoReturn:
    tune_process()
    # A scheduler signals every process of a job. It is for the supervisor to say when to end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    pipes, code = Pipes(), 1
    try:
        if start := pipes.receive():
            start_logging(Settings.of(start["root"], start["options"]).log_format)
            daemon = HostedDaemon(start["root"], **start["options"])
            Child(daemon, pipes, start["supervisor"]).serve()
        code = 0
    except SyncdError as error:
        is_usage = isinstance(error, UsageError)
        pipes.send("refused", problem=error.problem, remedy=error.remedy, is_usage=is_usage)
    except Exception:
        log.exception("the daemon failed; please report this")
    os._exit(code)  # a thread that waits for a hung store must not keep the process


if __name__ == "__main__":
    main()
