"""The state directory: where it is, and who has it. Everything in it is a cache."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from syncd.base import linux
from syncd.base.linux import nearest_existing
from syncd.base.threads import POLL_SECONDS
from syncd.errors import UsageError

_LOCK = "lock"
_LEAVING = "leaving"
_LOCK_TRIES = 25
# A daemon whose supervisor was killed just now needs a moment to notice.
_SECONDS_TO_NOTICE = 2.0

log = logging.getLogger(__name__)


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


@contextlib.contextmanager
def leaving(state_dir: Path) -> Iterator[None]:
    """Successors wait while a process is in this block."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a successor then fails, and says why
            fcntl.flock(stack.enter_context(open(state_dir / _LEAVING, "ab")), fcntl.LOCK_SH)
        yield


def take_lock(state_dir: Path, give_up: Callable[[], bool] = lambda: False) -> StateLock:
    """The lock of a state directory, as soon as a daemon that is leaving has left."""
    since, has_said = time.monotonic(), False
    while True:
        try:
            return StateLock(state_dir)
        except UsageError:
            if _is_leaving(state_dir):
                if not has_said:
                    log.info("waiting for the syncd before this one to finish its last pass")
                since, has_said = time.monotonic(), True
            is_over = time.monotonic() - since > _SECONDS_TO_NOTICE
            if is_over or give_up() or not os.access(state_dir, os.W_OK):
                raise
        time.sleep(POLL_SECONDS)


def _is_leaving(state_dir: Path) -> bool:
    try:
        with open(state_dir / _LEAVING, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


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


def _lock(descriptor: int) -> None:
    # `locked_since` holds the lock for a moment, and must not pass for a daemon.
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(POLL_SECONDS)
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
