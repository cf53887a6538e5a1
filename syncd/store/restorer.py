"""Carries out a restore: everything is fetched under temporary names, and only then shown."""

import contextlib
import os
import shutil
import stat
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from syncd.base import linux, paths
from syncd.base.parallel import run_all
from syncd.config.units import KIB, MIB
from syncd.store import packs
from syncd.store.backends import Backend
from syncd.store.backends.local import sync_directory
from syncd.store.entries import Directory, Entry, Extent, File, Link, version_of
from syncd.store.format import to_bytes
from syncd.store.limits import Limits
from syncd.store.restore_plan import RestorePlan
from syncd.store.snapshot import IMPLIED_DIRECTORY

TEMPORARY_PREFIX = ".syncd-tmp-"
_HOLE = bytes(16 * KIB)


class Restorer:
    def __init__(self, plan: RestorePlan, target: Path, backend: Backend, limits: Limits) -> None:
        self._plan = plan
        self._target = target
        self._backend = backend
        self._limits = limits
        self._missing = {p: e for p, e in plan.entries.items() if p not in plan.identical}
        self.files = {p: e for p, e in self._missing.items() if isinstance(e, File)}

    def run(self, progress: Callable[[int, int], None]) -> None:
        groups: dict[str | None, list[str]] = defaultdict(list)
        for path in self._missing:
            groups[self._plan.checkpoint_around(path)].append(path)
        loose = groups.pop(None, [])
        for path in sorted(
            {paths.parent_of(path) for path in self._missing} & self._plan.identical
        ):
            _make_writable(self._target / path)
        for path in loose:
            if isinstance(self._missing[path], Directory):
                self._put(path, self._target / path)
        try:
            self._download(progress)
            # Pointers are loose files and links, and must not come before their checkpoints.
            for checkpoint, members in groups.items():
                self._put_checkpoint(str(checkpoint), members)
            for path in sorted(loose, key=lambda path: path not in self._plan.checkpoints):
                if not isinstance(self._missing[path], Directory):
                    self._put(path, self._target / path)
        except BaseException:
            for path in self.files:
                with contextlib.suppress(OSError):  # the next restore replaces what is left
                    self._staged(path).unlink()
            raise
        changed = {paths.parent_of(path) for path in self._missing}
        run_all(lambda path: sync_directory(self._target / path), [*changed], self._threads)
        for path, entry in reversed(self._plan.entries.items()):
            if path not in self.files:
                _set_metadata(self._target / path, entry)

    @property
    def _threads(self) -> int:
        return self._limits.concurrency

    def _staged(self, path: str, purpose: str = "file") -> Path:
        """The same on every run, so that a killed restore leaves nothing after the next one."""
        folder = paths.parent_of(self._plan.checkpoint_around(path) or path)
        return self._target / folder / f"{TEMPORARY_PREFIX}{version_of(purpose, to_bytes(path))}"

    def _download(self, progress: Callable[[int, int], None]) -> None:
        places: dict[Extent, list[tuple[Path, int]]] = defaultdict(list)
        staged = {path: self._staged(path) for path in self.files}
        for path, file in self.files.items():
            staged[path].unlink(missing_ok=True)
            staged[path].touch(0o600, exist_ok=False)
            if file.size >= len(_HOLE):
                os.truncate(staged[path], file.size)
            offset = 0
            for extent in file.content.extents:
                places[extent].append((staged[path], offset))
                offset += extent.size
        done, total = 0, sum(file.size for file in self.files.values())
        reporting = threading.Lock()

        def fetch(group: list[Extent]) -> None:
            nonlocal done
            for extent, data in packs.read_group(self._backend, group):
                for place, offset in places[extent]:
                    with open(place, "r+b") as output:
                        _write_sparsely(output, offset, data)
                        if len(data) >= MIB:
                            linux.start_writing_out(output.fileno(), offset, len(data))
            with reporting:
                done += sum(extent.size * len(places[extent]) for extent in group)
                progress(done, total)

        def finish(path: str) -> None:
            with open(staged[path], "rb", buffering=0) as output:
                _set_metadata(staged[path], self.files[path])
                os.fsync(output.fileno())

        progress(0, total)
        run_all(fetch, packs.group_reads(places, self._limits.chunk_size), self._threads)
        run_all(finish, [*self.files], self._threads)

    def _put_checkpoint(self, checkpoint: str, members: list[str]) -> None:
        """Out of sight while it is a mix of old and new files."""
        final, hidden = self._target / checkpoint, self._staged(checkpoint, "directory")
        _make_writable(final.parent)
        if checkpoint in self._plan.identical:
            _remove(hidden)
            final.rename(hidden)
        for path in members:  # what a killed restore had hidden is used again
            self._put(path, hidden / path[len(checkpoint) + 1 :])
        for folder in {paths.parent_of(path[len(checkpoint) + 1 :]) for path in members}:
            sync_directory(hidden / folder)
        _remove(final)
        hidden.rename(final)

    def _put(self, path: str, place: Path) -> None:
        entry = self._missing[path]
        if isinstance(entry, Directory):
            if not _is_directory(place):
                _remove(place)
                place.mkdir(0o777 if entry == IMPLIED_DIRECTORY else entry.mode & 0o777 | 0o700)
            return
        staged = self._staged(path)
        if isinstance(entry, Link):
            staged.unlink(missing_ok=True)
            staged.symlink_to(entry.target)
        if _is_directory(place):
            _remove(place)
        staged.replace(place)


def _write_sparsely(output: BinaryIO, offset: int, data: bytes) -> None:
    """Blocks of zeros are left as holes, or a sparse file could outgrow the disk."""
    start, step = 0, len(_HOLE)
    holes = [at for at in range(-offset % step, len(data), step) if data.startswith(_HOLE, at)]
    for end in (*holes, len(data)):
        output.seek(offset + start)
        output.write(memoryview(data)[start:end])
        start = end + step


def _set_metadata(place: Path, entry: Entry) -> None:
    if entry == IMPLIED_DIRECTORY:
        return
    status = place.lstat()
    # A restore as root must not turn a stored file into a set-user-ID program of root's.
    mode = 0 if isinstance(entry, Link) else entry.mode & 0o7777
    mode &= 0o1777 if isinstance(entry, File) else 0o7777
    # What another user made, such as the mount point of a volume, is not ours to change.
    with contextlib.suppress(*([PermissionError] if status.st_uid != os.geteuid() else [])):
        if not isinstance(entry, Link) and stat.S_IMODE(status.st_mode) != mode:
            place.chmod(mode)
        if status.st_mtime_ns != entry.mtime_ns:
            os.utime(place, ns=(status.st_atime_ns, entry.mtime_ns), follow_symlinks=False)


def _make_writable(directory: Path) -> None:
    if not os.access(directory, os.W_OK | os.X_OK):
        directory.chmod(directory.stat().st_mode | 0o700)


def _is_directory(place: Path) -> bool:
    return place.is_dir() and not place.is_symlink()


def _remove(place: Path) -> None:
    if _is_directory(place):
        shutil.rmtree(place)
    else:
        place.unlink(missing_ok=True)
