"""Repeats a piece of work on a thread of its own, whatever it raises."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.5


class Ticker:
    """`work` returns the seconds to pause after it."""

    def __init__(self, name: str, work: Callable[[], float]) -> None:
        self._work = work
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Does not wait for work in progress."""
        self._stopping.set()

    def _repeat(self) -> None:
        pause, has_failed = _FIRST_PAUSE_SECONDS, False
        while not self._stopping.wait(pause):
            try:
                pause, has_failed = self._work(), False
            except Exception:
                if not has_failed:
                    log.exception("%s failed and will go on; please report this", self._thread.name)
                has_failed = True
