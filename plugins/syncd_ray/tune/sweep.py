"""One run of Tune's loop, with its daemon."""

import glob
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from pyarrow import fs
from ray.tune.experiment import Trial

import syncd
from syncd.base import Deadline
from syncd.capture import COMPLETE_MARKER
from syncd.errors import UsageError
from syncd.metrics import State
from syncd.process.spot import Notice, watch_for_notice
from syncd_ray import markers, private, summary
from syncd_ray.files import RESULTS, TRIAL
from syncd_ray.log import Once, log
from syncd_ray.options import Options, as_texts
from syncd_ray.tune import earlier, states
from syncd_ray.tune.own_logging import OwnLogging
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
_SECONDS_BETWEEN_EARLY_STATES = 5.0
_SHARE_OF_TIME_FOR_STATES = 0.05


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
        self.guard = self._once.guard
        self._own_logging = OwnLogging(options.track)
        self._unsaved: list[Trial] = []
        self._early_state, self._grace = Deadline(0), Deadline()
        self._is_over = threading.Event()
        self._recorders: dict[str, Recorder] = {}
        self._watched: dict[str, Recorder] = {}
        self._announced: set[str] = set()
        self._marked: dict[str, str] = {}
        self._open_saves: dict[Trial, ray.ObjectRef[Any]] = {}
        self._working_dirs: WorkingDirs | None = None
        self._retirement: states.Retirement | None = None
        self._forgotten = earlier.Forgotten(self.root, trials)
        self.daemon = syncd.DaemonProcess(self.root, **self._daemon_options(first))

    def open(self, surplus: Sequence[str]) -> None:
        """`surplus` are checkpoints of an earlier driver that Ray would have deleted."""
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
            self._retirement = states.Retirement(self.root, self._trials, options.to, surplus)
        else:
            with self.guard("delete a checkpoint for num_to_keep"):
                for path in surplus:
                    storage.storage_filesystem.delete_dir(path)

    def start(self, trial: Trial) -> None:
        self._open_saves.pop(trial, None)
        with self.guard("keep Tune from ending a clone early"):
            private.Controller.running().forget_decision(trial)
        with self.guard("record the start of a trial"):
            donor = self._donor(trial)
            if donor:
                self._warn_of_rotation(trial)
            self._recorder(trial).start(donor)
            if trial.trial_id not in self._announced:
                # The files say the rest. This has the daemon pause the run if the driver is killed.
                self._announced.add(trial.trial_id)
                self.daemon.announce(self._directory(trial), "running")
                self._unsaved.append(trial)
                private.watch_saves(trial, partial(self._open_saves.__setitem__, trial))
        with self.guard("take in a working directory"):
            if self._working_dirs and not self._working_dirs.adopt(Path(trial.path).name):
                self._once.warn(
                    "working directories on other nodes are not in the snapshots; "
                    "SyncConfig(sync_artifacts=True) has Ray copy them to storage_path"
                )

    def add_result(self, trial: Trial, result: Mapping[str, Any]) -> None:
        with self.guard("write a result"):
            self._recorder(trial).add(result)
        with self.guard("ask a trial whether it has a run of its own"):
            self._own_logging.ask(trial)
        # A function's checkpoint is whole by now, and after an exploit no other hook tells of it.
        self._marked.pop(trial.trial_id, None)
        if name := result.get("checkpoint_dir_name"):
            self.mark(trial, name)

    def end_save(self, trial: Trial, checkpoint: Any) -> None:
        self._open_saves.pop(trial, None)
        self.mark(trial, Path(checkpoint.path).name)

    def mark(self, trial: Trial, checkpoint: str) -> None:
        """Say that a checkpoint is whole. Ray uses names again, so an old marker is renewed."""
        if self._marked.get(trial.trial_id) != checkpoint:
            with self.guard("mark a checkpoint as whole"):
                self._mark(trial, checkpoint, self._recorder(trial).marker)
                self._marked[trial.trial_id] = checkpoint

    def fail(self, trial: Trial) -> None:
        """It gets a run even if it never started."""
        self._open_saves.pop(trial, None)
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
        with self.guard("hear whether a trial has a run of its own"):
            self._own_logging.listen()
        if self._unsaved and self._early_state.is_over():
            with self.guard("have Ray save its state"):
                self._save_new_trials()

    def hurry(self) -> None:
        """Start the grace, of which Ray may take much to end its actors. For a signal handler."""
        if not self._grace.is_set:  # a spot notice may have left more
            self._grace.shorten(self.daemon.settings.grace)
        self.daemon.hurry(self._grace.left)

    def listen_for_a_notice(self) -> None:
        """Of the driver's own machine. The signal that follows ends the sweep in good order."""

        def on_notice(notice: Notice) -> None:
            log.warning("syncd: %s; finishing within %.0f s", notice.cause, notice.seconds)
            self._grace.shorten(notice.seconds)
            self.hurry()
            os.kill(os.getpid(), self.daemon.settings.on_notice)

        if spot := self._options.spot:
            watch_for_notice(*spot, on_notice, self._is_over)

    def close(self) -> "Status":
        """Ray calls every trial terminated by now, so the last `poll` is what counts."""
        self._is_over.set()
        self._end_dropped_saves()
        unfinished = [r for r in self._watched.values() if r.facts.state not in _ENDS]
        for recorder in self._watched.values():
            with self.guard("record the state of a trial"):
                recorder.set_state("paused" if recorder in unfinished else recorder.facts.state)
                recorder.catch_up()
        self._close_working_dirs()
        grace = self.daemon.settings.grace if unfinished else self._options.upload_timeout
        grace = self._grace.left if self._grace.is_set else grace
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
        self._is_over.set()
        if self._retirement:
            self._retirement.close(0)
        self.daemon.stop(self.daemon.settings.grace)

    def _choose_root(self, first: Trial, options: Options) -> Path:
        if options.to and not self.is_local:
            raise UsageError(
                "to= needs a local storage_path, since Ray itself writes to this one",
                "for snapshots, set\n"
                '    storage_path="~/ray_results",\n'
                f'    callbacks=[SyncdCallback(to="{options.to}", ...)],\n'
                "or else leave out to=. With the old storage_path and the name as to=, "
                "restore_or_start takes over a sweep that is under way",
            )
        # With a cloud storage_path our files go where Ray stages its own, and Ray uploads them.
        return Path(first.path if self.is_local else first.local_path).parent.resolve()

    def _mark(self, trial: Trial, checkpoint: str, marker: markers.Marker | None) -> None:
        markers.write(trial.storage.storage_filesystem, f"{trial.path}/{checkpoint}", marker)

    def _end_dropped_saves(self) -> None:
        """When a sweep is stopped, Tune lets its trials finish a save, and calls no hook for it."""
        for trial, save in list(self._open_saves.items()):
            with self.guard("finish a trial's last save"):
                if checkpoint := ray.get(save, timeout=0).checkpoint:
                    self.end_save(trial, checkpoint)

    def _save_new_trials(self) -> None:
        """A trial that no stored file tells of would go with its node, and its run never end."""
        trials, self._unsaved = self._unsaved, []
        controller, started = private.Controller.running(), time.monotonic()
        if not all(map(controller.has_saved, trials)):
            controller.save(wait=bool(self._options.to))
            self.daemon.request_pass()
            pause = (time.monotonic() - started) / _SHARE_OF_TIME_FOR_STATES
            self._early_state = Deadline(max(pause, _SECONDS_BETWEEN_EARLY_STATES))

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
        # A new store goes by that name too, so a sweep that gains one stays in its runs.
        if not self._options.to or _is_new(self._options.to):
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
        if not self.is_local:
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
                path = self._directory(trial) / Path(kept.checkpoint.path).name
                if path.is_dir() and not (path / COMPLETE_MARKER).exists():
                    self._mark(trial, path.name, None)
        recorder = self._recorder(trial)
        recorder.set_state("paused")
        if not (recorder.directory / RESULTS).stat().st_size:
            private.Controller.running().wait_for_copy()
            for result in earlier.results_of(trial):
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


def _is_new(url: str) -> bool:
    with syncd.Store(url) as store:
        return store.experiment() is None
