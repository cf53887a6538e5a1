"""Shares the queries that a tracker's server allows among all of its runs."""

import threading
import time

from syncd.metrics.protocol import Tracker

_BURST = 15


class Budget:
    """Gives out start times in the order of asking. A tracker that names no limit has none."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._interval: float = getattr(tracker, "query_interval", 0.0)
        self._lock = threading.Lock()
        self._charged = 0
        self._paid_until = 0.0

    def reserve(self) -> float:
        """Book one query. Returns the monotonic time from which it may be made."""
        with self._lock:
            start = max(self._paid_until, time.monotonic())
            self._paid_until = start + self._interval
        return start - _BURST * self._interval

    def settle(self, *, reserved: bool, free: bool) -> None:
        """Charge the queries that were really made, in place of the one that was booked."""
        with self._lock:
            made: int = getattr(self._tracker, "queries", 0)
            new, self._charged = 0 if free else made - self._charged, made
            paid_until = self._paid_until - reserved * self._interval
            self._paid_until = max(paid_until, time.monotonic()) + new * self._interval
