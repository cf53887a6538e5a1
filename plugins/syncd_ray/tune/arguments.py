"""Gives a restored sweep the script's callbacks and `stop`, and names what it cannot take."""

import copy
import fnmatch
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray import cloudpickle, tune
from ray.tune.experiment import Trial
from ray.tune.stopper import FunctionStopper

from syncd.store import TEMPORARY_PREFIX
from syncd_ray import private
from syncd_ray.log import log
from syncd_ray.tune.comparing import describe, differences
from syncd_ray.tune.states import STATE_FILES

_CALLBACK_STATES = "callback-states-*.pkl"
_SPACE = "_syncd_param_space"
_FIXED_IN_RUN_CONFIG = ("checkpoint_config", "failure_config", "sync_config", "log_to_file")


def remembering(run_config: Any, param_space: Any) -> Any:
    """A copy that takes a description of `param_space` into `tuner.pkl`, which has only keys."""
    run_config = copy.copy(run_config)
    setattr(run_config, _SPACE, _describe_space(param_space))
    return run_config


class Restored:
    """A restored `Tuner` and its files, before `fit`. An argument that is None stays as it was."""

    def __init__(self, tuner: Any, filesystem: Any, path: str) -> None:
        self._tuner = private.TunerParts(tuner)
        self._filesystem, self._path = filesystem, path

    def take(self, run_config: Any, tune_config: Any, param_space: Any) -> None:
        if ignored := list(self._ignored(run_config, tune_config, param_space)):
            log.warning(
                "syncd: a sweep that has begun cannot change %s, and goes on with what it had; "
                "to use the script's, start a sweep with another name and store",
                ", ".join(ignored),
            )
        config = self._tuner.run_config
        config.verbose, config.progress_reporter = run_config.verbose, run_config.progress_reporter
        if run_config.stop is not None:
            self._change_stop(config.stop, run_config.stop)
            config.stop = run_config.stop
        if run_config.callbacks is not None:
            self._move_states(config.callbacks or (), run_config.callbacks)
            config.callbacks = list(run_config.callbacks)
        try:
            self._write("tuner.pkl", self._tuner.pickled())  # the next driver compares with these
        except OSError as error:  # the script may only want to read the results
            log.warning("syncd: cannot write %s/tuner.pkl: %s", self._path, error)
        config.callbacks = [*(config.callbacks or ()), _Criteria(config.stop)]

    def _ignored(self, run_config: Any, tune_config: Any, param_space: Any) -> Iterator[str]:
        old = self._tuner.run_config
        for name in _FIXED_IN_RUN_CONFIG:
            was, now = (_describe_fields(getattr(each, name)) for each in (old, run_config))
            yield from differences(f"run_config.{name}", was, now)
        if tune_config is not None:
            was, now = map(_describe_fields, (self._tuner.tune_config, tune_config))
            yield from differences("tune_config", was, now)
        if param_space is not None and (was := getattr(old, _SPACE, None)):
            yield from differences("param_space", was, _describe_space(param_space))

    def _change_stop(self, old: Any, new: Any) -> None:
        are_limits = all(isinstance(stop, Mapping | None) for stop in (old, new))
        # A `Stopper` that is the same keeps what it has counted. A function has counted nothing.
        is_same = describe(old) == describe(new) and not _has_code(new)
        if is_same or not (name := self._newest(STATE_FILES)):
            return
        state = json.loads(self._read(name))
        if not are_limits:
            has_a_budget = bool(self._tuner.tune_config.time_budget_s)
            private.replace_stopper(state, _stoppers_of(new), has_a_budget=has_a_budget)
            self._write(name, json.dumps(state).encode())
        ended = sum(json.loads(t)["status"] == Trial.TERMINATED for t, _ in state["trial_data"])
        if ended and describe(old) != describe(new):
            log.warning(
                "syncd: the new run_config.stop does not count for trials that have ended (%d of "
                "%d), since Ray starts none of them again",
                ended,
                len(state["trial_data"]),
            )

    def _move_states(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        """Ray hands out the callbacks' states by position, and its own callbacks come last."""
        was, now = ([type(each).__qualname__ for each in side] for side in (old, new))
        if was == now or not (name := self._newest(_CALLBACK_STATES)):
            return
        states = cloudpickle.loads(self._read(name))
        left = [(kind, states.get(at)) for at, kind in enumerate(was)]
        moved: dict[int, Any] = {0: None}  # Ray refuses an empty one
        for at, kind in enumerate(now):
            if found := [place for place, (other, _) in enumerate(left) if other == kind]:
                moved[at] = left.pop(found[0])[1]
        self._write(name, cloudpickle.dumps(moved))

    def _newest(self, pattern: str) -> str | None:
        entries = self._filesystem.get_file_info(fs.FileSelector(self._path))
        return max(fnmatch.filter((entry.base_name for entry in entries), pattern), default=None)

    def _read(self, name: str) -> bytes:
        with self._filesystem.open_input_stream(f"{self._path}/{name}") as file:
            return bytes(file.read())

    def _write(self, name: str, content: bytes) -> None:
        if isinstance(self._filesystem, fs.LocalFileSystem):
            (partial := Path(self._path, TEMPORARY_PREFIX + name)).write_bytes(content)
            partial.replace(partial.with_name(name))
        else:
            with self._filesystem.open_output_stream(f"{self._path}/{name}") as file:
                file.write(content)


class _Criteria(tune.Callback):  # type: ignore[misc]
    """Each trial has the first driver's limits, also one that the search is yet to make."""

    def __init__(self, stop: Any) -> None:
        self._limits = dict(stop) if isinstance(stop, Mapping) else {}

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        trial.stopping_criterion = self._limits
        trial.invalidate_json_state()


def _has_code(stop: Any) -> bool:
    return callable(stop) and not isinstance(stop, tune.Stopper)


def _stoppers_of(stop: Any) -> list[Any]:
    if isinstance(stop, Mapping):
        return []
    if isinstance(stop, list):
        return stop
    return [FunctionStopper(stop) if _has_code(stop) else stop]


def _describe_fields(config: Any) -> Any:
    return describe(getattr(config, "__dict__", config))


def _describe_space(param_space: Any) -> Any:
    return describe(param_space.to_dict() if hasattr(param_space, "to_dict") else param_space or {})
