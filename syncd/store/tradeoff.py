"""What `--compress auto` goes by: whether coding saves the link more time than it takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MEMORY = 0.95  # of the sums, at each new piece
_CREDIT_SECONDS = 0.2
_CREDIT_SHARE_OF_TIME = 0.02


class Tradeoff:
    """Thread-safe. Times are wall times, so a CPU that the trainer keeps busy counts as slow.

    Coding may also lose a little time. That keeps the figures fresh, and codes small checkpoints.
    """

    def __init__(self, coders: int) -> None:
        self.coders = coders
        """How many threads may code at once."""
        self._sent = self._link_seconds = self._saved = self._coding_seconds = 0.0
        self._credit = _CREDIT_SECONDS
        self._in_flight = 0
        self._ticked_at = time.monotonic()
        self._lock = threading.Lock()

    def pays(self) -> bool:
        with self._lock:
            self._tick()
            return self._credit > 0 or self._loss(self._saved, self._coding_seconds) <= 0

    def note(self, saved: int, seconds: float) -> None:
        """A thread took this long to save that many bytes, while the other threads went on."""
        with self._lock:
            seconds /= self.coders
            self._credit = max(-_CREDIT_SECONDS, self._credit - self._loss(saved, seconds))
            self._saved = _MEMORY * self._saved + saved
            self._coding_seconds = _MEMORY * self._coding_seconds + seconds

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        with self._lock:
            self._tick()
            self._in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self._tick()
                self._in_flight -= 1
                self._sent = _MEMORY * self._sent + size
                self._link_seconds *= _MEMORY

    def _loss(self, saved: float, seconds: float) -> float:
        """There is none until the link has been measured."""
        return max(0.0, seconds - saved * self._link_seconds / self._sent) if self._sent else 0.0

    def _tick(self) -> None:
        passed = (now := time.monotonic()) - self._ticked_at
        self._ticked_at = now
        self._link_seconds += passed if self._in_flight else 0
        self._credit = min(_CREDIT_SECONDS, self._credit + passed * _CREDIT_SHARE_OF_TIME)
