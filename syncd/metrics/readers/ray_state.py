"""What Ray's files say about a trial, apart from its metrics."""

import fnmatch
import io
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from syncd.base.text import decode
from syncd.capture.trial import Stamp
from syncd.metrics.readers import limits
from syncd.metrics.readers.config import Config, flat_config
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import BrokenRecordError, parse_object, text
from syncd.status import State

_STATES: Mapping[str, State] = {
    "PENDING": "paused",
    "RUNNING": "running",
    "PAUSED": "paused",
    "TERMINATED": "finished",
    "ERROR": "failed",
}


class LastResult(NamedTuple):
    trial_id: str
    done: bool
    config: Config


def read_last_result(file: BinaryIO) -> LastResult | None:
    size = file.seek(0, io.SEEK_END)
    for span in (16 * 1024, 2**20, 2 * limits.RECORD_BYTES):
        file.seek(max(0, size - span))
        # The last line may be unfinished, and a few before it broken.
        for line in reversed(file.read(span).rsplit(b"\n", 20)[-20:]):
            row = _object_or_empty(decode(line))
            if isinstance(row.get("trial_id"), str):
                return LastResult(text(row["trial_id"]), row.get("done") is True, _config(row))
        if span >= size:
            break
    return None


def saved_state(experiment: Path, trial_id: str) -> State | None:
    """A trial's state in the newest `experiment_state-*.json` that is or once was whole."""
    try:
        for name in _state_files(experiment, Stamp.of(experiment.stat())):
            path = experiment / name
            states = cached_by_stat(path, Stamp.of(path.lstat()), _read_states)
            if states is not None:
                return states.get(trial_id)
    except OSError:
        pass  # The experiment is being moved or removed; the trial's own files still speak.
    return None


@lru_cache(maxsize=256)
def _state_files(experiment: Path, _stamp: Stamp) -> list[str]:
    """Newest first. Listed once for all the trials, and again when the directory changes."""
    return sorted(fnmatch.filter(os.listdir(experiment), "experiment_state-*.json"), reverse=True)


def _read_states(file: BinaryIO) -> dict[str, State]:
    if os.fstat(file.fileno()).st_size > limits.RAY_STATE_BYTES:
        raise ValueError(f"it is larger than {limits.RAY_STATE_BYTES // 2**20} MiB")
    try:
        # Not msgspec's decoder: Ray writes bare `Infinity` in its statistics.
        pairs = parse_object(decode(file.read(limits.RAY_STATE_BYTES)))["trial_data"]
        trials = [parse_object(pair[0]) for pair in pairs]
        return {t["trial_id"]: _STATES[t["status"]] for t in trials if t["status"] in _STATES}
    except (LookupError, TypeError) as error:
        raise ValueError("it is not the state of a Ray experiment") from error


def _object_or_empty(line: str) -> dict[str, Any]:
    try:
        return parse_object(line)
    except BrokenRecordError:
        return {}


def _config(row: Mapping[str, Any]) -> Config:
    try:
        return flat_config(row["config"]) if isinstance(row.get("config"), dict) else {}
    except BrokenRecordError:
        return {}
