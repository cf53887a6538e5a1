"""What a tracker plugin implements. Trackers join through the entry-point group `syncd.trackers`.

A plugin only translates and sends. It never retries or waits: it raises `TrackerError`, and the
core decides when to ask again. Different runs are called from different threads, but one run is
never called from two at once.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from msgspec import Struct

from syncd.errors import TrackerError
from syncd.status import State


class TrackerDeniedError(TrackerError):
    """A refusal that waiting will not mend, such as wrong credentials."""


class TrackerBusyError(TrackerError):
    """The server limits the rate of requests. All runs pause for `retry_after` seconds."""

    def __init__(self, problem: str, remedy: str = "", retry_after: float = 2.0) -> None:
        super().__init__(problem, remedy)
        self.retry_after = retry_after

    @classmethod
    def of(cls, problem: str, headers: Mapping[str, str]) -> Self:
        """With the pause that a reply's `Retry-After` or `RateLimit-Reset` asks for."""
        names = ("retry-after", "ratelimit-reset")
        pauses = [_seconds(value) for name, value in headers.items() if name.lower() in names]
        if (pause := max(pauses, default=0.0)) > 0:
            return cls(f"{problem}, and asks for a pause of {pause:.0f} s", retry_after=pause)
        return cls(problem)


def _seconds(header: str) -> float:
    """From a number of seconds, or a date."""
    try:
        date = parsedate_tz(header)
        return mktime_tz(date) - time.time() if date else float(header)
    except (ValueError, OverflowError):
        return 0.0


class RunLostError(TrackerError):
    """This `Run` object is of no more use, so the core must open the run again."""


class RowRefusedError(TrackerError):
    """The tracker will never take the first of the rows that it was given."""


class TrackerUrl(Struct, frozen=True):
    """`SCHEME://PATH?OPTIONS`, with percent escapes undone."""

    scheme: str
    path: str
    options: Mapping[str, str]


class Media(Struct, frozen=True):
    """An image or the like, in a local file."""

    kind: Literal["image", "video", "audio", "html", "histogram", "table"]

    file: str
    """A histogram is the JSON `[counts, edges]`, and a table `{"columns": ..., "data": ...}`."""

    caption: str | None = None


class Row(Struct, frozen=True):
    """One record of metrics, on its way to a run."""

    id: int
    """Derived from the row's content. Below 2**53, so a float holds it exactly."""

    position: int
    """Its place in the run, from 0. Unlike the step, it only grows."""

    attempt: int
    step: int

    step_key: str
    """The trainer's name for the step."""

    time: float
    """Seconds since the epoch."""

    timed: bool
    """`time` comes from the file, so every node agrees on it. Otherwise it is an estimate."""

    values: Mapping[str, bool | int | float | str]

    media: Mapping[str, tuple[Media, ...]] = {}
    """By key. A tracker that cannot show them leaves them out."""


class Receipt(Struct, frozen=True):
    """A row as the tracker shows it. The id is None if something else than syncd wrote it."""

    id: int | None
    position: int
    attempt: int


class Claim(Struct, frozen=True, order=True):
    """Says who sends to a run. Of two claims, the greater one holds."""

    epoch: int
    sender: str

    source: str = ""
    """Which of the trial's logs the rows are read from."""


class Details(Struct, frozen=True):
    """What a run shows beside its rows. The config and the state can change at any time."""

    name: str
    group: str | None = None
    tags: tuple[str, ...] = ()
    notes: str | None = None
    config: Mapping[str, Any] = {}
    step_key: str | None = None
    state: State = "running"

    fingerprint: str = ""
    """Stands for the other fields. The tracker keeps it, and shows it in `RunView`."""


class Checkpoint(Struct, frozen=True):
    """A reference to a checkpoint in the store."""

    path: str
    url: str
    step: int | None


class Attempt(Struct, frozen=True):
    """One start of the trainer."""

    started: float
    """Seconds since the epoch. It tells this attempt from the run's others."""

    facts: Mapping[str, str]
    """Such as attempt, command, commit, user, host, scheduler and job. Any may be absent."""


class Gpu(Struct, frozen=True):
    """None stands for what the device does not tell. Memory is in bytes."""

    index: int
    percent: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    watts: float | None = None
    most_watts: float | None = None
    celsius: float | None = None


class Sample(Struct, frozen=True, kw_only=True):
    """The machine at one moment. Sizes are in bytes, the network's since the first sample."""

    time: float
    cpu_percent: float
    memory_used: int
    memory_total: int

    disk: str
    """Where the root's filesystem is mounted."""

    disk_used: int
    disk_total: int
    network_sent: int
    network_received: int
    gpus: tuple[Gpu, ...] = ()


