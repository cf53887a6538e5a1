"""Refers to checkpoints from a run that the trainer itself writes."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from syncd.base.redaction import redact
from syncd.base.schedule import Schedule
from syncd.base.threads import spawn
from syncd.base.timing import Timings
from syncd.base.words import count
from syncd.metrics.budget import Budget
from syncd.metrics.identity import Experiment, run_key
from syncd.metrics.protocol import Checkpoint, Run, Tracker

log = logging.getLogger(__name__)


class Guest:
    """It never claims the run or sets its state. What it has not done by the end is lost."""

    def __init__(
        self,
        tracker: Tracker,
        budget: Budget,
        trial: str,
        experiment: Callable[[], Experiment | None],
        timings: Timings,
    ) -> None:
        self.tracker = tracker
        self.trial = trial
        self.url: str | None = None
        self.done = 0
        self._budget = budget
        self._experiment = experiment
        self._timings = timings
        self._waiting: deque[Checkpoint] = deque()
        self._known: set[Checkpoint] = set()
        self._newest: Checkpoint | None = None
        self._schedule: Schedule[Guest] = Schedule()
        self._run: Run | None = None
        self._failures = 0
        self._is_hurried = threading.Event()

    def start(self) -> None:
        spawn("guest", self._serve)

    def note(self, checkpoint: Checkpoint) -> None:
        if checkpoint not in self._known:
            self._known.add(checkpoint)
            self._waiting.append(checkpoint)
            if not self._failures:
                self._schedule.wake(self)

    def note_newest(self, checkpoint: Checkpoint) -> None:
        self._newest = checkpoint

    def hurry(self) -> None:
        self._is_hurried.set()
        self._schedule.wake(self)

    @property
    def is_settled(self) -> bool:
        """After `hurry`: all is done, or has failed once more."""
        return not self._is_hurried.is_set()

    def close(self) -> None:
        self._schedule.close()
        if left := len(self._waiting):
            log.warning("the run in %s lacks %s", self.tracker.location, count(left, "checkpoint"))

    def _serve(self) -> None:
        while self._schedule.take():
            self._schedule.done(self, self._turn())

    def _turn(self) -> float | None:
        is_hurried = self._is_hurried.is_set()
        if not self._waiting or not (experiment := self._experiment()):
            if is_hurried:
                self._is_hurried.clear()
            return self._timings.confirm if self._waiting else None
        if not is_hurried and not self._budget.has_spare():
            return self._timings.confirm
        try:
            key = run_key(experiment, self.trial)
            self._run = self._run or self.tracker.open(key, self.trial or experiment.name)
            self.url, checkpoint = self._run.url, self._waiting[0]
            if refer := getattr(self._run, "refer", None):
                refer(checkpoint, self._newest or checkpoint)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises, snapshots go on
            if not self._failures:
                cause = redact(str(error))
                log.warning("cannot refer to checkpoints in %s: %s", self.tracker.location, cause)
            self._run, self._failures = None, self._failures + 1
            self._is_hurried.clear()
            pause: float = getattr(error, "retry_after", 0.0)
            return max(pause, self._timings.tracker_retry.pause(self._failures))
        finally:
            self._budget.settle(booked=False, free=is_hurried)
        self._waiting.popleft()
        self._failures, self.done = 0, self.done + 1
        return 0.0
