"""The results of Ray Tune and RLlib."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from syncd.capture.trial import Trial
from syncd.metrics.readers import limits, names, sampling
from syncd.metrics.readers.config import flat_config
from syncd.metrics.readers.jsonl import JsonLinesReader
from syncd.metrics.readers.lines import Place
from syncd.metrics.readers.protocol import Record, Value
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import as_time, flatten, make_record, parse_object
from syncd.status import State

log = logging.getLogger(__name__)

RESULT_FILES = ("syncd-results.jsonl", "result.json")
"""The best first: Ray loses rows from its own file when a trial restarts, the callback does not."""

_TRIAL_FILE = "syncd-trial.json"
_STEP_KEY = "training_iteration"
_SECONDS_TO_COPY = 0.5
_BOOKKEEPING = frozenset(
    {
        "checkpoint_dir_name",
        "config",
        "date",
        "done",
        "experiment_id",
        "experiment_tag",
        "hostname",
        "iterations_since_restore",
        "node_ip",
        "pid",
        "should_checkpoint",
        "time_since_restore",
        "timestamp",
        "timesteps_since_restore",
        "trial_id",
        "warmup_time",
    }
)


class Told(msgspec.Struct, frozen=True):
    """What the callback says of a trial. It knows better than any of Ray's files."""

    trial_id: str
    name: str
    state: State
    group: str | None = None
    notes: str | None = None
    config: dict[str, Any] = {}


def told(trial: Trial) -> Told | None:
    stamp = trial.files.get(_TRIAL_FILE)
    return cached_by_stat(trial.directory / _TRIAL_FILE, stamp, _read_told) if stamp else None


class _Place(Place):
    first: dict[str, bool | int | float] | None = None
    """The numbers in the first row's config."""

    changed: set[str] = set()  # noqa: RUF012 - msgspec copies it


class RayReader(JsonLinesReader):
    rank = 10
    place_type = _Place

    def claims(self, path: str) -> bool:
        return names.file_name(path) in RESULT_FILES

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        best: dict[str, str] = {}
        for path in sorted(paths, key=lambda path: RESULT_FILES.index(names.file_name(path))):
            folder = path.removesuffix(names.file_name(path))
            # Ray's empty file counts, or its event file would be chosen before the first result.
            if not names.is_in_checkpoint(path) and (
                path.endswith(RESULT_FILES[0])
                or (trial.files[path].size == 0 and f"{folder}params.json" in trial.files)
                or cached_by_stat(trial.directory / path, trial.files[path], _is_log)
            ):
                best.setdefault(folder, path)
        for folder, path in best.items():
            if _was_emptied(trial, folder, path):
                _report_emptied(trial.directory / path)
        return list(best.values())

    def record(self, row: dict[str, Any], place: Place, step_key: str | None) -> Record:
        metrics = flatten({key: value for key, value in row.items() if key not in _BOOKKEEPING})
        # Ray's encoder turns some NumPy NaNs into this string.
        values = {key: math.nan if value == "null" else value for key, value in metrics.items()}
        assert isinstance(place, _Place)
        values |= _changed_settings(row.get("config"), place)
        first_start = place.step_key is None and row.get(_STEP_KEY, 1) == 1
        restarted = row.get("iterations_since_restore") == 1 and not first_start
        place.step_key = _STEP_KEY
        record = make_record(values, step_key or _STEP_KEY, restarted=restarted)
        return dataclasses.replace(record, time=as_time(row.get("timestamp")))


def _was_emptied(trial: Trial, folder: str, path: str) -> bool:
    """Whether Ray's other log shows that an empty `result.json` once had rows."""
    table = trial.files.get(f"{folder}progress.csv")
    if trial.files[path].size or path.endswith(RESULT_FILES[0]) or not (table and table.size):
        return False
    try:
        now = (trial.directory / path).stat()
    except OSError:
        return False
    # Each of Ray's copies empties it for a moment.
    return not now.st_size and time.time() - now.st_mtime > _SECONDS_TO_COPY


@functools.cache  # so that it is said once
def _report_emptied(path: Path) -> None:
    log.warning(
        "Ray has emptied %s, so the trial's rows are only in progress.csv and reach no run; "
        "syncd_ray.SyncdCallback keeps every row",
        path,
    )


def _changed_settings(config: object, place: _Place) -> dict[str, Value]:
    """A hyperparameter becomes a curve from the row on in which a scheduler has changed it."""
    settings = flatten(config) if isinstance(config, dict) else {}
    numbers = {key: value for key, value in settings.items() if not isinstance(value, str)}
    if place.first is None:
        place.first = {key: value for key, value in numbers.items() if not math.isnan(value)}
    place.changed.update(k for k, v in place.first.items() if numbers.get(k, v) != v)
    return {f"config/{key}": numbers[key] for key in sorted(place.changed & numbers.keys())}


def _read_told(file: BinaryIO) -> Told:
    fields = parse_object(file.read(limits.RECORD_BYTES).decode())
    said = msgspec.convert(fields, Told)
    return msgspec.structs.replace(said, config=dict(flat_config(said.config)))


def _is_log(file: BinaryIO) -> bool | None:
    """Many programs write a `result.json`; only Ray's has this step."""
    return any(r.step is not None for r in sampling.first_records(RayReader(), file)) or None
