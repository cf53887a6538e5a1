"""Notices a trainer that logs to one of our trackers by itself, and so makes a second run."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from syncd.base.threads import repeat
from syncd.base.timing import Backoff, Timings
from syncd.metrics.protocol import Attempt, Tracker

log = logging.getLogger(__name__)


class Rivals:
    def __init__(
        self, trackers: Sequence[Tracker], root: Path, attempt: Attempt, timings: Timings
    ) -> None:
        self._unwarned = {tracker for tracker in trackers if hasattr(tracker, "find_rival")}
        self._root = root
        self._attempt = attempt
        self._pauses = Backoff(timings.extras, 360 * timings.extras)
        self._looks = 0
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        repeat("rivals", self._look, self._is_closed, timings.extras)

    def close(self) -> None:
        """With a last look, which may wait for a server."""
        self._is_closed.set()
        self._look()

    def _look(self) -> float:
        with self._lock:
            for tracker in [*self._unwarned]:
                try:
                    rival = tracker.find_rival(self._attempt, self._root)
                except Exception as error:
                    log.debug("cannot look for the trainer's own run", exc_info=error)
                    continue
                if rival:
                    self._unwarned.remove(tracker)
                    log.warning(
                        "the command logs to the tracker of %s by itself, so it has a second run "
                        "(%s); turn its own logger off, or give --trainer-tracks",
                        tracker.location, rival,
                    )  # fmt: skip
        self._looks += 1
        return self._pauses.pause(self._looks)
