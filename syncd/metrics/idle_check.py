"""Finds deleted runs among those that have nothing to send, and so would never be asked about."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T")

LOOK_EVERY = 15.0
PAUSE = 2.0
"""Between two looks, so that thousands of idle runs cost a server no more than eight do."""


class IdleCheck(Generic[_T]):
    """Visits idle items in turn, one at a time."""

    def __init__(self, idle: Callable[[], Iterable[_T]], visit: Callable[[_T], None]) -> None:
        self._idle = idle
        self._visit = visit
        self._closed = threading.Event()
        threading.Thread(target=self._walk, name="syncd-patrol", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _walk(self) -> None:
        visited: dict[_T, float] = {}
        while not self._closed.wait(PAUSE):
            now = time.monotonic()
            visited = {item: visited.get(item, now) for item in self._idle()}
            item = min(visited, key=visited.__getitem__, default=None)
            if item is not None and now - visited[item] >= LOOK_EVERY:
                visited[item] = now
                self._visit(item)