class Printed(Struct, frozen=True):
    """Further whole lines of one console, with secrets masked."""

    console: str
    text: str

    end: int
    """Where in the console the next lines begin. `printed()` gives it back."""


class Extras(Struct, frozen=True):
    """What a run shows beside its rows and details. Any of it may be lost."""

    attempts: tuple[Attempt, ...] = ()
    """Those of this node. The run keeps the others that it has."""

    checkpoint: Checkpoint | None = None
    """The newest safe one, if this node knows it."""

    alert: str | None = None
    """Why a person should look at the job. None takes an earlier alert away."""

    samples: tuple[Sample, ...] = ()
    printed: tuple[Printed, ...] = ()

    is_last: bool = False
    """An `update` that ends the run follows. Otherwise the run's state must stay as it is."""


class Registration(Struct, frozen=True):
    """A checkpoint as a version of a named model."""

    name: str
    """How the tracker's client asks for it."""

    run: str | None
    """The URL of the run that it is linked to."""


class RunView(Struct, frozen=True):
    """A run as the tracker shows it now."""

    claim: Claim | None = None

    length: int = 0
    """The position after the last row that the tracker knows of."""

    ended: Literal["finished", "failed"] | None = None
    fingerprint: str = ""

    stored: int = 0
    """The position up to which the server surely has rows, even if it does not show them yet."""

    counted: bool = False
    """The server's counts vouch for the rows that were sent, so `read_back` takes no query."""


class Run(Protocol):
    """One run of a tracker. Any method raises `RunLostError` if the run has been deleted.

    It may have the attribute `set_aside`, a mapping from each part of a row or of the details that
    the server has refused, such as "the param 'prompt'", to the server's cause.

    If rows of earlier starts lack values, the attribute `incomplete` has the next of their ids.
    The method `mend(rows)` gets those that this node has, with no position, and moves it on.

    It may have both the methods `show(extras)` and `printed()`. The second follows an `inspect`,
    and maps each console to the `end` from which the run wants it. Rows wait during either call.

    It may have the method `refer(checkpoint, newest)`. That is `note` for a run that another
    program is writing, so it changes nothing else.
    """

    @property
    def id(self) -> str:
        """The tracker's own name for the run. A successor has another."""

    @property
    def url(self) -> str:
        """Where a person can look at the run."""

    def inspect(self) -> RunView:
        """Ask the server. Never answer from what was sent."""

    def read_back(self, start: int) -> Iterable[Receipt]:
        """The rows that the server shows from position `start` on. Follows an `inspect`."""

    def claim(self, claim: Claim) -> None:
        """Record the sender, and return once others can see it."""

    def send(self, rows: Sequence[Row]) -> int:
        """Take one or more of the leading rows, and tell how many."""

    def update(self, details: Details) -> None:
        """Show these details. A run that has ended is opened again if the state says so."""

    def note(self, checkpoint: Checkpoint) -> None:
        """Add a reference. Adding it again changes nothing."""

    def abandon(self) -> None:
        """Drop whatever has been taken and not yet sent, and write nothing more."""


class Tracker(Protocol):
    """A place that keeps runs.

    If its server limits queries, it may have the attributes `query_interval`, the seconds to leave
    between them, and `queries`, how many it has made. If one query can look at many runs, it may
    have the method `survey(run_ids)`. A run's `recall()` then answers as `inspect` would have at
    the last survey, with no query, or gives None.

    It may have the method `register(checkpoint, name, runs)`, which returns a `Registration`.
    `runs` are the URLs of the trial's runs, in any trackers. It may have `find_rival(attempt,
    root)`, which says where a run is that the attempt's command has made by itself, or gives None.
    """

    lag: float
    """The usual most seconds from a write until the server has it; 0 if writes are acknowledged."""

    location: str
    """Tells this server and project from any other. It is shown, so it holds no secret."""

    def __init__(self, url: TrackerUrl, directory: Path) -> None:
        """Check the URL, or raise `UsageError`. No network, no writes and no slow imports.

        The plugin may create `directory` later, for files that it can afford to lose.
        """

    def check(self) -> None:
        """Raise unless the server answers and accepts the credentials."""

    def open(self, key: str, name: str) -> Run:
        """Find the run with this key from the server alone, or create it.

        If it was deleted, its successor takes its place. A run that exists is left unchanged.
        """

    def environment(self, run_id: str) -> Mapping[str, str]:
        """Variables with which a trainer that logs by itself continues this run."""

    def close(self) -> None:
        """Let go of everything, and end no run."""
