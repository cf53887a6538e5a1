"""Tells a scheduler what it had learnt, from the trials' results. Ray saves none of that."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, PopulationBasedTraining

from syncd_ray import private
from syncd_ray.log import log
from syncd_ray.tune import earlier
from syncd_ray.tune.configs import leaves

_Row = Mapping[str, Any]

_OF_A_ROW = (
    "done",
    "exploit/donor",
    "exploit/donor_iteration",
    "iterations_since_restore",
    "timestamp",
    "training_iteration",
)


def remind(controller: private.Controller, trials: Sequence[Trial]) -> None:
    """Each trial must have the checkpoint by now that it goes on from."""
    scheduler = controller.scheduler
    if all(trial.is_finished() for trial in trials) and not controller.has_more_trials:
        return
    if isinstance(scheduler, PopulationBasedTraining):
        _Population(private.Pbt(scheduler), trials).remind(controller)
    elif isinstance(scheduler, ASHAScheduler):
        _remind_asha(scheduler, trials)
    elif type(scheduler) is not FIFOScheduler:
        log.warning("syncd: %s goes on without what it had learnt", type(scheduler).__name__)


def _remind_asha(scheduler: Any, trials: Sequence[Trial]) -> None:
    """It only looks at results, so it can be shown them again."""
    for trial in trials:
        for row in _rows(trial, private.keys_read_by(scheduler)):
            # A cut that Ray has forgotten is judged again when the trial gets there.
            if trial.is_finished() or not row.get("done"):
                scheduler.on_trial_result(None, trial, row)


class _Point(NamedTuple):
    """Where PBT has looked at a trial, or has had it start from a donor's checkpoint."""

    time: float
    score: float


class _Population:
    """PBT acts on each result that it is shown, so its notes are worked out and handed to it."""

    def __init__(self, pbt: private.Pbt, trials: Sequence[Trial]) -> None:
        self._pbt, self._trials = pbt, trials
        self._settings = [f"config/{name}" for name in pbt.modelled]
        self._rows = {t: [*_rows(t, (pbt.time_key, pbt.metric), self._settings)] for t in trials}
        self._by_name = {str(trial): rows for trial, rows in self._rows.items()}
        self._data: dict[tuple[Any, ...], None] = {}

    def remind(self, controller: private.Controller) -> None:
        times = {trial: self._remind_of(trial) for trial in self._trials}
        self._pbt.set_data([*self._data])
        earlier.fetch_pbt_logs(self._trials[0])
        live = {trial: time for trial, time in times.items() if not trial.is_finished()}
        if self._pbt.is_synchronous and live:
            meeting = self._pbt.meet_after(min(live.values()))
            for trial in (trial for trial, time in live.items() if time >= meeting):
                controller.pause(trial)

    def _remind_of(self, trial: Trial) -> float:
        """Returns the time at which PBT last looked at it."""
        pbt, line = self._pbt, self._replay(trial)
        start = leaves(trial.latest_checkpoint_result.metrics) if trial.checkpoint else {}
        line = [point for point in line if point.time <= start.get(pbt.time_key, 0)]
        is_a_clone = trial.checkpoint and PurePosixPath(trial.checkpoint.path).parent.name != (
            PurePosixPath(trial.path).name
        )
        if is_a_clone and pbt.time_key in start and pbt.metric in start:
            line.append(self._note(trial, start, leaves(trial.config, "config/")))
        if not line:
            return 0
        own = private.CheckpointList(trial.run_metadata.checkpoint_manager).results
        then = (r for r in reversed(own) if leaves(r.metrics).get(pbt.time_key) == line[-1].time)
        pbt.set_trial(trial, *line[-1], None if is_a_clone else next(then, None))
        return line[-1].time

    def _replay(self, trial: Trial) -> list[_Point]:
        """The points that led to the trial's last result."""
        pbt, line = self._pbt, list[_Point]()
        for row in self._rows[trial]:
            time = row[pbt.time_key]
            if row.get("iterations_since_restore") == 1:
                line = [point for point in line if point.time < time]
            if origin := self._origin(row):
                line.append(self._note(trial, origin, row))
            waited = time - (line[-1].time if line else 0)
            if time >= pbt.burn_in and waited >= pbt.interval and not row.get("done"):
                line.append(self._note(trial, row, row))
        return line

    def _origin(self, row: _Row) -> _Row | None:
        """For a clone's first result, the donor's result that it started from."""
        rows = self._by_name.get(row.get("exploit/donor", ""), ())
        found = (
            other
            for other in reversed(rows)
            if other.get("training_iteration") == row["exploit/donor_iteration"]
            and other.get("timestamp", 0) <= row.get("timestamp", 0)
        )
        return next(found, None)

    def _note(self, trial: Trial, reached: _Row, settings: _Row) -> _Point:
        pbt = self._pbt
        point = _Point(reached[pbt.time_key], pbt.sign * reached[pbt.metric])
        if self._settings and all(key in settings for key in self._settings):
            values = (settings[key] for key in self._settings)
            self._data[str(trial), point.time, *values, point.score] = None
        return point


def _rows(trial: Trial, needed: Sequence[str], more: Sequence[str] = ()) -> Iterator[_Row]:
    """Those that have a number for each key that is `needed`. A result can be large."""
    for row in map(leaves, earlier.results_of(trial)):
        if all(isinstance(row.get(key), int | float) for key in needed):
            yield {key: row[key] for key in (*needed, *more, *_OF_A_ROW) if key in row}
