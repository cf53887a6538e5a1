"""Deadlines, back-off, and the durations that tests shorten."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


class Deadline:
    """A moment that can only come closer. With no `seconds` it starts out as never."""

    def __init__(
        self, seconds: float | None = None, *, within: Sequence["Deadline"] = (), margin: float = 0
    ) -> None:
        """It ends `margin` seconds before any of `within` does, or an eighth of a short one."""
        self._at, self._span = math.inf, math.inf
        self._within, self._margin = within, margin
        if seconds is not None:
            self.shorten(seconds)

    @property
    def at(self) -> float:
        """As `time.monotonic` counts, which the processes of one host share."""
        return min((self._at, *(o.at - min(self._margin, o._span / 8) for o in self._within)))

    @property
    def is_set(self) -> bool:
        return self.at < math.inf

    @property
    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def is_over(self) -> bool:
        return time.monotonic() >= self.at

    def shorten(self, seconds: float) -> None:
        """Safe in a signal handler."""
        if (at := time.monotonic() + seconds) < self._at:
            self._at, self._span = at, max(0.0, seconds)

    def or_stalled(self, progress: Callable[[], object], seconds: float) -> Callable[[], bool]:
        """A test that also gives up when `progress` has not changed for that many seconds."""
        last, stall = progress(), Deadline(seconds)

        def give_up() -> bool:
            nonlocal last, stall
            if (now := progress()) != last:
                last, stall = now, Deadline(seconds)
            return self.is_over() or stall.is_over()

        return give_up


@dataclass(frozen=True)
class Backoff:
    """Pauses that double from `first` to `longest` seconds, less up to `jitter` of each."""

    first: float
    longest: float
    jitter: float = 0

    def pause(self, failures: int) -> float:
        """After that many failures in a row, from 1."""
        seconds = min(self.longest, self.first * 2.0 ** min(failures - 1, 30))
        return seconds * (1 - self.jitter * random.random())


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds. No user sets these; tests pass shorter ones."""

    without_progress: float = 120
    """A flush gives up after this long."""

    quiet: float = 5
    """A sidecar's trainer has ended. Hugging Face's Trainer lets 3 s pass before it saves."""

    close: float = 5
    store_retry: float = 2
    stuck: float = 300
    """Longer than a request can take with all its retries."""

    least_stall: float = 10
    silent: float = 10
    """A daemon whose report has no heartbeat for this long is shown as stuck."""

    missed_heartbeats: int = 60
    """A child process is killed. Beats are counted, since a clock goes on in a suspended job."""

    heartbeat: float = 300
    """Between the heartbeats that the store gets of a running job."""

    rank_poll: float = 1
    rank_start: float = 10
    rank_silence: float = 60

    lease: float = 2
    """A sender writes only this long after it has seen its own claim on the run."""

    claim_abandoned: float = 15
    confirm: float = 10
    confirm_in_a_hurry: float = 0.5
    rows_stalled: float = 20
    tracker_retry: Backoff = Backoff(0.5, 30, jitter=0.5)
    tracker_retry_in_a_hurry: float = 3
    idle_run_check: float = 15
    between_idle_run_checks: float = 2
    journal_prune: float = 10
    extras: float = 10
    """Between samples of the machine, and between looks at a console."""
