"""Decides when `--notify` sends a message, and what it says."""

import socket
import threading
import time
from collections.abc import Callable, Sequence

from syncd.base.threads import repeat, wait_until
from syncd.base.timing import Deadline
from syncd.config.settings import Settings
from syncd.config.units import format_duration
from syncd.daemon.notifier import Level, Notifier
from syncd.daemon.vitals import Vitals
from syncd.status import Status

_UNSAFE_SECONDS = 600.0
_LOOK_SECONDS = 5.0
_SECONDS_TO_DELIVER = 10.0
_PROBLEMS_TOLD = 5


class Watchman:
    """Each trouble gets one message when it begins and one when it is over. Only `close` waits."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._notifier = Notifier(settings.notify)
        place = (settings.to or settings.experiment or str(settings.root)).partition("?")[0]
        self._job = f"{settings.trial} in {place}" if settings.trial else place
        self._is_ending = threading.Event()
        self._was_stopped = False
        self._troubles: set[str] = set()
        self._activity: int | None = None
        self._active_at = self._safe_at = time.monotonic()

    def start(self, vitals: Callable[[], Vitals]) -> None:
        pause = min(_LOOK_SECONDS, (self._settings.stall or _UNSAFE_SECONDS) / 4)

        def look() -> float:
            self._weigh(vitals())
            return pause

        self._active_at = self._safe_at = time.monotonic()
        if self._settings.notify:
            repeat("watchman", look, self._is_ending, 0)

    def restarts(self, code: int, last_lines: Sequence[str]) -> None:
        self._begin("crashes", "failure", f"failed with {code}, and is started again", last_lines)

    def runs_well(self) -> None:
        self._recover("crashes", "runs again")

    def is_stopped(self, title: str, cause: str, seconds: float) -> None:
        """Told at once, since the machine may not see the end."""
        if not self._is_ending.is_set():  # else the job has its outcome already
            self._was_stopped = True
            self._send("warning", title, [f"{cause}; {seconds:.0f} s are left"])
        self.stand_down()

    def stand_down(self) -> None:
        """The trainer has ended, so silence is no trouble any more."""
        self._is_ending.set()

    def has_ended(self, status: Status, failure: str = "", lines: Sequence[str] = ()) -> None:
        """Of a job that was stopped, only bad news follows."""
        self.stand_down()
        lines = [status.verdict, *status.left(_PROBLEMS_TOLD), *lines]
        if failure and not self._was_stopped:
            self._send("failure", failure, lines)
        elif not status.is_safe:
            self._send("failure", "has ended, and not all is safe", lines)
        elif not self._was_stopped:
            self._send("success", "has finished", lines)

    def close(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Give the last messages a few seconds."""
        patience = Deadline(_SECONDS_TO_DELIVER)
        wait_until(lambda: self._notifier.is_idle, lambda: patience.is_over() or give_up())

    def _weigh(self, vitals: Vitals) -> None:
        now, stall = time.monotonic(), self._settings.stall
        if vitals.activity != self._activity:
            self._activity, self._active_at = vitals.activity, now
            self._recover("stall", "logs again")
        elif stall and now - self._active_at > stall:
            self._begin("stall", "warning", f"has logged nothing for {format_duration(stall)}", ())
        if not vitals.alarms:
            self._safe_at = now
            self._recover("unsafe", "is syncing again")
        elif now - self._safe_at > (long := min(stall or _UNSAFE_SECONDS, _UNSAFE_SECONDS)):
            title = f"has been unsafe for {format_duration(long)}"
            self._begin("unsafe", "failure", title, vitals.alarms[:_PROBLEMS_TOLD])

    def _begin(self, trouble: str, level: Level, title: str, lines: Sequence[str]) -> None:
        if trouble not in self._troubles and not self._is_ending.is_set():
            self._troubles.add(trouble)
            self._send(level, title, lines)

    def _recover(self, trouble: str, title: str) -> None:
        if trouble in self._troubles and not self._is_ending.is_set():
            self._troubles.discard(trouble)
            self._send("success", title, ())

    def _send(self, level: Level, title: str, lines: Sequence[str]) -> None:
        rank = f", rank {self._settings.node_rank}" if self._settings.nodes > 1 else ""
        where = f"{self._settings.root} on {socket.gethostname()}{rank}"
        # The news first, since services cut long titles.
        self._notifier.send(level, f"Job {title}: {self._job}", [where, *lines])
