"""What the journal remembers."""

from msgspec import Struct

from syncd.metrics.protocol import Claim, Details
from syncd.metrics.readers.epochs import Epochs
from syncd.status import State


class StoredRow(Struct, frozen=True, array_like=True):
    """A row in the journal. Its position and attempt depend on the run, so they come later."""

    step: int
    step_key: str
    time: float
    timed: bool
    values: dict[str, bool | int | float | str]


class Bookmark(Struct, frozen=True):
    """How far one log has been read."""

    offset: int = 0
    memo: bytes = b""

    seal: bytes = b""
    """A hash of bytes before `offset`, which shows whether they have been rewritten."""

    records: int = 0
    step: int | None = None
    step_key: str = "step"
    skipped: int = 0
    prefix: str = ""


class TrialState(Struct, frozen=True):
    """A trial, as far as it has been read."""

    name: str
    identity: str
    details: Details

    rows: int = 0
    """The number of the last row. The first is 1."""

    dropped: int = 0
    """Rows up to this number are no longer in the journal."""

    source: str | None = None
    source_agreed: bool = False
    """A run has this source on record, so it can no longer change."""

    home: str | None = None
    """In a trial that was joined from several folders, the one that the run is known by."""

    origin: str | None = None
    """The log whose first row is part of the identity, where there is no experiment."""

    named: bool = False
    """Its identity was known before its first row."""

    directory: str | None = None
    """Where its media are, if it has any."""

    state: State | None = None
    announced: State | None = None

    attempt_groups: tuple[str, ...] = ()
    attempt_due: bool = False
    """The next new row begins an attempt."""

    last_steps: dict[str, int] = {}
    """The latest step of each kind of row in this attempt."""

    step_key: str | None = None
    first_step: int | None = None
    last_step: int | None = None
    checkpoints: int = 0
    skipped: int = 0

    pruned: int = 0
    """Rows up to this number may have lost their values, and kept only their ids."""

    epochs: dict[str, Epochs] = {}
    """By log. The logs of later starts go on from those of earlier ones."""


class Cursor(Struct, frozen=True):
    """What one run is known to have of a trial."""

    run_id: str = ""
    url: str = ""

    rows: int = 0
    """The run shows, or has refused, the journal's rows up to this number."""

    length: int = 0
    """The run has been read back up to this position."""

    last_id: int | None = None
    attempt: int = 0
    checkpoints: int = 0

    claim: Claim | None = None
    """The last claim that this node made."""

    reach: int = 0
    """This node has sent nothing to this position or a later one."""
