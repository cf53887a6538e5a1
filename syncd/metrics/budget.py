"""Shares the queries that a kind of tracker allows among all of a daemon's runs."""

import threading
import time
from collections.abc import Sequence

from syncd.metrics.protocol import Tracker

_BURST = 40  # opens three W&B runs at once


class Budget:
    """A token bucket with a queue. What a turn costs is known only afterwards, so it can owe."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self.interval: float = max(getattr(each, "query_interval", 0.0) for each in trackers)
        self._trackers = trackers
        self._lock = threading.Lock()
        self._charged = self._made()
        self._paid_until = 0.0
        self._waiting: dict[object, float] = {}

    def ask(self, who: object, since: float) -> float:
        """Book one query and return 0, or queue for it and return when to ask again.

        Each who has waited since an earlier time has a query set aside.
        """
        with self._lock:
            now = time.monotonic()
            ahead = sum(other < since for other in self._waiting.values())
            self._paid_until = max(self._paid_until, now)
            wait = self._paid_until + (ahead - _BURST) * self.interval - now
            if wait > 0:
                self._waiting[who] = since
                return wait
            self._waiting.pop(who, None)
            self._paid_until += self.interval
            return 0.0

    def has_spare(self) -> bool:
        """Whether nobody waits, and most of the burst is left."""
        with self._lock:
            owed = self._paid_until - time.monotonic()
            return not self._waiting and owed <= _BURST / 4 * self.interval

    def leave(self, who: object) -> None:
        with self._lock:
            self._waiting.pop(who, None)

    def settle(self, *, booked: bool, free: bool) -> None:
        """Charge the queries that were really made, in place of the one that was booked."""
        with self._lock:
            made = self._made()
            new, self._charged = 0 if free else made - self._charged, made
            paid_until = self._paid_until - booked * self.interval
            self._paid_until = max(paid_until, time.monotonic()) + new * self.interval

    def _made(self) -> int:
        return sum(getattr(tracker, "queries", 0) for tracker in self._trackers)


def budgets(trackers: Sequence[Tracker]) -> list[Budget]:
    """For each tracker. Those of one kind share theirs, since servers limit a user."""
    kinds = {type(tracker) for tracker in trackers}
    shared = {kind: Budget([each for each in trackers if type(each) is kind]) for kind in kinds}
    return [shared[type(tracker)] for tracker in trackers]
