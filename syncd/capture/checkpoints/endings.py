"""How the trainer's attempts ended, which is evidence for or against the saves of that time."""

import logging
import time
from pathlib import Path
from typing import Literal

from msgspec import Struct

from syncd.base.records import read_record, write_record

log = logging.getLogger(__name__)

How = Literal["well", "died"]

_MOST_KEPT = 50
_CLOCK_TICK_NS = 20_000_000


class Ending(Struct, frozen=True):
    """It speaks of the files whose status changed in this span."""

    how: How
    since_ns: int
    until_ns: int

    @classmethod
    def now(cls, how: How, since_ns: int) -> "Ending":
        return cls(how, since_ns - _CLOCK_TICK_NS, time.time_ns())

    @classmethod
    def death(cls, settle: float) -> "Ending":
        return cls.now("died", time.time_ns() - int(settle * 1e9))


class Endings:
    """They are kept in the state directory, so that the next start judges as this one did."""

    def __init__(self, state_dir: Path) -> None:
        self.is_over = False
        """No trainer writes any more, and none is known to have died."""
        self.has_ended_well = False
        self._path = state_dir / "endings.json"
        self._endings: list[Ending] = []

    def load(self) -> None:
        try:
            self._endings = read_record(self._path, list[Ending]) or self._endings
        except OSError as error:
            log.warning("cannot read %s: %s", self._path, error.strerror)

    def remember(self, ending: Ending) -> None:
        self._endings = [*self._endings, ending][-_MOST_KEPT:]

    def record(self, ending: Ending) -> None:
        self.remember(ending)
        self.is_over = self.has_ended_well = ending.how == "well"
        try:
            write_record(self._path, self._endings)
        except OSError as error:
            log.debug("cannot write %s: %s", self._path, error.strerror)

    def cuts_off(self, changed_ns: int) -> bool:
        """Whether a save that last changed then had not settled when its trainer died."""
        deaths = (ending for ending in self._endings if ending.how == "died")
        return any(death.since_ns <= changed_ns <= death.until_ns for death in deaths)

    def vouches_for(self, changed_ns: int, *, is_newest: bool) -> bool:
        """Whether a trainer that ended well wrote it. It may be older than a sidecar's start."""
        if self.cuts_off(changed_ns):
            return False
        ends = (ending for ending in self._endings if ending.how == "well")
        return any(
            changed_ns <= e.until_ns and (is_newest or e.since_ns <= changed_ns) for e in ends
        )
