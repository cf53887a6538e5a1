"""A file held by descriptor, so that it can be read to its end whatever happens to its name."""

import os
import threading

from syncd.base import linux
from syncd.capture.readiness import NotReadyError
from syncd.capture.root import Root, VanishedError
from syncd.capture.trial import Stamp

_FILLS_THE_CACHE = 64 * 1024


class ChangedError(NotReadyError):
    def __init__(self, path: str) -> None:
        super().__init__("changed while it was being read", ready_in=0)
        self.path = path


class _Shared:
    """A descriptor that the last of its users closes. Unlike `dup`, that takes no system call."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._users = 1
        self._lock = threading.Lock()

    def share(self) -> "_Shared":
        with self._lock:
            self._users += 1
        return self

    def __enter__(self) -> int:
        return self.number

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                os.close(self.number)


class OpenFile:
    """One version of a file. Reading raises `NotReadyError` rather than mix two versions.

    `read` and `abandon` may be called from any thread.
    """

    def __init__(self, root: Root, path: str, descriptor: int) -> None:
        self.path = path
        self._root = root
        self._descriptor: _Shared | None = _Shared(descriptor)
        self._lock = threading.Lock()
        self._abandoned: str | None = None
        status = os.fstat(descriptor)
        self._links, self.device = status.st_nlink, status.st_dev
        self.stamp = Stamp.of(status)
        self.size = self.stamp.size
        """How much of it is to be stored."""
        self.may_grow = False
        """It is a log, so its stamp proves nothing and the reader has to compare bytes."""
        self.is_spooled = False
        if self.size >= _FILLS_THE_CACHE:
            linux.read_no_further_than_asked(descriptor)

    @classmethod
    def of(cls, root: Root, path: str) -> "OpenFile":
        return cls(root, path, root.open(path))

    @classmethod
    def of_copy(cls, root: Root, path: str, copy: int, like: Stamp, mtime_ns: int) -> "OpenFile":
        """It owns the descriptor of a private copy."""
        file = cls(root, path, copy)
        file.stamp, file.is_spooled = like._replace(size=file.size, mtime_ns=mtime_ns), True
        return file

    def descriptor(self) -> _Shared:
        """For a `with` block, during which no other thread closes the descriptor."""
        with self._lock:
            if self._abandoned:
                raise NotReadyError(self._abandoned)
            try:
                own = self._descriptor
                return own.share() if own else _Shared(self._root.open(self.path))
            except VanishedError:
                raise ChangedError(self.path) from None

    def read(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self.size - offset))
        with self.descriptor() as descriptor:
            if length < _FILLS_THE_CACHE:
                data = _read(descriptor, offset, length)
            else:
                with linux.sparing_the_cache(descriptor, offset, length):
                    data = _read(descriptor, offset, length)
            if len(data) < length or (not self.may_grow and self._differs(descriptor)):
                raise ChangedError(self.path)
        return data

    def has_changed(self) -> bool:
        with self.descriptor() as descriptor:
            return self._differs(descriptor)

    def bytes_held(self) -> int:
        """Disk space that is in use only because of us."""
        with self._lock:
            if self._descriptor is None:
                return 0
            try:
                status = os.fstat(self._descriptor.number)
            except OSError:
                return 0
        return status.st_size if status.st_nlink == 0 else 0

    def switch_to(self, copy: int) -> None:
        """Read from a private copy from now on, and own its descriptor."""
        self.unpin()
        with self._lock:
            self._descriptor, self.is_spooled = _Shared(copy), True

    def unpin(self) -> None:
        """Give up the descriptor. Reads then go by name, and fail once the file is gone."""
        with self._lock:
            if self._descriptor is not None:
                self._descriptor.close()
                self._descriptor = None

    def abandon(self, reason: str) -> None:
        """Free the file, and make reads fail for this reason."""
        self._abandoned = reason
        self.unpin()

    def _differs(self, descriptor: int) -> bool:
        if self.is_spooled:
            return False
        status = os.fstat(descriptor)
        if (now := Stamp.of(status)) == self.stamp:
            return False
        if now._replace(ctime_ns=0, mode=0) != self.stamp._replace(ctime_ns=0, mode=0):
            return True
        if now.ctime_ns == self.stamp.ctime_ns or status.st_nlink != self._links:
            return False
        # Like an unlink, a rename moves ctime and leaves the bytes good.
        named = self._root.stamp(self.path)
        return named is not None and named.inode == now.inode


def _read(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length and (
        more := os.pread(descriptor, length - len(data), offset + len(data))
    ):
        data += more
    return data
