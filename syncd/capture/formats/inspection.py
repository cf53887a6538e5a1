"""What the check of a format reads, and what it answers."""

import os
from dataclasses import dataclass

WINDOW = 4096


@dataclass(frozen=True)
class Inspection:
    """What a file's format tells about it. With no flaw and no check, nothing is known."""

    flaw: str | None = None
    """Why it is not whole, worded to follow its name."""
    checked: bool = False
    """Its format proves that the writer reached the end. Never true beside a flaw."""
    members: int | None = None
    """The number of entries, if it is a zip with a sound end record."""


WHOLE = Inspection(checked=True)
UNCHECKED = Inspection()
CUT_SHORT = Inspection("is cut short")


class Contents:
    """The first `size` bytes of a file. Small reads near each other share a system call."""

    def __init__(self, descriptor: int, size: int, start: bytes = b"") -> None:
        self.size = size
        self._descriptor = descriptor
        self._window = start
        self._window_at = 0

    def read(self, at: int, length: int) -> bytes:
        """Fewer bytes than `length` only at the end."""
        length = min(length, self.size - at)
        if at < 0 or length <= 0:
            return b""
        offset = at - self._window_at
        if offset < 0 or offset + length > len(self._window):
            wanted = min(max(length, WINDOW), self.size - at)
            self._window, self._window_at, offset = os.pread(self._descriptor, wanted, at), at, 0
        return self._window[offset : offset + length]

    def number(self, at: int, width: int) -> int:
        """An unsigned little-endian integer."""
        return int.from_bytes(self.read(at, width), "little")

    def against(self, stated_size: int) -> Inspection:
        """Bytes past the stated size belong to something else, which may be unfinished."""
        if self.size < stated_size:
            return CUT_SHORT
        return WHOLE if self.size == stated_size else UNCHECKED
