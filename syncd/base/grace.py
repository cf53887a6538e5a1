"""The grace, and the end of the process within it."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_SECONDS_TO_EXIT = 0.6
_SHORTEST_SECONDS = 1.0
_LAST_PASS_SECONDS = 5.0


class Grace:
    """Once it is over the process ends with `exit_code()`, whatever its threads are stuck in."""

    def __init__(self, seconds: float, exit_code: Callable[[], int] = lambda: 1) -> None:
        self.seconds = seconds
        self._margin = min(_SECONDS_TO_EXIT, seconds / 6)
        self._exit_code = exit_code
        self._end = self._enforced_end = math.inf
        threading.Thread(target=self._enforce, name="syncd-grace", daemon=True).start()

    @property
    def has_begun(self) -> bool:
        return self._end < math.inf

    @property
    def left(self) -> float:
        """For work. A moment more is kept back to say what was left, and to exit."""
        return max(0.0, self._end - self._margin - time.monotonic())

    @property
    def is_time_for_the_last_pass(self) -> bool:
        return self._end - time.monotonic() <= min(_LAST_PASS_SECONDS, self.seconds / 2.5)

    def begin(self, seconds: float | None = None) -> None:
        """It can only get shorter. Safe in a signal handler."""
        now = time.monotonic()
        self._end = min(self._end, now + (self.seconds if seconds is None else seconds))
        enforced = max(self._end - self._margin / 4, now + _SHORTEST_SECONDS)
        self._enforced_end = min(self._enforced_end, enforced)

    def _enforce(self) -> None:
        while time.monotonic() < self._enforced_end:
            time.sleep(_POLL_SECONDS if self.has_begun else 5 * _POLL_SECONDS)
        # On a thread, since the log may be what is stuck.
        last_words = ("not all is safe: the grace ended before the last pass did",)
        speaker = threading.Thread(target=log.warning, args=last_words, daemon=True)
        speaker.start()
        speaker.join(_POLL_SECONDS)
        os._exit(self._exit_code())


def exit_now(code: int) -> NoReturn:
    """An ordinary exit would wait for the threads that a hung store or tracker holds."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
