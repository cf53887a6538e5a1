"""What a trial's own files say about it, apart from its rows."""

import contextlib
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from syncd.base.redaction import redact_setting
from syncd.capture.joining import JoinedTrial
from syncd.capture.trial import Stamp, Trial
from syncd.metrics.readers import (
    huggingface,
    names,
    offline,
    offline_records,
    ray,
    ray_state,
    tensorboard,
)
from syncd.metrics.readers.config import Config, flat_config, read_json, read_yaml
from syncd.metrics.readers.protocol import Value
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import text
from syncd.status import State

# Where two files set the same key, the later in this list wins.
_CONFIG_FILES = (
    "config.json",
    "config.yml",
    "config.yaml",
    ".hydra/config.yaml",
    "args.json",
    "args.yaml",
    "hparams.yaml",
    "params.json",
)
_CONFIG_NAMES = frozenset(map(names.file_name, _CONFIG_FILES))
_FURTHER_NAMES = (
    "configuration.yml",
    "configuration.yaml",
    "opt.yml",
    "opt.yaml",
    "params.yml",
    "params.yaml",
    "args.yml",
    "hparams.yml",
    "hparams.json",
)
# Not config.json, which one folder away is mostly a model's or a tokenizer's.
_NEARBY_NAMES = ("config.yml", "config.yaml", *_FURTHER_NAMES)


@dataclass(frozen=True, slots=True)
class Description:
    config: dict[str, Value | None] = field(default_factory=dict)
    """Flat, with secrets masked."""

    trial_id: str | None = None
    """What the run is known by, if not by the trial's name. Ray's is unknown until a result."""

    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()

    state: State | None = None
    """None when the files do not say."""

    notes: str | None = None

    announced: State | None = None
    """What the trainer's own callback says, which outranks `state`."""


def describe(trial: Trial, chosen: str | None = None) -> Description:
    """Reads only files whose stamps changed. One that is torn counts as it last was when whole.

    `chosen` is the source of the trial's rows, once it has one.
    """
    if isinstance(trial, JoinedTrial):
        return _describe_joined(trial, chosen)
    return _with_offline_runs(_describe(trial), trial, chosen)


def _with_offline_runs(known: Description, trial: Trial, chosen: str | None) -> Description:
    logs = offline.OfflineReader().select(trial, sorted(filter(names.is_offline_log, trial.files)))
    runs = [
        run for p in logs if (run := offline_records.latest(trial.directory / p, trial.files[p]))
    ]
    if not runs or known.trial_id:
        return known
    config = {key: value for run in runs for key, value in run.config.items()} | known.config
    if chosen not in {None, "offline"}:  # a run that has begun on other logs keeps its labels
        return replace(known, config=config)
    first, code = runs[0], runs[-1].exit_code
    return Description(
        config,
        name=first.name or known.name,
        group=first.group or known.group,
        tags=first.tags or known.tags,
        notes=first.notes and redact_setting(first.notes),
        state=None if code is None else "failed" if code else "finished",
    )


def _describe(trial: Trial) -> Description:
    if told := ray.told(trial):
        return Description(
            told.config,
            told.trial_id,
            told.name,
            told.group,
            notes=told.notes,
            announced=told.state,
        )
    config: dict[str, Value | None] = {}
    for settings in _configs(trial):
        config.update(settings)
    if result := _last_ray_result(trial):
        return _describe_ray(trial, result, config or dict(result.config))
    states = [path for path in trial.files if names.file_name(path) == huggingface.STATE_FILE]
    newest = huggingface.newest(trial, states)
    tags = config.get("tags")
    further: dict[str, Value | None] = {}
    for settings in _further_configs(trial, has_config=bool(config)):
        further.update(settings)
    # The labels never come from those: one file may serve many trials, and runs keep their names.
    return Description(
        further | config,
        name=_label(config, "run_name"),
        group=_label(config, "run_group"),
        tags=re.findall(r'"([^"\\]+)"', tags) if isinstance(tags, str) else (),
        state="finished" if newest and newest[1].finished else None,
    )


