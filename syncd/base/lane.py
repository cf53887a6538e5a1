"""A few threads for one class of work. Unlike an executor's, they never delay the exit."""

import queue
import threading
from collections.abc import Callable


class Lane:
    """One thread submits and closes. Jobs run in order, and must not raise."""

    def __init__(self, name: str, width: int) -> None:
        self._name = name
        self._width = width
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._threads = 0

    @property
    def has_room(self) -> bool:
        return self._jobs.unfinished_tasks < self._width

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._threads < min(self._width, self._jobs.unfinished_tasks):
            self._threads += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            self._jobs.task_done()
