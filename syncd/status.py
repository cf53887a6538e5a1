"""What a daemon tells about itself. Reports, JSON and tables are views of this one model."""

import logging
from typing import Literal

from msgspec import Struct

from syncd.base.words import abridged, count

State = Literal["running", "paused", "finished", "failed"]

log = logging.getLogger(__name__)


class Waiting(Struct, frozen=True):
    """Something in the root that the store lacks."""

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


class RunStatus(Struct, frozen=True):
    """One trial at one tracker."""

    tracker: str

    url: str | None = None
    """None until the run has been found or created."""

    delivered: int = 0
    pending: int = 0
    refused: int = 0
    skipped_lines: int = 0
    displaced: bool = False
    error: str | None = None

    first_step: int | None = None
    last_step: int | None = None
    """The steps of the current attempt."""

    state: State | None = None
    """The trial's, if anyone has said."""


class Status(Struct, frozen=True, kw_only=True):
    snapshot: int | None = None
    """The newest one that this daemon knows of."""

    waiting: tuple[Waiting, ...] = ()
    """What is not in the store yet. After a flush, only what was written before it."""

    runs: dict[str, list[RunStatus]] = {}
    """By trial."""

    problems: tuple[str, ...] = ()
    """Failures of the store, the root and the trackers, and rows that have not arrived."""

    rests_on_settle_time: bool = False
    """Open files cannot be told from closed ones here, so a long stall can pass for an end."""

    warnings: tuple[str, ...] = ()
    """What is left out of checkpoints and logs, and other things to know. Each has its remedy."""

    @property
    def is_safe(self) -> bool:
        return not self.waiting and not self.problems

    @property
    def verdict(self) -> str:
        """As in "all is safe: snapshot 7, 120 rows in 2 runs"."""
        runs = [run for of_trial in self.runs.values() for run in of_trial]
        rows = count(sum(run.delivered for run in runs), "row")
        held = [f"snapshot {self.snapshot}"] if self.snapshot else []
        held += [f"{rows} in {count(len(runs), 'run')}"] if runs else []
        verdict = "all is safe" if self.is_safe else "not all is safe"
        verdict = f"{verdict}: {', '.join(held)}" if held else verdict
        return (
            f"{verdict}, with {count(len(self.warnings), 'warning')}" if self.warnings else verdict
        )

    def left(self, most: int = 50) -> list[str]:
        """A line for each thing that is not safe, up to `most`."""
        lines = [*self.problems, *(f"not stored: {item}" for item in self.waiting)]
        return abridged(lines, most)

    def write_to_log(self) -> None:
        """Log what was left, and the verdict."""
        for line in (*abridged(self.warnings, 50), *self.left()):
            log.warning("%s", line)
        log.info("%s", self.verdict)
