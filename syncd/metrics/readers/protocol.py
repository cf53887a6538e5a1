"""What a reader plugin implements. Readers join through the entry-point group `syncd.readers`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Literal, Protocol, runtime_checkable

from syncd.capture.trial import Trial

Value = bool | int | float | str


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or the like that a log holds or names."""

    kind: Literal["image", "html"]
    suffix: str

    content: bytes | str
    """The bytes, or the path of their file under the trial's directory."""

    caption: str | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """One row as its file has it."""

    values: Mapping[str, Value]
    """The non-empty values by flat name, the step's own column included."""

    step: int | None = None
    """The trainer's step."""

    time: float | None = None
    """Seconds since the epoch, if the file records them."""

    restarted: bool = False
    """The file says that the trainer started again just before this row."""

    step_key: str | None = field(default=None, compare=False)
    """The name of the step among the values. It is never prefixed or excluded."""

    media: Mapping[str, Sequence[Attachment]] = field(default_factory=dict, compare=False)
    """What some of the values stand for. Only the built-in readers have any."""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A record that could not be read."""

    line: int
    reason: str


@dataclass(frozen=True, slots=True)
class Batch:
    """What one call of `Reader.read` found."""

    records: Sequence[Record]

    offset: int
    """The bytes before this offset are consumed. It stays put when no whole record follows."""

    memo: bytes = b""
    """Whatever else the reader needs to go on from `offset`, such as a header."""

    skipped: Sequence[Skipped] = ()

    step_key: str | None = None
    """The name of the value that the steps came from."""


@dataclass(frozen=True, slots=True)
class ReadRequest:
    """Where and how to read on."""

    path: str
    """The file's path under the trial's directory."""

    offset: int = 0
    memo: bytes = b""

    step_key: str | None = None
    """The user's choice of step; None leaves it to the reader."""

    closed: bool = False
    """No one is writing the file, so a last record without its terminator counts if it parses."""


class Reader(Protocol):
    """Turns one format of log into records. It keeps no state and never writes."""

    rank: int
    """When a trial has the same numbers in several formats, the lowest rank is read."""

    def claims(self, path: str) -> bool:
        """Whether a file with this path under a trial is, by its name, in this format."""

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        """Read a bounded number of whole records. The core calls again until `offset` stays put.

        `file` stands at `request.offset`. The core checks that the bytes before it are unchanged,
        and starts again from 0 when they are not. A file that is unreadable as a whole raises
        `SyncdError`.
        """


@runtime_checkable
class Rewritten(Protocol):
    """What a built-in reader adds if each save moves the same records to other offsets."""

    def find_place(self, file: BinaryIO, memo: bytes) -> tuple[int, bytes] | None:
        """The offset and memo to go on from, if the file still has all that `memo` has seen."""


@runtime_checkable
class Selective(Protocol):
    """What a reader adds when a name does not prove that a file is worth reading."""

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        """Of the files that it claims in a trial, those to read. Called at every pass."""
