"""Read-only access to the root that follows no symlink, whatever is swapped under it."""

import errno
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from syncd.base import linux
from syncd.base.paths import join, name_of, parent_of
from syncd.capture.exclusions import Exclusions, Reason
from syncd.capture.logs import log_format
from syncd.capture.trial import Stamp

_GONE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE}
_KEPT_TYPES = {stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK}
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, a FIFO that took a file's place would hang us.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class VanishedError(Exception):
    """The path is gone, or has become something else. That is normal, and the next scan sees it."""


@dataclass(frozen=True, slots=True)
class Listing:
    """One directory at one moment."""

    stamp: Stamp
    entries: Mapping[str, Stamp] = field(default_factory=dict)
    left_out: Mapping[str, Reason] = field(default_factory=dict)
    error: str | None = None
    """Why the directory could not be read. Its entries are then unknown, not absent."""

    # The names of each type, since a pass over all entries can take long.
    directories: Sequence[str] = field(default=(), compare=False)
    links: Sequence[str] = field(default=(), compare=False)
    logs: Collection[str] = field(default=(), compare=False)


class Root:
    """The watched directory. Paths are relative to it, and "" is the root itself."""

    def __init__(self, path: Path, exclusions: Exclusions) -> None:
        self.path = path
        self.exclusions = exclusions
        self._prefix = f"{path}/"

    def stamp(self, path: str) -> Stamp | None:
        """The present stamp of a path, or None if it is gone."""
        try:
            return Stamp.of(os.lstat(self._prefix + path))
        except OSError as error:
            if error.errno in _GONE:
                return None
        try:
            with self._parent_of(path) as (parent, name):  # longer than PATH_MAX, or unreadable
                return Stamp.of(os.lstat(name, dir_fd=parent))
        except VanishedError:
            return None

    def may_exist(self, path: str) -> bool:
        try:
            return self.stamp(path) is not None
        except OSError:
            return True  # out of our sight is not gone

    def open(self, path: str) -> int:
        """A descriptor of a regular file."""
        with self._parent_of(path) as (parent, name):
            descriptor = _open_in(parent, name)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise VanishedError
        return descriptor

    def open_each(self, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Each path that can be opened, with a descriptor that lasts until the next one."""
        for folder, inside in groupby(paths, parent_of):
            with suppress(OSError, VanishedError), self._parent_of(join(folder, ".")) as (at, _):
                for path in inside:
                    try:
                        descriptor = _open_in(at, name_of(path))
                    except OSError:
                        continue
                    try:
                        yield path, descriptor
                    finally:
                        os.close(descriptor)

    def read_small(self, path: str, most: int) -> bytes:
        """The start of a file, or the target of a link."""
        if (stamp := self.stamp(path)) and stat.S_ISLNK(stamp.mode):
            return os.fsencode(self.link_target(path))
        with open(self.open(path), "rb", buffering=0) as file:
            return file.read(most)

    def link_target(self, path: str) -> str:
        with self._parent_of(path) as (parent, name):
            try:
                return os.readlink(name, dir_fd=parent)
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise VanishedError from error
                raise

    def list(self, path: str, earlier: Listing | None = None) -> Listing:
        """Read a directory. Names that an `earlier` listing kept are not matched again."""
        try:
            with self._parent_of(join(path, ".")) as (directory, _):
                return self._read(path, directory, earlier.entries if earlier else {})
        except OSError as error:
            return Listing(Stamp(stat.S_IFDIR, 0, 0, 0, 0), error=error.strerror)

    def walk(self, path: str) -> dict[str, Listing]:
        """The listings of a directory and of all below it."""
        listings, unread = {}, [path]
        while unread:
            directory = unread.pop()
            listings[directory] = listing = self.list(directory)
            unread.extend(join(directory, name) for name in listing.directories)
        return listings

    def _read(self, path: str, directory: int, kept: Mapping[str, Stamp]) -> Listing:
        own = Stamp.of(os.fstat(directory))
        entries, left_out = {}, {}
        for name in map(sys.intern, os.listdir(directory)):  # trials repeat each other's names
            try:
                s = os.lstat(name, dir_fd=directory)
            except OSError as error:
                if error.errno in _GONE:
                    continue
                raise
            # Nearly all of a full scan ends here, so no stamp is made to compare with.
            known = kept.get(name)
            if known and known == (s.st_mode, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino):
                entries[name] = known
                continue
            stamp = Stamp.of(s)
            is_directory = stat.S_ISDIR(stamp.mode)
            if stat.S_IFMT(stamp.mode) not in _KEPT_TYPES:
                left_out[name] = Reason.SPECIAL
            elif reason := self.exclusions.reason(join(path, name), is_directory=is_directory):
                left_out[name] = reason
            else:
                entries[name] = stamp
        others = [(name, s.mode) for name, s in entries.items() if not stat.S_ISREG(s.mode)]
        return Listing(
            own,
            entries,
            left_out,
            directories=[name for name, mode in others if stat.S_ISDIR(mode)] or (),
            links=[name for name, mode in others if stat.S_ISLNK(mode)] or (),
            logs={n for n in filter(log_format, entries) if stat.S_ISREG(entries[n].mode)} or (),
        )

    @contextmanager
    def _parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        *steps, name = path.split("/")
        directory = None
        try:
            directory = os.open(self.path, _DIRECTORY)
            for step in steps:
                outer, directory = directory, os.open(step, _DIRECTORY, dir_fd=directory)
                os.close(outer)
            yield directory, name
        except OSError as error:
            if error.errno in _GONE:
                raise VanishedError from error
            raise
        finally:
            if directory is not None:
                os.close(directory)


def _open_in(directory: int, name: str) -> int:
    try:
        return os.open(name, _FILE | linux.O_NOATIME, dir_fd=directory)
    except PermissionError:  # only its owner may read a file without a trace
        return os.open(name, _FILE, dir_fd=directory)
