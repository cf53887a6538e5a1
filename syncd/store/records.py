"""What a snapshot records beside its entries: trials, checkpoints and its own history."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Experiment:
    name: str
    """As the user gave it, else the same as `id`."""

    id: str


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A commit fills in everything after `step`."""

    kind: str
    step: int | None = None
    size: int = 0

    snapshot: int = 0
    """The first snapshot that held this version."""

    version: str = ""


@dataclass(frozen=True, slots=True)
class Owner:
    writer: str
    epoch: int = 1

    former: tuple[str, ...] = ()
    """The writers that were displaced, oldest first."""

    def has_displaced(self, writer: str) -> bool:
        return writer in self.former


@dataclass(frozen=True, slots=True)
class TrialRecord:
    owners: Mapping[int, Owner] = field(default_factory=dict)
    """By rank."""

    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)
    """Those in this snapshot, by path from the store's root."""

    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Retired:
    """A version of a checkpoint that the next snapshot no longer holds."""

    trial: str
    path: str
    checkpoint: Checkpoint
    overwritten: bool

    inherited: bool = False
    """It was stored before the writer that displaced it had started: the last of an attempt."""


@dataclass(frozen=True, slots=True)
class OldVersion:
    """A retired version of a checkpoint, with all that retention needs to know of it."""

    trial: str
    path: str
    checkpoint: Checkpoint

    last: int
    """The last snapshot that held it."""

    overwritten: bool
    inherited: bool

    held_at: float
    """When that snapshot was written, by the store's clock, and `retired_at` when the next was."""

    retired_at: float

    scores: Mapping[str, float] = field(default_factory=dict, compare=False)
    """By the text of `--keep-best`. Lower is better."""

    def was_in(self, snapshot: int) -> bool:
        return self.checkpoint.snapshot <= snapshot <= self.last


@dataclass(frozen=True, slots=True)
class Summary:
    """One snapshot, as it describes itself and as the chains of later ones remember it."""

    id: int = 0

    token: str = ""
    """Random. Tells the snapshot from any other that is created under the same number."""

    time: float = 0
    writer: str = ""
    files: int = 0
    size: int = 0
    trials: tuple[str, ...] = ()

    retired: tuple[Retired, ...] = ()
    """This and the next are filled in by the snapshot that follows."""

    taken_over: tuple[str, ...] = ()
    """Trials that a writer then took over without having restored them."""


@dataclass(frozen=True, slots=True)
class SnapshotInfo:
    id: int

    time: datetime
    """By the writer's clock, in UTC."""

    writer: str

    files: int
    """Files and links in the whole snapshot, and `size` is their bytes."""

    size: int

    trials: tuple[str, ...]
    """Those that this snapshot changed."""

    pinned: bool
