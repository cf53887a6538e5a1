"""Why a path cannot be taken yet, and for how long it has stood still."""

import time
from collections.abc import Iterable
from enum import Enum, auto
from typing import Self

from syncd.capture.trial import Stamp
from syncd.capture.writers import Writers

_MOST_OBSERVATIONS = 200_000


class Cause(Enum):
    IN_FLIGHT = auto()
    VANISHED = auto()

    EMPTY = auto()
    """A checkpoint directory without files."""

    REWRITTEN = auto()
    """A log no longer extends its stored version, and will be ready soon."""

    STALE = auto()
    IN_THE_WAY = auto()
    RANKS = auto()
    RANKS_AT_WORK = auto()
    DISPLACED = auto()
    STORE = auto()
    NO_ROOM = auto()

    FAULT = auto()
    """Someone has to act."""


class NotReadyError(Exception):
    """A path cannot be taken yet, which is normal. `reason` is worded to follow its name."""

    def __init__(
        self, reason: str, *, ready_in: float | None = None, cause: Cause = Cause.IN_FLIGHT
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cause = cause
        self.ready_in = ready_in
        """Seconds after which it will be ready if nothing touches it; None if time will not do."""

    @classmethod
    def unreadable(cls, why: str | None) -> Self:
        reason = f"cannot be read: {why}; make it readable to this user, or --exclude it"
        return cls(reason, cause=Cause.FAULT)


class Stopwatch:
    """Tells for how long each subject has been in its present state."""

    def __init__(self) -> None:
        self._observed: dict[str, tuple[int, float]] = {}

    def since(self, subject: str, state: object = None) -> float:
        now = time.monotonic()
        seen, first = self._observed.get(subject, (None, now))
        if seen != hash(state):
            if len(self._observed) >= _MOST_OBSERVATIONS:
                self._observed.clear()  # the waits start again, which is safe
            self._observed[subject], first = (hash(state), now), now
        return now - first

    def forget(self, subject: str) -> None:
        self._observed.pop(subject, None)


class Settling(Stopwatch):
    """The settle time, for files of which nothing else shows that they are at rest."""

    def __init__(self, writers: Writers, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.writers = writers

    def still_for(self, path: str, stamps: Iterable[Stamp]) -> float:
        """For how many seconds, at least, nothing in `stamps` has changed."""
        stamps = frozenset(stamps)
        # A file server's clock is not ours, so there only what we saw ourselves counts.
        by_clock = 0.0
        if not self.writers.has_met_remote_files:
            by_clock = (time.time_ns() - max(stamp.ctime_ns for stamp in stamps)) / 1e9
        return max(by_clock, self.since(path, stamps))

    def left(self, path: str, stamps: Iterable[Stamp]) -> float:
        return max(0.0, self.seconds - self.still_for(path, stamps))

    def require(self, path: str, stamps: Iterable[Stamp]) -> None:
        if left := self.left(path, stamps):
            raise NotReadyError("has not settled yet", ready_in=left)
