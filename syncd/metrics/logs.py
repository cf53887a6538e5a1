"""Reads a log that its trainer may be appending to, truncating or rewriting at this moment."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3
from msgspec.structs import replace

from syncd.capture.trial import Stamp
from syncd.capture.writers import Writers
from syncd.metrics.readers.plugin_errors import naming_the_plugin
from syncd.metrics.readers.protocol import Batch, Reader, ReadRequest, Rewritten
from syncd.metrics.records import Bookmark

# A seal covers this much at each end of what was read, so an append costs the same in any log.
_SEALED_BYTES = 64 * 1024
_GUARDED_BYTES = 2 * 1024 * 1024


class Log:
    """One open log."""

    def __init__(
        self, file: BinaryIO, directory: Path, path: str, reader: Reader, step_key: str | None
    ) -> None:
        self._file = file
        self.directory = directory
        self.path = path
        self._reader = reader
        self._step_key = step_key
        self.stamp = Stamp.of(os.fstat(file.fileno()))

    def has_writer(self, writers: Writers) -> bool | None:
        return writers.has_writer(self.directory / self.path, self._file.fileno())

    def extends(self, bookmark: Bookmark) -> bool:
        """Whether the log still starts with what was read from it."""
        return bookmark.offset == 0 or self._seal(bookmark.offset) == bookmark.seal

    def find_place(self, bookmark: Bookmark) -> Bookmark | None:
        """The bookmark, moved to where the same records end in a log that was written anew."""
        if not (isinstance(self._reader, Rewritten) and bookmark.memo):
            return None
        with open(self._file.fileno(), "rb", closefd=False) as file:
            if not (found := self._reader.find_place(file, bookmark.memo)):
                return None
        moved = replace(bookmark, offset=found[0], memo=found[1], seal=self._seal(found[0]))
        return moved if Stamp.of(os.fstat(self._file.fileno())) == self.stamp else None

    def read(self, bookmark: Bookmark, *, closed: bool = False) -> tuple[Batch, bytes] | None:
        """The next records and the seal after them, or None if the log was rewritten meanwhile."""
        ahead = self._bytes(bookmark.offset, _GUARDED_BYTES)
        request = ReadRequest(self.path, bookmark.offset, bookmark.memo, self._step_key, closed)
        # A buffer of its own for each read: an older one could hold bytes from before a rewrite.
        with (
            open(self._file.fileno(), "rb", closefd=False) as file,
            naming_the_plugin(self._reader),
        ):
            file.seek(bookmark.offset)
            batch = self._reader.read(file, request)
        seal = self._seal(batch.offset)
        intact = self.extends(bookmark) and self._bytes(bookmark.offset, len(ahead)) == ahead
        return (batch, seal) if intact else None

    def _seal(self, offset: int) -> bytes:
        length = min(offset, _SEALED_BYTES)
        return blake3(self._bytes(0, length) + self._bytes(offset - length, length)).digest(16)

    def _bytes(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


@contextmanager
def open_log(directory: Path, path: str, reader: Reader, step_key: str | None) -> Iterator[Log]:
    """Raises `FileNotFoundError` also if something else than a file has taken the name."""
    # O_NONBLOCK, or a FIFO under this name would hang us.
    descriptor = os.open(directory / path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise FileNotFoundError(path)
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            yield Log(file, directory.absolute(), path, reader, step_key)
    finally:
        os.close(descriptor)
