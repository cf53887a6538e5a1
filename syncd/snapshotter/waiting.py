"""Says what is not in the store yet, and why."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from syncd.base.paths import join
from syncd.base.words import count
from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.view import Role, TrialView
from syncd.snapshotter.task import CHANGED, Task
from syncd.status import Waiting

_MOST_LISTED = 2000


def list_waiting(
    tasks: Callable[[], list[Task]],
    unqueued: Iterator[tuple[str, str]],
    views: Mapping[str, TrialView],
    prefix: str,
    reason: str = CHANGED,
) -> list[Waiting]:
    """All that the store lacks, by path. Beyond a limit, the files of a trial are only counted."""
    waiting, more = dict[str, Waiting](), Counter[str]()
    for trial, path in unqueued:
        if len(waiting) >= _MOST_LISTED:
            more[trial] += 1
        elif trial in views and (item := views[trial].item(path)) and item.holds_data:
            waiting[path] = Waiting(join(prefix, trial), path, reason, item.size)
    for task in tasks():
        is_plain_folder = task.item.role is Role.DIRECTORY and not task.is_alarming
        if task.is_bundle:
            name, why = join(prefix, task.trial), task.describe()
            for path, stamp in task.item.stamps.items():
                waiting[path] = Waiting(name, path, why, stamp.size)
        elif not is_plain_folder and task.cause not in {Cause.EMPTY, Cause.VANISHED}:
            name = join(prefix, task.trial)
            waiting[task.path] = Waiting(
                name, task.path, task.describe(), task.size, task.is_alarming
            )
    for trial, view in views.items():
        for path, error in view.unreadable.items():
            why = NotReadyError.unreadable(error).reason
            waiting[path] = Waiting(join(prefix, trial), path or ".", why, is_alarming=True)
    counted = (
        Waiting(join(prefix, trial), trial or ".", f"has {count(number, 'more file')} to be stored")
        for trial, number in more.items()
    )
    return [*(waiting[path] for path in sorted(waiting)), *counted]