def _describe_joined(trial: JoinedTrial, chosen: str | None) -> Description:
    """The labels are those of the first folder, whose run it is. The settings are the newest."""
    parts = [part for _, part in trial.parts()]
    whole = Trial(trial.name, trial.directory, trial.files, is_kept_above=trial.is_kept_above)
    described = [describe(each, chosen) for each in (whole, *parts)]
    first = described[1]
    return replace(
        first,
        config={key: value for each in described for key, value in each.config.items()},
        trial_id=trial.home,
        name=first.name or parts[0].name or parts[0].directory.name,
        state=described[-1].state,
    )


def _describe_ray(
    trial: Trial, result: ray_state.LastResult, config: dict[str, Value | None]
) -> Description:
    experiment = trial.directory.absolute().parent
    saved = ray_state.saved_state(experiment, result.trial_id)
    # Ray stages its logs in <experiment>/driver_artifacts.
    group = experiment.parent.name if experiment.name == "driver_artifacts" else experiment.name
    # The rest of Ray's directory name is the first hyperparameters, which may be secret or stale.
    stem, found, _ = trial.directory.name.partition(result.trial_id)
    return Description(
        config,
        trial_id=result.trial_id,
        name=text(stem + found) if found and not trial.named else None,
        group=text(group) or None,
        state="finished" if result.done and saved != "failed" else saved,
    )


def _last_ray_result(trial: Trial) -> ray_state.LastResult | None:
    for path in ray.RESULT_FILES:
        stamp = trial.files.get(path)
        if stamp and (
            result := cached_by_stat(trial.directory / path, stamp, ray_state.read_last_result)
        ):
            return result
    return None


def _configs(trial: Trial) -> Iterator[Config]:
    """The weakest first: event files, then config files, each from the oldest attempt on."""
    events = filter(tensorboard.TensorBoardReader().claims, trial.files)
    files = (path for path in trial.files if names.file_name(path) in _CONFIG_NAMES)
    # Ray's event files repeat params.json in another spelling.
    is_ray = "params.json" in trial.files and "result.json" in trial.files
    for path in () if is_ray else sorted(filter(_is_own, events), key=names.start_time):
        yield cached_by_stat(trial.directory / path, trial.files[path], _read_hparams) or {}
    for path in sorted(filter(_is_own, files), key=_precedence):
        yield _read_config(trial.directory / path, trial.files[path])


def _further_configs(trial: Trial, *, has_config: bool) -> list[Config]:
    """Files with rarer names. A trial without any takes those one folder below, else above."""
    nearby = sorted(
        (path for path in trial.files if names.file_name(path) in _NEARBY_NAMES),
        key=names.natural_order,
    )
    nearby = [p for p in nearby if not (names.is_in_checkpoint(p) or names.is_tracker_copy(p))]
    paths = [p for p in nearby if names.file_name(p) in _FURTHER_NAMES and not names.prefix(p)]
    if not (paths or has_config):
        paths = [path for path in nearby if path.count("/") == 1]
        if len({path.partition("/")[0] for path in paths}) != 1:  # of several, none is the trial's
            return list(_configs_above(trial))
    return [_read_config(trial.directory / path, trial.files[path]) for path in paths]


def _configs_above(trial: Trial) -> Iterator[Config]:
    if trial.named or not trial.name:  # what is above may be outside the root
        return
    for name in filter(trial.is_kept_above, _NEARBY_NAMES):
        path = trial.directory.parent / name
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.lstat()).st_mode):
                yield _read_config(path, Stamp.of(status))


def _read_config(path: Path, stamp: Stamp) -> Config:
    return cached_by_stat(path, stamp, read_json if path.suffix == ".json" else read_yaml) or {}


def _is_own(path: str) -> bool:
    """Whether a file describes the trial, and not a model, a data set or a copy in it."""
    if names.is_in_checkpoint(path) or names.is_tracker_copy(path):
        return False
    # Tokenizers, adapters and data sets have a config.json too.
    return not names.file_name(path).startswith("config.") or names.prefix(path) in {"", ".hydra/"}


def _precedence(path: str) -> tuple[int, list[str | int]]:
    kind = max(i for i, name in enumerate(_CONFIG_FILES) if f"/{path}".endswith(f"/{name}"))
    return kind, names.natural_order(path)


def _read_hparams(file: BinaryIO) -> Config | None:
    hparams = tensorboard.read_hparams(file)
    return flat_config(hparams) if hparams else None


def _label(config: Config, key: str) -> str | None:
    value = config.get(key)
    return value if isinstance(value, str) and value else None
