"""Every private name of Ray that syncd uses. Look here first when a new Ray breaks something.

Each is imported only when it is needed.
"""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Self


def train_hooks() -> tuple[type, ...]:
    """The base classes of a callback that is told of a job's start, reports and end."""
    from ray.train.v2._internal.execution import callback

    return callback.ControllerCallback, callback.WorkerGroupCallback, callback.ReportCallback


def checkpoint_manager_of(worker_group: Any) -> Any:
    """No hook of Train is handed it, but it is one of the group's callbacks."""
    return next(c for c in worker_group._callbacks if hasattr(c, "register_checkpoint"))


def available_resources() -> dict[str, dict[str, float]]:
    """By the id of each node."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def draining_nodes() -> set[str]:
    """The ids of those that Ray has been told are about to go."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def is_rays_handler(handler: Any) -> bool:
    """Whether `ray.init` has set this handler of a signal."""
    return getattr(handler, "__module__", None) == "ray._private.worker"


def is_tunes_loop(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "ray.tune.tune"


def experiment_name_in(trial_state: dict[str, Any]) -> str | None:
    """From a trial in Tune's state file. None if another Ray or another script pickled it."""
    from ray import cloudpickle

    try:
        storage = cloudpickle.loads(bytes.fromhex(trial_state["storage"]["value"]))
        return str(storage.experiment_dir_name)
    except Exception:  # noqa: BLE001 - unpickling can raise anything
        return None


def configs_in(state: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of the trials in Tune's state file, each with its id."""
    from ray.tune.experiment import Trial

    for trial_state, _ in state["trial_data"]:
        trial = Trial.from_json_state(trial_state, stub=True)
        yield trial.trial_id, trial.config


def call_in_actor(trial: Any, function: Callable[[Any], Any]) -> Any:
    """A reference to what the function makes of the trainable. None if the trial has no actor."""
    actor = trial.temporary_state.ray_actor
    return actor.__ray_call__.remote(function) if actor else None


def watch_saves(trial: Any, on_save: Callable[[Any], None]) -> None:
    """`on_save` gets a reference to each save's result, which Tune drops if it stops the trial."""

    class Watched(type(trial.temporary_state)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "saving_to" and value:
                on_save(value.future)

    trial.temporary_state.__class__ = Watched


def checkpoint_result(filesystem: Any, path: str, metrics: dict[str, Any]) -> Any:
    """For a `CheckpointList` of Tune."""
    from ray import train, tune
    from ray.train._internal.session import _TrainingResult

    checkpoint = getattr(tune, "Checkpoint", None) or train.Checkpoint  # its home before Ray 2.43
    return _TrainingResult(checkpoint(path, filesystem), metrics)


def keys_read_by(scheduler: Any) -> tuple[str, str]:
    """Of a result: its time and its score."""
    return scheduler._time_attr, scheduler._metric


def replace_stopper(state: dict[str, Any], stoppers: list[Any], *, has_a_budget: bool) -> None:
    """In Tune's state file, whose stopper counts and not the `Tuner`'s. The time spent stays."""
    from ray import cloudpickle
    from ray.tune.stopper import CombinedStopper, NoopStopper

    pickled = state["runner_data"]["_stopper"]
    if has_a_budget:
        old = cloudpickle.loads(bytes.fromhex(pickled["value"]))
        stoppers = [*stoppers, old._stoppers[-1] if isinstance(old, CombinedStopper) else old]
    pickled["value"] = cloudpickle.dumps(CombinedStopper(NoopStopper(), *stoppers)).hex()


class TunerParts:
    """What a `Tuner` was made with."""

    def __init__(self, tuner: Any) -> None:
        self._inner = tuner._local_tuner
        self.run_config = self._inner.get_run_config()
        self.tune_config = self._inner._tune_config

    @staticmethod
    def is_here(tuner: Any) -> bool:
        """Not so with Ray Client."""
        return getattr(tuner, "_local_tuner", None) is not None

    def pickled(self) -> bytes:
        """As in `tuner.pkl`."""
        from ray import cloudpickle

        return bytes(cloudpickle.dumps(self._inner.__getstate__()))


class Controller:
    """Tune's loop."""

    def __init__(self, controller: Any) -> None:
        self._controller = controller

    @classmethod
    def running(cls) -> Self:
        """No hook is handed it, but it calls them all."""
        from ray.tune.execution.tune_controller import TuneController

        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        callers = (frame.f_locals.get("self") for frame in frames)
        return cls(next(each for each in callers if isinstance(each, TuneController)))

    @property
    def name(self) -> str:
        """Of the experiment."""
        return str(self._controller.experiment_path).rstrip("/").rpartition("/")[2]

    @property
    def scheduler(self) -> Any:
        scheduler = self._controller.scheduler_alg
        return getattr(scheduler, "_base_scheduler", scheduler)  # of one that changes resources

    @property
    def has_more_trials(self) -> bool:
        return not self._controller.search_alg.is_finished()

    @property
    def resets_configs(self) -> bool:
        return bool(self._controller._placeholder_resolvers)

    def has_saved(self, trial: Any) -> bool:
        return trial.trial_id in self._controller._trial_metadata

    def save(self, *, wait: bool) -> None:
        """With `wait`, until the state is copied to the storage."""
        self._controller.checkpoint(force=True, wait=wait)

    def note_change(self, trial: Any) -> None:
        """Or the next state would have the trial as it was."""
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)

    def forget_decision(self, trial: Any) -> None:
        """Tune notes "stop" if it pauses a trial that is saving, and obeys that after a restart."""
        self._controller._cached_trial_decisions.pop(trial.trial_id, None)

    def wait_for_copy(self) -> None:
        """Ray copies its logs in the background, and each is empty for a moment."""
        self._controller._storage.syncer.wait()

    def pause(self, trial: Any) -> None:
        """This and `finish` are for a trial that has no actor."""
        self._controller._set_trial_status(trial, trial.PAUSED)

    def finish(self, trial: Any) -> None:
        from ray.tune.utils import flatten_dict

        result = flatten_dict(trial.last_result)
        self._controller.search_alg.on_trial_complete(trial.trial_id, result=result)
        self._controller._set_trial_status(trial, trial.TERMINATED)
        self._controller._live_trials.discard(trial)


class Pbt:
    """The settings and the notes of a `PopulationBasedTraining`, or of a `PB2`."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.time_key, self.metric = keys_read_by(scheduler)
        self.sign: float = scheduler._metric_op
        self.interval: float = scheduler._perturbation_interval
        self.burn_in: float = scheduler._burn_in_period
        self.is_synchronous: bool = scheduler._synch
        self.modelled: list[str] = [*getattr(scheduler, "_hyperparam_bounds_flat", ())]
        """The hyperparameters that PB2 fits its model to."""

    def set_trial(self, trial: Any, time: float, score: float, saved: Any) -> None:
        """`saved` is the result with the checkpoint that a clone of it would get, if it has one."""
        state = self._scheduler._trial_state[trial]
        state.orig_tag = state.orig_tag.partition("@perturbed")[0]
        state.last_perturbation_time = state.last_train_time = time
        state.last_score = score
        if saved:
            state.last_checkpoint, state.last_result = saved.checkpoint, saved.metrics

    def set_data(self, points: Sequence[tuple[Any, ...]]) -> None:
        """Each is a trial's name, a time, the values of `modelled`, and a score."""
        if points:
            import pandas as pd  # type: ignore[import-untyped]

            columns = ["Trial", "Time", *self.modelled, "Reward"]
            self._scheduler.data = pd.DataFrame(points, columns=columns)

    def meet_after(self, time: float) -> float:
        """Returns when the trials of a synchronous one are next compared."""
        meeting = max(time + self.interval, self.burn_in)
        self._scheduler._next_perturbation_sync = meeting
        return meeting


class KeyValues:
    """One namespace of the key-value store on Ray's head."""

    def __init__(self, namespace: str) -> None:
        from ray.experimental import internal_kv

        self._kv = internal_kv
        self._namespace = namespace

    def keys(self, prefix: str) -> list[str]:
        found = self._kv._internal_kv_list(prefix, namespace=self._namespace)
        return [key.decode() for key in found]

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._kv._internal_kv_get(key, namespace=self._namespace)
        return value

    def put(self, key: str, value: bytes) -> None:
        self._kv._internal_kv_put(key, value, namespace=self._namespace)

    def delete(self, key: str, *, is_prefix: bool = False) -> None:
        self._kv._internal_kv_del(key, del_by_prefix=is_prefix, namespace=self._namespace)


class CheckpointList:
    """The checkpoints that a manager of Tune or Train counts on. Ray cannot take one back.

    A result is Ray's pair of a checkpoint and its metrics.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @property
    def results(self) -> list[Any]:
        return list(self._manager._checkpoint_results)

    @results.setter
    def results(self, results: list[Any]) -> None:
        self._manager._checkpoint_results = results

    @property
    def latest(self) -> Any:
        return self._manager.latest_checkpoint_result

    @latest.setter
    def latest(self, result: Any) -> None:
        self._manager._latest_checkpoint_result = result

    def to_keep(self, results: Sequence[Any]) -> list[Any]:
        """For Tune: what it would list after these, in this order. Nothing is deleted."""
        config = copy.copy(self._manager.checkpoint_config)
        most, config.num_to_keep = config.num_to_keep or len(results), None
        ranking = type(self._manager)(config)
        for result in results:
            ranking.register_checkpoint(result)
        by_path = {result.checkpoint.path: result for result in results}
        ranked = [by_path[result.checkpoint.path] for result in ranking._checkpoint_results]
        return [each for each in ranked if each in ranked[-most:] or each is results[-1]]

    def save(self) -> None:
        """For Train, which refuses to resume from a list that names a missing checkpoint."""
        manager, listed = self._manager, [result.checkpoint for result in self.results]
        for checkpoint in listed:  # Train has forgotten the place of one that it had rotated away
            manager._checkpoint_to_report_index.setdefault(checkpoint, 0)
        for checkpoint in manager._pending_training_results.keys() - listed:
            del manager._pending_training_results[checkpoint]
        manager._write_state_to_storage()
