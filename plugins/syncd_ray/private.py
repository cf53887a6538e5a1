"""Every private name of Ray that syncd uses. Look here first when a new Ray breaks something.

Each is imported only when it is needed.
"""

from types import FrameType
from typing import Any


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

    def save(self) -> None:
        """For Train, which refuses to resume from a list that names a missing checkpoint."""
        manager, listed = self._manager, [result.checkpoint for result in self.results]
        for checkpoint in listed:  # Train has forgotten the place of one that it had rotated away
            manager._checkpoint_to_report_index.setdefault(checkpoint, 0)
        for checkpoint in manager._pending_training_results.keys() - listed:
            del manager._pending_training_results[checkpoint]
        manager._write_state_to_storage()
