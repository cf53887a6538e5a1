"""Parallel work on daemon threads, which never keep the interpreter from exiting."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from syncd.base.threads import spawn

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_all(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results of `work`, in order. The first error is raised once no call is running."""
    if len(items) <= 1 or threads <= 1:
        return [work(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = work(item)
            except BaseException as error:  # noqa: BLE001 - raised in the caller's thread
                errors[:] = errors or [error]  # the frames of the others would keep their chunks
                waiting.clear()

    try:
        for worker in [spawn("store", serve) for _ in range(min(threads, len(items)))]:
            worker.join()
    finally:
        waiting.clear()  # after Ctrl-C, start nothing more
    if errors:
        raise errors.pop()
    return [results[position] for position in range(len(items))]


class FairSlots:
    """A semaphore that serves in order of arrival, so that a long job cannot hog it."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Event()
            self._queue.append(turn)
        turn.wait()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._queue:
                self._queue.popleft().set()
            else:
                self._free += 1
