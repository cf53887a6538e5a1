"""The report that a daemon keeps in its state directory, for `syncd status` to read."""

from typing import Literal

from msgspec import Struct

from syncd.status import RunStatus, Status, Waiting

REPORT_FILE = "status.json"
"""It is replaced when it changes. Its time of modification is the daemon's heartbeat."""

MOST_LISTED = 20

TrialState = Literal["safe", "waiting", "failing"]


class SafeCheckpoint(Struct, frozen=True):
    path: str
    """In the store."""

    step: int | None
    snapshot: int


class TrialReport(Struct, frozen=True, kw_only=True):
    name: str
    state: TrialState = "safe"

    snapshot: int | None = None
    """The last one that changed it, and `snapshot_time` is when."""

    snapshot_time: float | None = None
    checkpoint: SafeCheckpoint | None = None

    waiting: tuple[Waiting, ...] = ()
    """The first few of `waiting_count`."""

    waiting_count: int = 0
    waiting_size: int = 0
    runs: tuple[RunStatus, ...] = ()


class Coverage(Struct, frozen=True):
    """The files of one trial that a report accounts for."""

    digest: int
    last_change_ns: int


class Report(Struct, frozen=True, kw_only=True):
    pid: int
    host: str
    started: float
    store: str | None
    root: str

    root_inode: int = 0
    """Shows it to be the same root where another container has it at another path."""

    has_ended: bool = False
    snapshot: int | None = None
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rests_on_settle_time: bool = False

    upload: tuple[int, int] = (0, 0)
    """Bytes done and bytes in all, of what is on its way."""

    trials: tuple[TrialReport, ...] = ()

    coverage: dict[str, Coverage] = {}
    """By directory. With the fields after it, this lets a reader find what has changed since."""

    trial: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ours: tuple[str, ...] = ()

    def status(self) -> Status:
        """With only the first few of what waits in each trial."""
        return Status(
            snapshot=self.snapshot,
            waiting=tuple(item for trial in self.trials for item in trial.waiting),
            runs={trial.name: list(trial.runs) for trial in self.trials},
            problems=self.problems,
            warnings=self.warnings,
            rests_on_settle_time=self.rests_on_settle_time,
        )
