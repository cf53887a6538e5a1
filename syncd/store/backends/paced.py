"""Keeps the bytes that go to and from a store under a rate."""

import contextlib
import threading
import time

from syncd.store.backends.protocol import Backend, Listed

_SLICE_SECONDS = 0.05
_CREDIT_SECONDS = 0.5  # of idle time that is made up for, so that slow requests cost no rate


class PacedBackend:
    """A request waits for its share before it starts, and then runs at the speed of the line."""

    def __init__(self, inner: Backend, rate: int) -> None:
        self._inner = inner
        self._rate = rate
        self._paid_until = time.monotonic()
        self._paying = threading.Lock()
        self._large_turn = threading.Lock()

    @property
    def creates_atomically(self) -> bool:
        return self._inner.creates_atomically

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        if span:
            self._wait_for(span[1] - span[0])
            return self._inner.read(name, span)
        data = self._inner.read(name)
        self._wait_for(len(data))
        return data

    def write(self, name: str, data: bytes) -> None:
        self._wait_for(len(data))
        self._inner.write(name, data)

    def create(self, name: str, data: bytes) -> bool:
        self._wait_for(len(data))
        return self._inner.create(name, data)

    def list(self, folder: str, after: str = "") -> list[Listed]:
        return self._inner.list(folder, after)

    def delete(self, name: str) -> None:
        self._inner.delete(name)

    def close(self) -> None:
        self._inner.close()

    def _wait_for(self, size: int) -> None:
        """Chunks take turns, or all would start at once. Small requests slip in between slices."""
        left = size / self._rate
        with self._large_turn if size > 1 << 20 else contextlib.nullcontext():
            while left > 0:
                with self._paying:
                    start = max(self._paid_until, time.monotonic() - _CREDIT_SECONDS)
                    self._paid_until = end = start + min(left, _SLICE_SECONDS)
                time.sleep(max(0, end - time.monotonic()))
                left -= _SLICE_SECONDS
