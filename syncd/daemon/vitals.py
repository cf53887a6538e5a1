"""What a daemon can tell of a job's health, for whoever sends the messages of `--notify`."""

import contextlib
import os
from collections.abc import Iterable, Sequence

from msgspec import Struct

from syncd.capture.view import TrialView
from syncd.config.settings import Settings
from syncd.console.transcript import Transcripts
from syncd.status import Status


class Vitals(Struct, frozen=True):
    activity: int = 0
    """Changes whenever something is logged. It is no time, since a file's may be another host's."""

    alarms: tuple[str, ...] = ()
    """What is unsafe, and not merely on its way."""


def vitals_of(
    settings: Settings,
    views: Iterable[TrialView],
    transcripts: Transcripts,
    status: Status,
    alarms: Sequence[str],
) -> Vitals:
    # Our own log may be in the root. It counts only if nothing else shows the command's output.
    ours = None if settings.has_command and settings.no_console else os.fstat(2).st_ino
    stamps = (view.stamp(path) for view in views for path in view.growing)
    times = [stamp.mtime_ns for stamp in stamps if stamp and stamp.inode != ours]
    for transcript in transcripts.all():
        with contextlib.suppress(OSError):
            times.append(transcripts.directory(transcript).stat().st_mtime_ns)
    left = [str(item) for item in status.waiting if item.is_alarming]
    return Vitals(sum(times), (*alarms, *left[:5]))
