"""Brings restored trials from Ray's saved state up to what their storage has."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from pyarrow import fs
from ray.tune.experiment import Trial

from syncd_ray import markers, private
from syncd_ray.log import Once, log
from syncd_ray.plain import plain
from syncd_ray.tune import schedulers, states
from syncd_ray.tune.configs import leaves, overlaid

_CHECKPOINT = "checkpoint_"


def catch_up(trials: Sequence[Trial]) -> list[str]:
    """Call before any trial has an actor. It changes no file in the storage.

    Returns the paths of the checkpoints that Ray would have deleted by now, for `num_to_keep`.
    """
    once, surplus = Once(), []
    begun = [trial for trial in trials if trial.relative_logdir]
    with once.guard("go on from where the earlier driver was"):
        controller = private.Controller.running()
        with once.guard("give the trials the hyperparameters that they had"):
            if begun and controller.resets_configs:
                _restore_configs(begun)
        stocks = []
        for trial in begun:
            # Ray would send the trial's artifacts to where the sweep was before a takeover.
            trial.storage.syncer.storage_filesystem = trial.storage.storage_filesystem
            with once.guard("look for a trial's newest checkpoint"):
                stocks.append(_Stock(trial))
        needed = {stock.donors for stock in stocks if not stock.paths}  # it has no other
        surplus = [path for stock in stocks for path in stock.surplus if path not in needed]
        held = {path for stock in stocks for path in stock.paths} - {*surplus}
        for stock in stocks:
            stock.hand_to_ray(controller, held)
        with once.guard("tell the scheduler what it had learnt"):
            schedulers.remind(controller, begun)
    return surplus


def _restore_configs(trials: Sequence[Trial]) -> None:
    """If `param_space` has objects, Ray resolves each config anew, and so undoes all mutations."""
    storage = trials[0].storage
    state = states.read_newest(storage.storage_filesystem, storage.experiment_fs_path)
    configs = dict(private.configs_in(json.loads(state)))
    for trial in trials:
        trial.set_config(overlaid(trial.config, leaves(plain(configs.get(trial.trial_id, {})))))


class _Stock:
    """A trial's own checkpoints: those that Ray knows of and still exist, and later ones."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._listed = private.CheckpointList(trial.run_metadata.checkpoint_manager)
        filesystem = trial.storage.storage_filesystem
        entries = filesystem.get_file_info(fs.FileSelector(trial.path, allow_not_found=True))
        names = (entry.base_name for entry in entries if entry.type == fs.FileType.Directory)
        known = {_name_of(result): result for result in self._listed.results}
        self._news: dict[str, markers.Marker] = {}
        self._results = []
        for name in sorted(filter(_is_checkpoint, names), key=_number_of):
            path = f"{trial.path}/{name}"
            if name in known:
                self._results.append(known[name])
            elif marker := markers.read(filesystem, path):
                self._news[name] = marker
                self._results.append(private.checkpoint_result(filesystem, path, {**marker.result}))
        self._is_as_listed = not self._news and len(self._results) == len(known)
        self._kept = self._results if self._is_as_listed else self._listed.to_keep(self._results)
        self.donors = _donors_checkpoint(trial, self._listed.latest)
        self.paths = [result.checkpoint.path for result in self._results]
        self.surplus = [r.checkpoint.path for r in self._results if r not in self._kept]

    def hand_to_ray(self, controller: private.Controller, held: set[str]) -> None:
        """`held` are the paths of all checkpoints in the sweep that will stay."""
        trial, listed = self._trial, self._listed
        newest = self._results[-1] if self._results else None
        news = self._news.get(_name_of(newest)) if newest else None
        if newest and not self._is_as_listed:
            listed.results = self._kept
            storage, number = trial.storage, _number_of(_name_of(newest))
            storage.current_checkpoint_index = max(storage.current_checkpoint_index, number)
        trial.invalidate_json_state()
        trial.run_metadata.invalidate_cache()
        has_moved_on = news and news.time > trial.run_metadata.last_result_time
        if self.donors in held and not has_moved_on:
            listed.latest.checkpoint.path = self.donors
            return
        if not newest:
            return
        listed.latest = newest
        if news and trial.status == Trial.PENDING:
            trial.set_config(overlaid(trial.config, news.mutated))
            newest.metrics["config"] = trial.config
            trial.update_last_result({**newest.metrics})
            if news.result.get("done"):
                controller.finish(trial)
            else:
                name = _name_of(newest)
                log.info("syncd: %s goes on from %s, which is newer than Ray's state", trial, name)


def _donors_checkpoint(trial: Trial, latest: Any) -> str | None:
    """Where it is now, if Ray has the trial start from one. Ray mends no such path."""
    if latest is None:
        return None
    own = PurePosixPath(trial.path)
    here = own.parent.joinpath(*PurePosixPath(latest.checkpoint.path).parts[-2:])
    return None if here.parent == own else str(here)


def _name_of(result: Any) -> str:
    return PurePosixPath(result.checkpoint.path).name


def _is_checkpoint(name: str) -> bool:
    return name.startswith(_CHECKPOINT) and name.removeprefix(_CHECKPOINT).isdecimal()


def _number_of(name: str) -> int:
    return int(name.removeprefix(_CHECKPOINT))
