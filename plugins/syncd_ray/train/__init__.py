"""The callback for Ray Train, whose job is one trial."""

import os
from collections.abc import Sequence
from typing import Any

import ray

from syncd.errors import UsageError
from syncd.metrics import State
from syncd_ray import private
from syncd_ray.cluster.filesystem import place_of
from syncd_ray.cluster.job import ClusterJob
from syncd_ray.options import Options
from syncd_ray.train.job import TrainJob

_OLDEST_RAY = (2, 50)
_IS_SUPPORTED = tuple(map(int, ray.__version__.split(".")[:2])) >= _OLDEST_RAY

_ENDS: dict[str, State] = {
    "FinishedState": "finished",
    "ErroredState": "failed",
    "AbortedState": "paused",
}


# Not a `UserCallback`, which is told of neither a job's start nor its end.
class SyncdTrainCallback(*private.train_hooks() if _IS_SUPPORTED else ()):  # type: ignore[misc]
    """Sends rank 0's metrics to one run in each of `track`, and snapshots the job to `to`.

    They default to `SYNCD_TO` and `SYNCD_TRACK`; with `local_first`, the store is that one's.
    Further arguments are options of `syncd watch`. A wrong one ends the job before it trains.
    """

    def __init__(
        self,
        to: str | os.PathLike[str] | None = None,
        track: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if not _IS_SUPPORTED:
            needed = ".".join(map(str, _OLDEST_RAY))
            raise UsageError(
                f"SyncdTrainCallback needs Ray {needed} or newer, and this is {ray.__version__}",
                f"run `pip install 'ray[train]>={needed}'`",
            )
        self._options = Options.of(to, track, daemon=options)
        self._options.check()
        self._job: TrainJob | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Ray sends the run's config, and with it the callback, to every worker."""
        return {**vars(self), "_job": None}

    def after_controller_start(self, train_run_context: Any) -> None:
        options, context = self._options, train_run_context
        place = place_of(context.run_config.storage_filesystem)
        job = ClusterJob(options, context, place) if place else TrainJob(options, context)
        job.open()
        self._job = job

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        if self._job:
            self._job.start()
        return {}

    def after_worker_group_start(self, worker_group: Any) -> None:
        if self._job:
            self._job.find_checkpoints(worker_group)

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        if self._job:
            self._job.poll()

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        if self._job:
            self._job.add_report(metrics[0], training_report.checkpoint)

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if self._job and (end := _ENDS.get(type(current_state).__name__)):
            job, self._job = self._job, None
            job.close(end)
