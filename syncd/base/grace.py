"""The grace, and the end of the process within it."""

import contextlib
import logging
import math
import os
import queue
import sys
from collections.abc import Callable
from typing import NoReturn

from syncd.base.threads import spawn
from syncd.base.timing import Deadline

log = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 0.6
_SHORTEST_SECONDS = 1.0
_LAST_PASS_SECONDS = 5.0


class Grace:
    """Once it is over the process ends with `exit_code()`, whatever its threads are stuck in."""

    def __init__(self, seconds: float, exit_code: Callable[[], int] = lambda: 1) -> None:
        self.seconds = seconds
        self._exit_code = exit_code
        self._span = math.inf
        self._end, self._enforced_end = Deadline(), Deadline()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, signal-safe
        spawn("grace", self._enforce)

    @property
    def has_begun(self) -> bool:
        return self._end.is_set

    @property
    def left(self) -> float:
        """For work. A moment more is kept back to say what was left, and to exit."""
        return Deadline(within=[self._end], margin=_SECONDS_TO_EXIT).left

    @property
    def is_time_for_the_last_pass(self) -> bool:
        return self.has_begun and self._end.left <= min(_LAST_PASS_SECONDS, self._span / 2.5)

    def begin(self, seconds: float | None = None) -> None:
        """Once it has begun it can only get shorter. Safe in a signal handler."""
        seconds = self.seconds if seconds is None else seconds
        self._span = min(self._span, seconds)
        self._end.shorten(seconds)
        self._enforced_end.shorten(max(self._end.left - _SECONDS_TO_EXIT / 4, _SHORTEST_SECONDS))
        self._news.put(None)

    def _enforce(self) -> None:
        while not (end := self._enforced_end).is_over():
            with contextlib.suppress(queue.Empty):
                self._news.get(timeout=min(end.left, 3600))
        # On a thread, since the log may be what is stuck.
        last_words = "not all is safe: the grace ended before the last pass did"
        spawn("last-words", log.warning, last_words).join(0.05)
        os._exit(self._exit_code())


def exit_now(code: int) -> NoReturn:
    """An ordinary exit would wait for the threads that a hung store or tracker holds."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
