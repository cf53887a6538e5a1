"""The state directory: where it is, and who has it. Everything in it is a cache."""

import fcntl
import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from syncd.base import linux
from syncd.errors import UsageError

_LOCK = "lock"
_LOCK_TRIES = 25
_LOCK_PAUSE_SECONDS = 0.02


def state_directory(root: Path, chosen: Path | None = None) -> Path:
    """The directory for a root's state. Nothing is created."""
    if chosen:
        return chosen
    digest = hashlib.blake2b(os.fsencode(root), digest_size=6).hexdigest()
    name = "".join(letter for letter in root.name[:40] if letter.isalnum() or letter in "-_")
    return _local_home() / f"{name}-{digest}"


class StateLock:
    """Keeps a second daemon out. The kernel frees it when the process ends, however it ends."""

    def __init__(self, directory: Path) -> None:
        try:
            # A directory that was made for several users to share keeps its own mode.
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(directory / _LOCK, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise UsageError(
                f"cannot keep state in {directory}: {error.strerror}",
                "give --state a writable directory on a local disk",
            ) from None
        try:
            _lock(self._descriptor)
        except BlockingIOError:
            holder = os.read(self._descriptor, 32).decode(errors="replace").strip() or "unknown"
            os.close(self._descriptor)
            raise UsageError(
                f"another syncd (pid {holder}) is already running with the state in {directory}",
                "stop that one, or give this one its own --state",
            ) from None
        try:
            os.pwrite(self._descriptor, f"{os.getpid():<10}\n".encode(), 0)
        except OSError:
            return  # the number only makes a message better, and the disk may be full

    def release(self) -> None:
        os.close(self._descriptor)


def locked_since(directory: Path) -> float | None:
    """When the daemon that has this state started; None if none has it."""
    try:
        with open(directory / _LOCK, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None
    return None


def nearest_existing(path: Path) -> Path:
    """The absolute path itself, or the first above it that exists."""
    return next(found for found in (path, *path.parents) if os.path.exists(found))


def _lock(descriptor: int) -> None:
    # `locked_since` holds the lock for a moment, and must not pass for a daemon.
    for _ in range(_LOCK_TRIES):
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_PAUSE_SECONDS)
    raise BlockingIOError


def _local_home() -> Path:
    # SQLite and locks fail on NFS, and nodes that share a home must not share their state.
    home = platformdirs.user_state_path("syncd")
    if _is_usable(home):
        return home.resolve()
    homes = [Path(top, f"syncd-{os.getuid()}") for top in ("/var/tmp", tempfile.gettempdir())]
    return next((home for home in homes if _is_usable(home) and _is_ours(home)), homes[-1])


def _is_usable(directory: Path) -> bool:
    existing = nearest_existing(directory)
    return os.access(existing, os.W_OK) and not linux.network_filesystem(existing)


def _is_ours(directory: Path) -> bool:
    return not os.path.lexists(directory) or directory.lstat().st_uid == os.getuid()
