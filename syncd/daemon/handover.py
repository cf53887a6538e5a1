"""Lets a daemon wait for one that is on its way out, and fail beside one that is not."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from syncd.daemon.state import StateLock
from syncd.errors import UsageError

log = logging.getLogger(__name__)

_LEAVING = "leaving"
_POLL_SECONDS = 0.05
# A daemon whose supervisor was killed just now needs a moment to notice.
_SECONDS_TO_NOTICE = 2.0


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
        time.sleep(_POLL_SECONDS)


def _is_leaving(state_dir: Path) -> bool:
    try:
        with open(state_dir / _LEAVING, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
