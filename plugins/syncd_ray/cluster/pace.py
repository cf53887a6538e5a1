"""When checkpoints and Ray's state go to the store: together, once in an interval."""

import math
import time
from collections.abc import Callable

_LEAD_SECONDS = 1.0
_LINGER_SECONDS = 5.0


class Pace:
    """Starts each round. The daemon's logs go first, so that no checkpoint is ahead of its log.

    A round comes a little before the daemon's own pass would, and so takes its place.
    """

    def __init__(self, interval: float = 0, send_logs: Callable[[], None] = lambda: None) -> None:
        self.linger = min(_LINGER_SECONDS, interval)
        """The most that a commit waits for the slower uploads of its round."""

        self._interval = interval
        self._lead = min(_LEAD_SECONDS, interval / 10)
        self._send_logs = send_logs
        self._began_at = self._saved_at = -math.inf
        self._last_save: int | None = None

    def next_round(self, newest_waiting: int) -> int | None:
        """Both are numbers of saves, or 0 for none. Gives the last of a round, when one is due."""
        now = time.monotonic()
        # After a long time without a checkpoint, one holds too much work to wait.
        is_rare = newest_waiting and now - self._saved_at >= 2 * self._interval
        is_time = now - self._began_at >= self._interval - self._lead
        if self._last_save is None and (is_time or is_rare):
            self._began_at, self._last_save = now, newest_waiting
            self._saved_at = now if newest_waiting else self._saved_at
            self._send_logs()
        if now - self._began_at < self._lead:
            return None
        last, self._last_save = self._last_save, None
        return last
