"""Copies on the node's disk of the pieces that later saves may be stored as deltas from.

A copy proves nothing by being here. It counts only if the store has a piece with its hash.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from syncd.base import linux

_IDLE_SECONDS = 3600  # after which a copy gives way to another
_STALE_SECONDS = 24 * 3600


class _Held(NamedTuple):
    size: int
    used_at: float


class Bases:
    """Thread-safe. A slot names one place in a series of saves, such as a tensor's third chunk.

    `room` is told how many bytes are held, and answers how many may be. A failing disk only
    means that there are no bases.
    """

    def __init__(self, directory: Path, room: Callable[[int], float]) -> None:
        self._directory = directory
        self._room = room
        self._held: dict[str, _Held] = {}  # least recently used first
        self._total = 0
        self._is_closed = False
        self._lock = threading.RLock()

    def load(self) -> None:
        """Take over the copies of an earlier process."""
        with contextlib.suppress(OSError), self._lock:
            found = [(path.stat(), path.name) for path in self._directory.iterdir()]
            for status, slot in sorted(found, key=lambda pair: pair[0].st_mtime):
                self._note(slot, _Held(status.st_size, status.st_mtime))
        self.trim()

    def has_given_up(self, slot: str) -> bool:
        return (held := self._held.get(slot)) is not None and not held.size

    def open(self, slot: str, size: int) -> BinaryIO | None:
        with contextlib.suppress(OSError), self._lock:
            if (held := self._held.get(slot)) and held.size == size:
                self._note(slot, _Held(size, time.time()))
                os.utime(self._directory / slot)
                return open(self._directory / slot, "rb", buffering=0)
        return None

    def hold(self, slot: str, data: bytes) -> None:
        """Replace a slot's copy, if there is room. With no data, give up on the slot."""
        try:
            with self._lock:
                self._drop(slot)
                if not self._make_room(len(data), _IDLE_SECONDS):
                    return
                self._note(slot, _Held(len(data), time.time()))
                self._directory.mkdir(0o700, exist_ok=True)
                file = open(self._directory / slot, "xb", buffering=0)  # noqa: SIM115
            with file:
                file.write(data)
                linux.start_writing_out(file.fileno(), 0, len(data))
        except OSError:
            self._drop(slot)

    def trim(self) -> None:
        """Let go of stale copies, and of all that there is no room for any more."""
        with self._lock:
            while self._held and self._oldest()[1] > _STALE_SECONDS:
                self._drop(self._oldest()[0])
            if self._total:
                self._make_room(0, -float("inf"))

    def clear(self) -> None:
        """For good."""
        with self._lock:
            self._is_closed = True
            for slot in [*self._held]:
                self._drop(slot)

    def _make_room(self, more: int, idle_for: float) -> bool:
        """Copies in use stay, or saves that are larger than the room would keep none."""
        room = self._room(self._total)
        while self._total + more > room and self._held and self._oldest()[1] > idle_for:
            self._drop(self._oldest()[0])
        return self._total + more <= room and not self._is_closed

    def _oldest(self) -> tuple[str, float]:
        slot, held = next(iter(self._held.items()))
        return slot, time.time() - held.used_at

    def _note(self, slot: str, held: _Held) -> None:
        self._total += held.size - self._held.pop(slot, _Held(0, 0)).size
        self._held[slot] = held

    def _drop(self, slot: str) -> None:
        with contextlib.suppress(OSError), self._lock:
            self._total -= self._held.pop(slot, _Held(0, 0)).size
            (self._directory / slot).unlink()
