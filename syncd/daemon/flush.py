"""Waits until all that is written now is safe, for as long as that makes progress."""

import time
from collections.abc import Callable

from syncd.daemon.components import Components
from syncd.status import Status, status_of

SECONDS_WITHOUT_PROGRESS = 120.0

_POLL_SECONDS = 0.02


def flush(parts: Components, time_is_up: Callable[[], bool]) -> Status:
    """Several threads may flush at once."""
    parts.flushes.add(token := object())
    try:
        return _flush(parts, time_is_up)
    finally:
        parts.flushes.remove(token)


def _flush(parts: Components, time_is_up: Callable[[], bool]) -> Status:
    parts.scanner.scan(full=True)
    wait_for_snapshots = _begin_snapshots(parts, time_is_up)
    give_up = _Patience(lambda: parts.metrics.progress, time_is_up)
    parts.metrics.drain(give_up)
    is_stored = wait_for_snapshots()
    # Each side has now learnt something for the other: checkpoints to note, and links to runs.
    parts.metrics.drain(give_up)
    status = status_of(parts)
    # The links are a convenience, so only their success alters the verdict.
    if parts.link_runs() and is_stored and not time_is_up():
        is_linked = _begin_snapshots(parts, time_is_up)()
        return status_of(parts) if is_linked else status
    return status


def _begin_snapshots(parts: Components, time_is_up: Callable[[], bool]) -> Callable[[], bool]:
    """The function returned waits for the flush, and tells whether it got through."""
    if not (service := parts.snapshots):
        return lambda: True
    give_up = _Patience(lambda: service.progress, time_is_up)
    over = service.flush(give_up)

    def wait() -> bool:
        while not over.wait(_POLL_SECONDS):
            if give_up():
                return False
        return True

    return wait


class _Patience:
    """Called to ask whether to give up."""

    def __init__(self, progress: Callable[[], int], time_is_up: Callable[[], bool]) -> None:
        self._progress = progress
        self._time_is_up = time_is_up
        self._last = progress(), time.monotonic()

    def __call__(self) -> bool:
        if (progress := self._progress()) != self._last[0]:
            self._last = progress, time.monotonic()
        return self._time_is_up() or time.monotonic() - self._last[1] > SECONDS_WITHOUT_PROGRESS
