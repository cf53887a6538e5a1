"""The threads that serve one tracker, and its retries."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from syncd.base.redaction import redact
from syncd.base.schedule import Schedule
from syncd.base.threads import repeat, spawn
from syncd.base.timing import Timings
from syncd.errors import SyncdError
from syncd.metrics.budget import Budget
from syncd.metrics.extras import ExtrasSender
from syncd.metrics.protocol import RunLostError, Tracker, TrackerDeniedError
from syncd.metrics.sender import Sender
from syncd.metrics.surroundings import Surroundings
from syncd.metrics.trial_journal import TrialJournal

log = logging.getLogger(__name__)

_THREADS = 4
_LONGEST_PAUSE = 300.0
_FEW_RUNS = 2
_RUNS_PER_SURVEY = 50
_TURNS_TO_OPEN = 4


@dataclass(eq=False)
class Route:
    """A sender, and how its turns have been going."""

    sender: Sender
    extras: ExtrasSender | None
    error: str | None = None
    failures: int = 0
    retry_at: float = 0.0

    idle_at: float = 0.0
    """When the last turn began that found nothing to do, if no later turn found something."""

    extras_at: float = 0.0
    """When the last turn ended, its extras included."""

    denied_at: float = 0.0
    completions: int = 0

    queued_at: float = field(default_factory=time.monotonic)
    """Its place in the budget's queue. A new run keeps it for all the turns that open it."""

    admissions: int = 0
    look_due: bool = False
    handed_on: bool = False
    """Another node has claimed the run while it was idle here, and will see to a successor."""


@dataclass
class _Permit:
    """Asks the budget when a turn first needs a query."""

    budget: Budget
    route: Route
    is_hurried: bool
    is_surveyed: bool

    wait: float | None = None
    """0 if the budget said yes, and None while it has not been asked."""

    def allows(self, is_poll: bool) -> bool:
        # A node that is about to go cannot wait, but the polls of many runs would draw a 429.
        if self.is_hurried and not (is_poll and self.is_surveyed):
            return True
        if self.wait is None:
            self.wait = self.budget.ask(self.route, self.route.queued_at)
        return self.wait == 0

    def settle(self) -> None:
        route, booked = self.route, self.wait == 0
        self.budget.settle(booked=booked, free=self.is_hurried and not booked)
        route.admissions += booked
        if not self.wait:
            self.budget.leave(route)
            if route.admissions >= _TURNS_TO_OPEN:
                route.queued_at = time.monotonic()


