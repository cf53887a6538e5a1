"""A sweep whose storage is `local_first`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ray.tune.experiment import Trial

from syncd.base import Deadline
from syncd.errors import UsageError
from syncd_ray import markers, private
from syncd_ray.cluster.driver_state import driver_state_of
from syncd_ray.cluster.fallback import Fallback
from syncd_ray.cluster.place import Place
from syncd_ray.cluster.session import Session, share_grace
from syncd_ray.options import Options
from syncd_ray.tune import identity
from syncd_ray.tune.sweep import Sweep

if TYPE_CHECKING:
    from syncd.status import Status


class ClusterSweep(Sweep):
    """The daemon has the driver's own files and the rows; the session has the checkpoints."""

    def __init__(self, options: Options, trials: Sequence[Trial], place: Place) -> None:
        options = options.with_store(place.store)
        self._session = Session(
            place,
            trials[0].experiment_dir_name,
            is_train=False,
            experiment=options.daemon.get("experiment"),
            spot=options.spot,
        )
        self._fallbacks: dict[str, Fallback] = {}
        self._saving: dict[str, Trial] = {}
        self._losses_seen = 0
        self._controller = private.Controller.running()
        # The trials' working directories are on their own nodes.
        super().__init__(dataclasses.replace(options, working_dirs=False), trials)

    def open(self, surplus: Sequence[str]) -> None:
        self._session.start(self.daemon)
        try:
            super().open(surplus)
        except BaseException:
            self._session.close(Deadline(0))
            raise
        self._repair_all()

    def start(self, trial: Trial) -> None:
        with self.guard("find the checkpoint that a trial starts from"):
            if self._fallback(trial).before_start():
                trial.run_metadata.invalidate_cache()
        super().start(trial)

    def mark(self, trial: Trial, checkpoint: str) -> None:
        with self.guard("have a checkpoint uploaded"):
            marker = markers.encode(self._recorder(trial).marker)
            self._session.seal(f"{_directory_of(trial)}/{checkpoint}", marker)
            self._saving[trial.trial_id] = trial

    def fail(self, trial: Trial) -> None:
        with self.guard("remove half a checkpoint"):
            self._session.abandon(_directory_of(trial))
        super().fail(trial)

    def poll(self) -> None:
        super().poll()
        with self.guard("follow the checkpoints of a trial"):
            while self._saving:  # Ray lists a checkpoint only after its hook
                self._fallback(self._saving.popitem()[1]).note_latest()
        if self._losses_seen != (losses := len(self._session.losses)):
            self._losses_seen = losses
            self._repair_all()

    def hurry(self) -> None:
        super().hurry()
        self._session.hurry()

    def close(self) -> "Status":
        status = super().close()
        if status.is_safe:
            self._session.forget_local_files()
        return status

    def abandon(self) -> None:
        self._finish(self.daemon.settings.grace)
        super().abandon()

    def _choose_root(self, first: Trial, options: Options) -> Path:
        return self._session.root.resolve()

    def _finish(self, grace: float | None) -> list[str]:
        deadline = share_grace(self.daemon, grace)
        self._session.drain(deadline)
        late = self._session.losses[self._losses_seen :]
        self._repair_all()  # so that the results of `fit` name what exists
        return [*(f"{path} is lost" for path in late), *self._session.close(deadline)]

    def _repair_all(self) -> None:
        for trial in self._trials:
            with self.guard("take a lost checkpoint back from Ray"):
                if self._fallback(trial).repair():
                    self._controller.note_change(trial)

    def _fallback(self, trial: Trial) -> Fallback:
        if trial.trial_id not in self._fallbacks:
            manager = trial.run_metadata.checkpoint_manager
            fallback = Fallback(self._session, manager, str(trial), _directory_of(trial))
            self._fallbacks[trial.trial_id] = fallback
        return self._fallbacks[trial.trial_id]


def refuse_to_bury(place: Place, first: Trial) -> None:
    """For a new sweep. If it is refused, a later call in this process must not find its state."""
    try:
        identity.check_store(place.store, first.experiment_dir_name, ())
    except UsageError:
        first.storage.syncer.wait()
        driver = driver_state_of(place.store, first.experiment_dir_name)
        for name in ("tuner.pkl", *(path.name for path in Path(first.local_path).parent.iterdir())):
            driver.delete_state(name)
        raise


def _directory_of(trial: Trial) -> str:
    return Path(trial.path).name
