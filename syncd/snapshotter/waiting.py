"""Says what is not in the store yet, and why."""

import time
from collections.abc import Iterator, Mapping

from msgspec import Struct

from syncd.capture.completeness import EmptyCheckpointError
from syncd.capture.view import Role, TrialView
from syncd.capture.writers import NotReadyError
from syncd.errors import SyncdError
from syncd.snapshotter.queue import Uploads
from syncd.snapshotter.task import Task
from syncd.snapshotter.upload import StaleError

_LONG_WAIT_NS = 300 * 10**9


class Waiting(Struct, frozen=True):
    trial: str

    path: str
    """Under the root."""

    reason: str
    """Worded to follow the path: "is open for writing"."""

    size: int = 0

    is_alarming: bool = False
    """It is not merely in flight: something is wrong with it, or it has long been left so."""

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


def list_waiting(uploads: Uploads, views: Mapping[str, TrialView]) -> Iterator[Waiting]:
    """Safe to call from any thread."""
    name = uploads.stored.name
    for task in uploads.all():
        is_alarming = _is_alarming(task)
        holds_no_data = task.item.role is Role.DIRECTORY and not is_alarming
        if not holds_no_data and not isinstance(task.obstacle, EmptyCheckpointError):
            yield Waiting(
                name(task.trial), task.path, _reason(task, uploads), task.size, is_alarming
            )
    for trial, view in views.items():
        for path in view.claims:
            if error := view.listings[path].error:
                reason = f"cannot be read: {error}; make it readable to this user, or --exclude it"
                yield Waiting(name(trial), path or ".", reason, is_alarming=True)


def _reason(task: Task, uploads: Uploads) -> str:
    if task.outcome:
        return "is waiting to be committed"
    return "is being uploaded" if task.path in uploads.running and task.bytes_read else task.reason


def _is_alarming(task: Task) -> bool:
    obstacle = task.obstacle
    if obstacle is None or isinstance(obstacle, SyncdError):
        return False  # the store's failure is told once, not for each file
    if isinstance(obstacle, NotReadyError) and not isinstance(obstacle, StaleError):
        last_change = max(stamp.ctime_ns for stamp in task.item.stamps.values())
        return time.time_ns() - last_change > _LONG_WAIT_NS
    return True
