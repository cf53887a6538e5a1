"""Checkpoints that no framework's kind claims: single files, and directories by their names."""

import re

from syncd.capture.checkpoints import names
from syncd.capture.checkpoints.signs import lacking_shards
from syncd.capture.kind import COMPLETE_MARKER, Candidate, CheckpointKind, Verdict

_SUFFIXES = (".ckpt", ".pt", ".pth", ".pth.tar", ".safetensors", ".keras", ".h5", ".hdf5")
# These hold other things as well, so the name has to speak of a model.
_SAVED_MODEL = re.compile(
    r"(.*(model|checkpoint|ckpt|weights|policy|snapshot|_steps).*|last|latest|best)"
    r"\.(zip|npz|pkl|pickle|dill|pkl\.gz|joblib|msgpack|bin|nemo|eqx|pdparams)"
    r"|.*\.data-\d{5}-of-\d{5}"
)
_NUMBERED = re.compile(
    r"(checkpoint|ckpt|chkpt|snapshot|(global_?)?step|epoch|iter(ation)?)"
    r"([-_](step|epoch|iter))?[-_=.]?\d.*"
)
_WITH_A_STEP = re.compile(
    r"(?<![a-z])(?<!max_)(?<!num_)(?<!n_)(?<!lr_)(?<!warmup_)(step|epoch|iter(ation)?)[-_=]?\d"
    r"|(?<![a-z])(checkpoint|ckpt|snap(shot)?|saved?|update)[-_=]?\d"
)
_UNNUMBERED = re.compile(
    r"checkpoint|ckpt|last|latest|best|final|.*\.ckpt"
    r"|(last|latest|best|final)[-_](checkpoint|ckpt|model)"
    r"|(checkpoint|ckpt|model)[-_](last|latest|best|final)"
)
_HOLDS_CHECKPOINTS = re.compile(r"(checkpoint|ckpt)s?|saves|snapshots")


class SingleFile(CheckpointKind):
    rank = 90

    def claims_file(self, name: str) -> bool:
        return name.endswith(_SUFFIXES) or bool(_SAVED_MODEL.fullmatch(name))


class Generic(CheckpointKind):
    rank = 100

    def claims_directory(self, candidate: Candidate) -> bool:
        name, inside = candidate.path.name.lower(), candidate.series_entries
        if COMPLETE_MARKER in inside or is_numbered(name):
            return True
        if any(n.isdigit() or is_numbered(n) for n in candidate.entries if "." not in n[-12:]):
            return False  # the folder of a series
        if _UNNUMBERED.fullmatch(name) or _WITH_A_STEP.search(name):
            return True
        if names.step_in(name) is None:
            return False
        has_state = names.any_is(names.OF_TRAINING_STATE.search, inside) and not name.isdigit()
        return has_state or bool(_HOLDS_CHECKPOINTS.fullmatch(candidate.path.parent.name))

    def judge(self, candidate: Candidate) -> Verdict:
        if COMPLETE_MARKER in candidate.series_entries:
            return Verdict(lacks=f"has no {COMPLETE_MARKER}")
        return Verdict(lacks=next(lacking_shards(candidate.entries), None))


def is_numbered(name: str) -> bool:
    """Whether a directory's name is just that of a checkpoint with its step."""
    return bool(_NUMBERED.fullmatch(name.lower()))
