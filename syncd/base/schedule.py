"""Says which piece of work is next, to threads that sleep while there is none."""

import threading
import time
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Schedule(Generic[_T]):
    """Items with due times. An item is with one thread at a time, from `take` to `done`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[_T, float] = {}
        self._taken: set[_T] = set()
        self.closed = False

    def wake(self, item: _T, delay: float = 0.0) -> None:
        """Have the item taken after this many seconds at the latest."""
        with self._changed:
            due = time.monotonic() + delay
            self._due[item] = min(due, self._due.get(item, due))
            self._changed.notify()

    def take(self) -> _T | None:
        """Wait for the item that has been due longest. None once the schedule is closed."""
        with self._changed:
            while not self.closed:
                free = (item for item in self._due if item not in self._taken)
                item = min(free, key=self._due.__getitem__, default=None)
                if item is None:
                    self._changed.wait()
                elif (delay := self._due[item] - time.monotonic()) > 0:
                    self._changed.wait(delay)
                else:
                    del self._due[item]
                    self._taken.add(item)
                    self._changed.notify()  # another thread now watches the remaining items
                    return item
            return None

    def done(self, item: _T, again_in: float | None) -> None:
        with self._changed:
            self._taken.discard(item)
            if again_in is not None:
                self.wake(item, again_in)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
