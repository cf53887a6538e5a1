"""Hugging Face Trainer: `checkpoint-N`, complete with its `trainer_state.json`."""

import re

from syncd.capture.checkpoints.names import any_is
from syncd.capture.formats import is_json
from syncd.capture.kind import Candidate, CheckpointKind, Unproven, Verdict

_NAME = re.compile(r"checkpoint-\d+")
_STATE = "trainer_state.json"
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_WEIGHTS = re.compile(r"(model|adapter_model).*\.safetensors|(pytorch_model|adapter_model).*\.bin")
_ONLY_TRAINER_WRITES = re.compile(
    rf"{_STATE}|{_INCOMPLETE}|training_args\.bin|rng_state(_\d+)?\.pth"
)
_ONLY_ACCELERATE_WRITES = re.compile(r"optimizer\.bin|random_states_\d+\.pkl")
_FIRST_WRITTEN = {"config.json", "adapter_config.json"}
_RANK_STATE = re.compile(r"rng_state_(\d+)\.pth")


class HuggingFace(CheckpointKind):
    rank = 10

    def claims_directory(self, candidate: Candidate) -> bool:
        if not _NAME.fullmatch(candidate.path.name):
            return False
        if _shows_trainer(candidate):
            return True
        # Other scripts use the same name. A second checkpoint without a state file reveals them.
        return (
            len(candidate.series) == 1
            and not any(map(_ONLY_ACCELERATE_WRITES.fullmatch, candidate.entries))
            and any(n in _FIRST_WRITTEN or _WEIGHTS.fullmatch(n) for n in candidate.entries)
        )

    def judge(self, candidate: Candidate) -> Verdict:
        if _INCOMPLETE in candidate.entries:
            return Verdict(lacks=f"still has {_INCOMPLETE}")
        if _STATE not in candidate.entries:
            if _shows_trainer(candidate) or not any(map(_WEIGHTS.fullmatch, candidate.entries)):
                return Verdict(lacks=f"has no {_STATE}")
            return Unproven(doubt=f"has no {_STATE}")  # may be a plain save_pretrained()
        if not is_json((candidate.path / _STATE).read_bytes()):
            return Verdict(lacks=f"has a {_STATE} that does not parse")
        if any_is(_RANK_STATE.fullmatch, candidate.series_entries):
            return Verdict()  # other ranks write on after the state file, so it is not the last
        return Verdict(marker=_STATE)


def _shows_trainer(candidate: Candidate) -> bool:
    places = candidate.series_entries, candidate.beside
    if any(any_is(_ONLY_TRAINER_WRITES.fullmatch, names) for names in places):
        return True
    names, is_first = candidate.entries, len(candidate.series) == 1
    return is_first and "optimizer.pt" in names and any(map(_WEIGHTS.fullmatch, names))
