"""A job of Ray Train whose storage is `local_first`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from syncd_ray import markers, summary
from syncd_ray.cluster.fallback import Fallback
from syncd_ray.cluster.place import Place
from syncd_ray.cluster.session import Session, share_grace
from syncd_ray.options import Options
from syncd_ray.private import CheckpointList
from syncd_ray.train.job import TrainJob

if TYPE_CHECKING:
    from syncd.status import Status


class ClusterJob(TrainJob):
    """The daemon has the rows; the session has the checkpoints and Train's list of them."""

    def __init__(self, options: Options, context: Any, place: Place) -> None:
        options = options.with_store(place.store)
        self._name_of_job = context.run_config.name
        self._session = Session(
            place,
            self._name_of_job,
            is_train=True,
            experiment=options.daemon.get("experiment"),
            spot=options.spot,
        )
        self._fallback: Fallback | None = None
        self._losses_seen = 0
        super().__init__(options, context)

    def open(self) -> None:
        super().open()
        self._session.start(self.daemon)

    def start(self) -> None:
        super().start()
        with self.guard("find the checkpoint that the workers start from"):
            if self._fallback and self._fallback.before_start():
                CheckpointList(self._checkpoints).save()

    def find_checkpoints(self, worker_group: Any) -> None:
        super().find_checkpoints(worker_group)
        if self._checkpoints and not self._fallback:
            self._fallback = Fallback(self._session, self._checkpoints, self._name_of_job, "")

    def poll(self) -> None:
        super().poll()
        if self._losses_seen != (losses := len(self._session.losses)):
            self._losses_seen = losses
            self._repair()

    def _choose_root(self) -> Path:
        return self._session.root.resolve()

    def _mark(self, checkpoint: Any, row: dict[str, Any]) -> None:
        self._session.seal(self._name(checkpoint), markers.encode(markers.Marker(row)))
        if self._fallback:
            self._fallback.note_latest()

    def _finish(self, grace: float | None) -> "Status":
        session, deadline = self._session, share_grace(self.daemon, grace)
        session.drain(deadline)
        if late := session.losses[self._losses_seen :]:
            self._repair()
            session.drain(deadline)
        problems = [*(f"{path} is lost" for path in late), *session.close(deadline)]
        status = super()._finish(grace)
        for problem in reversed(problems):
            status = summary.with_problem(status, problem)
        return status

    def _repair(self) -> None:
        with self.guard("take a lost checkpoint back from Ray"):
            if self._fallback and self._fallback.repair():
                CheckpointList(self._checkpoints).save()
