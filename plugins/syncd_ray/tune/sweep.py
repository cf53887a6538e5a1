"""One run of Tune's loop, with its daemon."""

import contextlib
import glob
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyarrow import fs
from ray.tune.experiment import Trial

import syncd
from syncd.base import Deadline
from syncd.capture import COMPLETE_MARKER
from syncd.errors import UsageError
from syncd.metrics import State
from syncd_ray import private, summary
from syncd_ray.files import RESULTS, TRIAL
from syncd_ray.log import Once, log
from syncd_ray.options import Options, as_texts
from syncd_ray.tune import earlier, moving, states
from syncd_ray.tune.recorder import Recorder
from syncd_ray.tune.working_dirs import WorkingDirs

if TYPE_CHECKING:
    from syncd.status import Status

_STATES: Mapping[str, State] = {
    Trial.PENDING: "paused",
    Trial.RUNNING: "running",
    Trial.PAUSED: "paused",
    Trial.TERMINATED: "finished",
    Trial.ERROR: "failed",
}
_ENDS = ("finished", "failed")
_ENOUGH_TO_KEEP = 5
_SECONDS_FOR_THE_FIRST_STATE = 5.0
_SECONDS_TO_RETIRE_STATES = 10.0


class Sweep:
    """Only the constructor and `open` raise. After them, no failure of syncd reaches Tune."""

    def __init__(self, options: Options, trials: Sequence[Trial]) -> None:
        """`trials` is Tune's own list, which has at least one trial by now."""
        first = trials[0]
        self.is_local = isinstance(first.storage.storage_filesystem, fs.LocalFileSystem)
        self.root = self._choose_root(first, options)
        self.root.mkdir(parents=True, exist_ok=True)
        self._options = options
        self._trials = trials
        self._once = Once()
        self._recorders: dict[str, Recorder] = {}
        self._watched: dict[str, Recorder] = {}
        self._announced: set[str] = set()
        self._marked: dict[str, str] = {}
        self._working_dirs: WorkingDirs | None = None
        self._retirement: states.Retirement | None = None
        self._forgotten = earlier.Forgotten(self.root, trials)
        self.daemon = syncd.DaemonProcess(self.root, **self._daemon_options(first))

    def open(self) -> None:
        storage, options = self._trials[0].storage, self._options
        if options.to and options.working_dirs and not storage.sync_config.sync_artifacts:
            with self.guard("take in the working directories"):
                working_dirs = WorkingDirs(self.root, Path(storage.trial_working_directory).parent)
                working_dirs.open()
                self._working_dirs = working_dirs
        for trial in self._trials:
            with self.guard("take up a restored trial"):
                self._take_up(trial)
        with self.guard("end the runs of trials that Ray has forgotten"):
            self._forgotten.end_the_gone()
        if options.to and self.is_local:
            self._wait_for_rays_state()
        try:
            self.daemon.start()
        except BaseException:
            self._close_working_dirs()
            raise
        if options.to and self._watched:
            self.daemon.begin_attempt(self.root)  # Ray's state is this driver's from now on
        for recorder in self._watched.values():
            self.daemon.begin_attempt(recorder.directory)
        if options.to and self.is_local:
            self._retirement = states.Retirement(self.root, self._trials, options.to)

    def start(self, trial: Trial) -> None:
        with self.guard("record the start of a trial"):
            donor = self._donor(trial)
            if donor:
                self._warn_of_rotation(trial)
            self._recorder(trial).start(donor)
            if trial.trial_id not in self._announced:
                # The files say the rest. This has the daemon pause the run if the driver is killed.
                self._announced.add(trial.trial_id)
                self.daemon.announce(self._directory(trial), "running")
        with self.guard("take in a working directory"):
            if self._working_dirs and not self._working_dirs.adopt(Path(trial.path).name):
                self._once.warn(
                    "working directories on other nodes are not in the snapshots; "
                    "SyncConfig(sync_artifacts=True) has Ray copy them to storage_path"
                )

    def add_result(self, trial: Trial, result: Mapping[str, Any]) -> None:
        with self.guard("write a result"):
            self._recorder(trial).add(result)
        # A function's checkpoint is whole by now, and after an exploit no other hook tells of it.
        self._marked.pop(trial.trial_id, None)
        if name := result.get("checkpoint_dir_name"):
            self.mark(trial, name)

    def mark(self, trial: Trial, checkpoint: str) -> None:
        """Say that a checkpoint is whole. Ray uses names again, so an old marker is renewed."""
        if self.is_local and self._marked.get(trial.trial_id) != checkpoint:
            with self.guard("mark a checkpoint as whole"):
                (self._directory(trial) / checkpoint / COMPLETE_MARKER).touch()
                self._marked[trial.trial_id] = checkpoint

    def fail(self, trial: Trial) -> None:
        """It gets a run even if it never started."""
        with self.guard("record the failure of a trial"):
            self._recorder(trial).set_state("failed")

    def poll(self) -> None:
        """Ray has no hook for a pause, nor for the end of a trial that the sweep's stopper ends."""
        for trial_id, recorder in list(self._watched.items()):
            state = _STATES[recorder.trial.status]
            if state != recorder.facts.state or state in _ENDS or not recorder.is_current:
                with self.guard("record the state of a trial"):
                    recorder.set_state(state)
                    if state in _ENDS:
                        recorder.catch_up()
                        del self._watched[trial_id]

    def close(self) -> "Status":
        """Ray calls every trial terminated by now, so the last `poll` is what counts."""
        unfinished = [r for r in self._watched.values() if r.facts.state not in _ENDS]
        for recorder in self._watched.values():
            with self.guard("record the state of a trial"):
                recorder.set_state("paused" if recorder in unfinished else recorder.facts.state)
                recorder.catch_up()
        self._close_working_dirs()
        grace = self.daemon.settings.grace if unfinished else self._options.upload_timeout
        log.info("syncd: making the last pass")
        grace = self._retire_states(grace)
        problems = self._finish(grace)
        if lost := sum(r.results.lost + r.results.unwritten for r in self._recorders.values()):
            problems.append(f"{lost} results could not be written to disk")
        status = self.daemon.stop(grace)
        for problem in problems:
            status = summary.with_problem(status, problem)
        summary.report(status, self.daemon.settings.to, self.root)
        return status

    def abandon(self) -> None:
        """End a sweep whose loop is gone, and that got no last hook."""
        if self._retirement:
            self._retirement.close(0)
        self.daemon.stop(self.daemon.settings.grace)

    @contextlib.contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - an exception in a hook would end the sweep
            self._once.warn(f"cannot {doing}: {getattr(error, 'strerror', None) or repr(error)}")

    def _choose_root(self, first: Trial, options: Options) -> Path:
        if options.to and not self.is_local:
            raise UsageError(
                "to= needs a local storage_path, since Ray itself writes to this one",
                "for snapshots, set\n"
                '    storage_path="~/ray_results",\n'
                f'    callbacks=[SyncdCallback(to="{options.to}", ...)],\n'
                "or else leave out to=",
            )
        # With a cloud storage_path our files go where Ray stages its own, and Ray uploads them.
        return Path(first.path if self.is_local else first.local_path).parent.resolve()

    def _finish(self, grace: float | None) -> list[str]:
        """For a subclass that has more to drain, before the last pass. Returns what is not safe."""
        return []

    def _retire_states(self, grace: float | None) -> float | None:
        """Returns what is left of the grace. If this fails, the next driver makes up for it."""
        if not (self._retirement and self._retirement.is_pending):
            return grace
        deadline = Deadline(grace)
        self.daemon.request_pass()
        self._retirement.close(min(_SECONDS_TO_RETIRE_STATES, deadline.left / 3))
        return None if grace is None else deadline.left

    def _daemon_options(self, first: Trial) -> dict[str, Any]:
        options = dict(self._options.daemon)
        if not self._options.to:
            options.setdefault("experiment", first.experiment_dir_name)
        # Two directories must not feed one run, so a trial that returns leaves its old one unread.
        superseded = [f"/{glob.escape(old.name)}/" for old in self._forgotten.returning]
        options["exclude"] = (*as_texts(options.get("exclude")), *superseded)
        return {**options, "to": self._options.to, "track": self._options.track, "trials": "*"}

    def _directory(self, trial: Trial) -> Path:
        return self.root / Path(trial.path).name

    def _recorder(self, trial: Trial) -> Recorder:
        if (recorder := self._recorders.get(trial.trial_id)) is None:
            directory = self._directory(trial)
            with self.guard("pass on the rows of a trial that Ray has made again"):
                self._forgotten.hand_over(trial.trial_id, directory)
            recorder = Recorder(trial, directory, self._options, self._once)
            self._recorders[trial.trial_id] = recorder
        self._watched[trial.trial_id] = recorder
        return recorder

    def _take_up(self, trial: Trial) -> None:
        directory = self._directory(trial)
        if self.is_local:
            moving.repoint_checkpoint(trial, self.root)
        else:
            earlier.fetch_from_cloud(trial, directory)
        if not (directory / TRIAL).exists() and _STATES[trial.status] not in _ENDS:
            self._adopt(trial)
        if (directory / TRIAL).exists():
            self._recorder(trial).set_state(state := _STATES[trial.status])
            if state in _ENDS:
                del self._watched[trial.trial_id]

    def _adopt(self, trial: Trial) -> None:
        """One that began without the callback. The daemon is about to go by our files alone."""
        if not trial.last_result.get("training_iteration"):
            return
        if self.is_local:
            for kept in private.CheckpointList(trial.run_metadata.checkpoint_manager).results:
                if (path := self._directory(trial) / Path(kept.checkpoint.path).name).is_dir():
                    self.mark(trial, path.name)
        recorder = self._recorder(trial)
        recorder.set_state("paused")
        if not (recorder.directory / RESULTS).stat().st_size:
            for result in earlier.rays_results(trial):
                recorder.add(result)

    def _wait_for_rays_state(self) -> None:
        """Ray is copying it just now, and `Tuner.restore` refuses a snapshot without it."""
        deadline = time.monotonic() + _SECONDS_FOR_THE_FIRST_STATE
        while not any(self.root.glob(states.STATE_FILES)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _donor(self, trial: Trial) -> Trial | None:
        if trial.checkpoint is None:
            return None
        holder = Path(trial.checkpoint.path).parent.name
        if holder == Path(trial.path).name:
            return None
        return next((other for other in self._trials if Path(other.path).name == holder), None)

    def _warn_of_rotation(self, trial: Trial) -> None:
        kept = trial.run_metadata.checkpoint_manager.checkpoint_config.num_to_keep
        if kept and kept < _ENOUGH_TO_KEEP:
            self._once.warn(
                f"with num_to_keep={kept}, Ray may delete a donor's checkpoint before its clone "
                f"has loaded it, which fails the clone; keep {_ENOUGH_TO_KEEP} or more"
            )

    def _close_working_dirs(self) -> None:
        if self._working_dirs:
            with self.guard("remove the links to the working directories"):
                self._working_dirs.close()
