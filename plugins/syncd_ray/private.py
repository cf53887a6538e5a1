"""Every private name of Ray that syncd uses. Look here first when a new Ray breaks something.

Each is imported only when it is needed, and the plain callback for Tune needs none.
"""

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
