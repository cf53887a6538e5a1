"""The threads that serve one tracker, and its retries."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from syncd.base.redaction import redact
from syncd.base.schedule import Schedule
from syncd.base.threads import repeat, spawn
from syncd.base.timing import Timings
from syncd.errors import SyncdError
from syncd.metrics.budget import Budget
from syncd.metrics.protocol import RunLostError, Tracker, TrackerDeniedError
from syncd.metrics.sender import Sender
from syncd.metrics.trial_journal import TrialJournal

log = logging.getLogger(__name__)

_THREADS = 4
_LONGEST_PAUSE = 300.0


@dataclass(eq=False)
class Route:
    """A sender, and how its turns have been going."""

    sender: Sender
    error: str | None = None
    failures: int = 0
    retry_at: float = 0.0

    idle_at: float = 0.0
    """When the last turn began that found nothing to do, if no later turn found something."""

    denied_at: float = 0.0
    completions: int = 0

    slot: float | None = None
    """When the budget lets its next turn begin."""

    is_under_way: bool = False
    """Its last turn asked for another at once. A wait for the budget would outlast the lease."""

    look_due: bool = False
    handed_on: bool = False
    """Another node has claimed the run while it was idle here, and will see to a successor."""


class DeliveryWorkers:
    def __init__(
        self, tracker: Tracker, timings: Timings, on_request: Callable[[TrialJournal], None]
    ) -> None:
        self.tracker = tracker
        self.routes: dict[TrialJournal, Route] = {}
        self._timings = timings
        self._on_request = on_request
        self._is_closed = threading.Event()
        self._checked_at: dict[Route, float] = {}
        self._schedule: Schedule[Route] = Schedule()
        self._hurried_since: float | None = None
        self._budget = Budget(tracker)
        self._busy_until = 0.0

        # An outage is one event, however many runs meet it.
        self._failing: set[Route] = set()
        self._resume_at = 0.0
        self._complaint: str | None = None
        for _ in range(_THREADS):
            spawn("sender", self._serve)
        repeat("idle-runs", self._check_an_idle_run, self._is_closed, 0)

    def close(self) -> None:
        self._is_closed.set()
        self._schedule.close()

    def add(self, sender: Sender) -> None:
        self.routes = {**self.routes, sender.trial_journal: Route(sender)}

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

    def _serve(self) -> None:
        while route := self._schedule.take():
            wait = max(route.retry_at, self._resume_at, self._busy_until) - time.monotonic()
            self._schedule.done(route, wait if wait > 0 else self._turn_within_budget(route))

    def _turn_within_budget(self, route: Route) -> float | None:
        hurried = self._hurried_since is not None  # a node that is about to go cannot wait
        if not hurried and not route.is_under_way:
            if route.slot is None:
                route.slot = self._budget.reserve()
            if (early := route.slot - time.monotonic()) > 0:
                return early
        wait = self._turn(route)
        self._budget.settle(reserved=route.slot is not None, free=hurried)
        route.slot, route.is_under_way = None, wait == 0
        return wait

    def _turn(self, route: Route) -> float | None:
        sender, started = route.sender, time.monotonic()
        confirmations = sender.cursor.confirmations
        try:
            if route.look_due:
                route.look_due = False
                route.handed_on = not sender.look()
            wait = sender.turn(self._hurried_since)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises, delivery goes on
            pause = min(getattr(error, "retry_after", 0.0), _LONGEST_PAUSE)
            self._busy_until = max(self._busy_until, time.monotonic() + pause)
            sender.recover(is_only_busy=pause > 0)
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