class DeliveryWorkers:
    def __init__(
        self,
        tracker: Tracker,
        budget: Budget,
        timings: Timings,
        on_request: Callable[[TrialJournal], None],
        surroundings: Surroundings | None,
    ) -> None:
        self.tracker = tracker
        self.routes: dict[TrialJournal, Route] = {}
        self._timings = timings
        self._on_request = on_request
        self._surroundings = surroundings
        self._is_closed = threading.Event()
        self._checked_at: dict[Route, float] = {}
        self._schedule: Schedule[Route | Literal["survey"]] = Schedule()
        self._hurried_since: float | None = None
        self._budget = budget
        self._busy_until = 0.0
        self._surveyed_at = 0.0
        self._has_survey_failed = False

        # An outage is one event, however many runs meet it.
        self._failing: set[Route] = set()
        self._resume_at = 0.0
        self._complaint: str | None = None
        for _ in range(_THREADS):
            spawn("sender", self._serve)
        repeat("idle-runs", self._check_an_idle_run, self._is_closed, 0)
        if surroundings:
            repeat("extras", self._wake_for_extras, self._is_closed, timings.extras)

    def close(self) -> None:
        self._is_closed.set()
        self._schedule.close()

    def add(self, sender: Sender) -> None:
        around = self._surroundings
        extras = ExtrasSender(sender, around, self._timings, self._pause_for) if around else None
        self.routes = {**self.routes, sender.trial_journal: Route(sender, extras)}

    def wake(self, trial_journal: TrialJournal) -> None:
        route = self.routes[trial_journal]
        route.idle_at, route.handed_on = 0.0, False
        self._schedule.wake(route)

    def hurry(self, since: float | None) -> None:
        """Check every run afresh and retry quickly, or with None return to the usual pace."""
        self._hurried_since = since
        if since is not None:
            self._resume_at = 0.0
            for route in self.routes.values():
                route.retry_at = 0.0
                self._schedule.wake(route)

    def _idle_routes(self) -> list[Route]:
        return [
            route
            for trial_journal, route in self.routes.items()
            if route.idle_at
            and trial_journal.followed
            and not (route.handed_on or route.sender.displaced)
        ]

    def _check_an_idle_run(self) -> float:
        """A run with nothing to send may have been deleted. One at a time spares the server."""
        now = time.monotonic()
        checked = {route: self._checked_at.get(route, now) for route in self._idle_routes()}
        route = min(checked, key=checked.__getitem__, default=None)
        if route and now - checked[route] >= self._timings.idle_run_check:
            checked[route], route.look_due = now, True
            self._schedule.wake(route)
        self._checked_at = checked
        return self._timings.between_idle_run_checks

    def _wake_for_extras(self) -> float:
        """A busy run has its turns anyway. An idle one stays idle, and so safe."""
        for route in self._idle_routes():
            if route.extras and route.extras.has_news():
                self._schedule.wake(route)
        return self._timings.extras

    def _serve(self) -> None:
        while work := self._schedule.take():
            ready_at = self._next_survey() if work == "survey" else work.retry_at
            wait = max(ready_at, self._resume_at, self._busy_until) - time.monotonic()
            if wait > 0:
                self._budget.leave(work)
                self._schedule.done(work, wait)
            else:
                again = self._survey() if work == "survey" else self._turn_within_budget(work)
                self._schedule.done(work, again)

    def _can_survey(self) -> bool:
        return len(self.routes) > _FEW_RUNS and hasattr(self.tracker, "survey")

    def _next_survey(self) -> float:
        if self._has_survey_failed:
            return self._surveyed_at + self._timings.tracker_retry.longest
        if self._hurried_since is not None:
            return self._surveyed_at + self._timings.confirm_in_a_hurry
        return self._surveyed_at + 2 * self._budget.interval  # which leaves half of the budget

    def _survey(self) -> float | None:
        """One query for the runs that have waited longest to see that they are still ours."""
        waiting = [route for route in self.routes.values() if route.sender.awaits_survey]
        waiting.sort(key=lambda route: route.sender.inspected_at)
        if not (routes := waiting[:_RUNS_PER_SURVEY]):
            return None
        asked = self._surveyed_at = time.monotonic()
        try:
            self.tracker.survey([route.sender.cursor.saved.run_id for route in routes])  # type: ignore[attr-defined]
        except Exception as error:
            log.debug("cannot survey the runs, so each asks for itself", exc_info=error)
            self._has_survey_failed = not self._pause_for(error)
        else:
            self._has_survey_failed = False
            for route in routes:
                route.sender.surveyed_at = asked
                self._schedule.wake(route)
        self._budget.settle(booked=False, free=self._hurried_since is not None)
        return 0.0

    def _pause_for(self, error: Exception) -> bool:
        """Whether the server has asked for a pause."""
        pause = min(getattr(error, "retry_after", 0.0), _LONGEST_PAUSE)
        self._busy_until = max(self._busy_until, time.monotonic() + pause)
        return pause > 0

    def _turn_within_budget(self, route: Route) -> float | None:
        is_surveyed = self._can_survey() and not self._has_survey_failed
        permit = _Permit(self._budget, route, self._hurried_since is not None, is_surveyed)
        wait = self._turn(route, permit)
        permit.settle()
        if route.extras and wait != 0 and not (route.failures or route.handed_on):
            route.extras.turn(self._hurried_since, self._budget.has_spare)
            self._budget.settle(booked=False, free=permit.is_hurried)
        route.extras_at = time.monotonic()
        if route.sender.awaits_survey and self._can_survey():
            self._schedule.wake("survey")
        if permit.wait:
            return permit.wait if wait is None else min(wait, permit.wait)
        return wait

    def _turn(self, route: Route, permit: _Permit) -> float | None:
        sender, started = route.sender, time.monotonic()
        confirmations = sender.cursor.confirmations
        try:
            if route.look_due and permit.allows(is_poll=True):
                route.look_due = False
                route.handed_on = not sender.look()
            longest_queue = len(self.routes) * self._budget.interval
            wait = sender.turn(self._hurried_since, permit.allows, longest_queue)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises, delivery goes on
            sender.recover(is_only_busy=self._pause_for(error))
            if sender.trial_journal.journal.damaged:
                self._on_request(sender.trial_journal)
            return None if self._schedule.closed else self._back_off(route, error)
        trial_journal = sender.trial_journal
        if trial_journal.reread_wanted or (
            trial_journal.recorded_source and not trial_journal.record.source_agreed
        ):
            self._on_request(trial_journal)
        route.completions += wait is None and not route.idle_at
        route.idle_at = started if wait is None else 0.0
        if wait is None or sender.cursor.confirmations > confirmations:
            route.error, route.failures = None, 0
            self._failing.clear()
            if self._complaint and not any(other.error for other in self.routes.values()):
                log.info("%s works again", self.tracker.location)
                self._complaint = None
        return wait

    def _back_off(self, route: Route, error: Exception) -> float:
        now = time.monotonic()
        route.idle_at = 0.0
        route.failures += 1
        if isinstance(error, RunLostError) and route.failures <= 2:
            return 0.0
        if not isinstance(error, SyncdError):
            log.debug("unexpected failure of %s", route.sender, exc_info=error)
        route.error = str(error) if isinstance(error, SyncdError) else redact(repr(error))
        if isinstance(error, TrackerDeniedError):
            route.denied_at = now
        if self._complaint is None:
            self._complaint = route.error
            log.warning("cannot deliver to %s, so rows wait: %s", route.sender, route.error)
        self._failing.add(route)
        if len(self._failing) > _THREADS and not route.denied_at:
            self._resume_at = now + self._delay(len(self._failing) // _THREADS)
        route.retry_at = now + self._delay(route.failures)
        return route.retry_at - now

    def _delay(self, failures: int) -> float:
        pause, in_a_hurry = self._timings.tracker_retry.pause(failures), self._hurried_since
        return min(pause, self._timings.tracker_retry_in_a_hurry) if in_a_hurry else pause
