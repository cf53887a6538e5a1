"""Ray: `checkpoint_NNNNNN` has no marker of its own, and the experiment's state points to it."""

import json
import os
import pickletools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from syncd.capture.kind import COMPLETE_MARKER, Candidate, CheckpointKind, Unproven, Verdict

_NAME = re.compile(r"checkpoint_(\d{6,}|\d{4}-\d\d-\d\d_[\d.-]+)")
_TRIAL_AND_CHECKPOINT = re.compile(rf"/([^/]+)/({_NAME.pattern})/?$")
_TUNE_STATE = re.compile(r"experiment_state-.*\.json")
_TRAIN_STATE = "checkpoint_manager_snapshot.json"
_SIGN_OF_THE_CALLBACK = "syncd-trial.json"
_NAMED_IN_RESULT = re.compile(rb'"checkpoint_dir_name": ?(?:"([^"]*)"|null)')
_RESULT_TAIL_BYTES = 1 << 20


class Ray(CheckpointKind):
    rank = 30

    def claims_directory(self, candidate: Candidate) -> bool:
        return bool(_NAME.fullmatch(candidate.path.name))

    def judge(self, candidate: Candidate) -> Verdict:
        if _SIGN_OF_THE_CALLBACK in candidate.beside or COMPLETE_MARKER in candidate.series_entries:
            return Verdict(lacks=f"has no {COMPLETE_MARKER}")
        # A function trainable names a checkpoint in its result once the copy has ended. Ray loses
        # rows of that file, so a missing name is only a reason to doubt.
        name = candidate.path.name
        if "result.json" in candidate.beside and name == max(candidate.series):
            named = _NAMED_IN_RESULT.findall(_tail(candidate.path.with_name("result.json")))
            if named and max(named) < os.fsencode(name):
                return Unproven(doubt="is not yet named in result.json")
        return Verdict()

    def is_pointer(self, name: str) -> bool:
        return name == _TRAIN_STATE or bool(_TUNE_STATE.fullmatch(name))

    def pointed_to(self, pointer: bytes) -> Iterable[str]:
        try:
            state = json.loads(pointer)
            of_train = [c["checkpoint_dir_name"] for c in state.get("checkpoint_results", ())]
            return [*of_train, *_checkpoints_of_tune(state.get("trial_data", ()))]
        except (AttributeError, KeyError, TypeError, RecursionError):
            return ()  # whole, but of a Ray that we do not know


def _checkpoints_of_tune(trials: Sequence[tuple[str, str]]) -> Iterator[str]:
    # Configs are in the same pickles, and may name a checkpoint of another experiment.
    directories = {json.loads(trial)["relative_logdir"] for trial, _ in trials}
    for _, run_metadata in trials:
        for text in _strings_in(json.loads(run_metadata).get("checkpoint_manager")):
            if (path := _TRIAL_AND_CHECKPOINT.search(text)) and path[1] in directories:
                yield f"{path[1]}/{path[2]}"


def _strings_in(pickled: Any) -> Iterator[str]:
    """Listing a pickle's opcodes runs nothing."""
    if isinstance(pickled, dict) and "value" in pickled:
        opcodes = pickletools.genops(bytes.fromhex(pickled["value"]))
        yield from (argument for _, argument, _ in opcodes if isinstance(argument, str))


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _RESULT_TAIL_BYTES))
        return file.read()
