"""What a checkpoint kind implements. Kinds join through the entry points `syncd.checkpoints`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from syncd.capture.checkpoints.names import step_in

COMPLETE_MARKER = ".syncd-complete"


@dataclass(frozen=True, slots=True)
class Candidate:
    """A directory that may be a checkpoint."""

    path: Path

    entries: Collection[str]
    """The names directly inside it."""

    series: Collection[str]
    """Its own name and those of the directories beside it that differ only in their numbers."""

    series_entries: Collection[str]
    """The names directly inside any directory of the series."""

    beside: Collection[str]
    """All names in its parent directory."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a kind can tell of a checkpoint. With no field set, the settle time decides."""

    lacks: str | None = None
    """Why it is not complete, worded to follow its name: "has no trainer_state.json"."""

    marker: str | None = None
    """The file in it that was written last, and that shows it to be complete."""

    doubt: str | None = None
    """Why it may be incomplete, in the same wording. It then has to stand still for a minute."""


class Unproven(Verdict):
    """A doubt that only evidence clears, and no minute. The built-in kinds have no other."""


class CheckpointKind:
    """How one framework saves. Override what applies; methods may read files, and never write.

    An `OSError` from any method counts as a file in flight.
    """

    rank = 50
    """Of several kinds that claim a path, the one with the lowest rank has it."""

    def claims_file(self, name: str) -> bool:
        """Whether a file of this name is a checkpoint by itself."""
        return False

    def claims_directory(self, candidate: Candidate) -> bool:
        """Whether a directory is a checkpoint of this kind, complete or not."""
        return False

    def judge(self, candidate: Candidate) -> Verdict:
        """Whether a claimed directory is complete. syncd itself checks for writers."""
        return Verdict()

    def step(self, name: str) -> int | None:
        """The place of a checkpoint in its series, by its name."""
        return step_in(name)

    def is_pointer(self, name: str) -> bool:
        """Whether a file of this name refers to checkpoints, and is useless without them."""
        return False

    def pointed_to(self, pointer: bytes) -> Iterable[str]:
        """The paths that a pointer names, relative to its directory. `ValueError` if it is torn."""
        return ()
