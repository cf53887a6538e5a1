"""The one way to start a thread. All are daemon threads, so a hung one never delays the exit."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


def spawn(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"syncd-{name}", daemon=True)
    thread.start()
    return thread


def in_thread(name: str, work: Callable[[], Result]) -> Future[Result]:
    """Start work whose result or exception the caller may wait for, or leave behind."""
    future: Future[Result] = Future()
    futures = [future]
    future.set_running_or_notify_cancel()

    def run() -> None:
        # A traceback that led back to the future would keep the work's data in a cycle.
        try:
            futures[0].set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised by whoever waits
            futures.pop().set_exception(error)

    spawn(name, run)
    return future


def repeat(name: str, work: Callable[[], float], until: threading.Event, first: float) -> None:
    """Call `work` after `first` seconds, and again after each pause that it returns."""

    def run() -> None:
        pause, has_failed = first, False
        while not until.wait(pause):
            try:
                pause, has_failed = work(), False
            except Exception:
                if not has_failed:
                    log.exception("the thread %r failed and will go on; please report this", name)
                has_failed = True

    spawn(name, run)


def wait_until(condition: Callable[[], object], give_up: Callable[[], bool]) -> bool:
    """Poll a condition, and tell whether it came true before `give_up` did."""
    started = time.monotonic()
    while not condition():
        if give_up():
            return False
        # Short waits are the many, and each would otherwise overshoot by half a poll.
        time.sleep(min(POLL_SECONDS, POLL_SECONDS / 10 + (time.monotonic() - started) / 100))
    return True


class Pool:
    """Up to `width` threads that run jobs in order. One thread submits, and jobs do not raise."""

    def __init__(self, name: str, width: int) -> None:
        self._name = name
        self._width = width
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._threads = 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._threads < min(self._width, self._jobs.unfinished_tasks):
            self._threads += 1
            spawn(self._name, self._work)

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            self._jobs.task_done()
