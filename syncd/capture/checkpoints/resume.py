"""Which checkpoint a trainer gets. `syncd run`, `status` and `restore` all ask here."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from syncd.base.paths import join, name_of, parent_of
from syncd.capture.checkpoints import names
from syncd.capture.recognition import GENERIC, GIVEN, SINGLE_FILE


class Head(NamedTuple):
    """The newest whole checkpoint of a series."""

    path: str
    trial: str
    kind: str
    step: int | None

    files: Sequence[str]
    """Paths under the root."""

    saved_ns: int

    snapshot: float
    """The commit that stored it; infinite if none has."""

    writer: str

    def target(self, is_wanted: Callable[[str], bool] | None = None) -> str:
        """What a loader is given: the directory, the main file, or the prefix of the files."""
        shard = names.shard_in(name_of(self.path))
        main = join(parent_of(self.path), shard[0]) if shard and shard[2] else self.path
        if is_wanted and not (is_wanted(main) or is_wanted(f"{main}/")):
            return min(filter(is_wanted, self.files), default=main)
        return main


def choose(heads: Collection[Head], is_named: Callable[[Head], bool]) -> Head | None:
    """`is_named` tells whether a pointer that means "latest" names a member of a head's series."""
    if len(heads) < 2:
        return next(iter(heads), None)
    # Only the times of one writer can be compared. Writers are in the order of their commits.
    last_commit = {head.writer: head.snapshot for head in sorted(heads, key=lambda h: h.snapshot)}

    def merit(head: Head) -> tuple[float, ...]:
        return _standing(head, is_named), last_commit[head.writer], head.saved_ns

    return max(heads, key=lambda head: (merit(head), head.path))


def is_to_resume(path: str, step: int | None) -> bool:
    """Whether a checkpoint looks saved to go on from, and not exported or downloaded."""
    name = name_of(path)
    is_periodic = step is not None or names.OF_A_WHOLE_STATE.search(name)
    return bool(is_periodic) and not names.OF_A_BEST.search(name)


def _standing(head: Head, is_named: Callable[[Head], bool]) -> int:
    name, inside = name_of(head.path), head.path[len(head.trial) :]
    files = [path[len(parent_of(head.path)) :] for path in head.files]
    if names.OF_A_BEST.search(inside):
        return 2
    if head.kind == GIVEN:
        return 8
    if head.kind not in {SINGLE_FILE, GENERIC} or is_named(head):
        return 7
    folder = name_of(parent_of(inside)).removesuffix("logs").removesuffix("results")
    is_a_part = head.kind == SINGLE_FILE and names.OF_A_PART.search(name)
    is_media = all(path.endswith((".png", ".jpg", ".gif", ".mp4", ".wav")) for path in files)
    if is_a_part or is_media or names.OF_A_SIDE_FILE.search(f"{folder}/{name}"):
        return 0
    if any(map(names.OF_TRAINING_STATE.search, files)) or names.OF_A_WHOLE_STATE.search(name):
        return 6
    if head.step is None:
        return 1 if "pretrained" in name else 3
    return 5 if names.OF_A_MODEL.search(name) and not name.endswith(".safetensors") else 4
