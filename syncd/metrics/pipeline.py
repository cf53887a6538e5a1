"""From trial directories to runs: the one object that the daemon talks to."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from syncd.base.redaction import redact
from syncd.base.schedule import Schedule
from syncd.base.threads import POLL_SECONDS, spawn, wait_until
from syncd.base.timing import Deadline, Timings
from syncd.capture.trial import Trial
from syncd.capture.writers import Writers
from syncd.errors import SyncdError
from syncd.metrics.budget import budgets
from syncd.metrics.delivery import Route
from syncd.metrics.guest import Guest
from syncd.metrics.identity import Experiment, run_key
from syncd.metrics.journal import JournalError
from syncd.metrics.protocol import Attempt, Checkpoint
from syncd.metrics.readers import Catalog, describe
from syncd.metrics.rivals import Rivals
from syncd.metrics.routing import Router
from syncd.metrics.status import RunPlan, problems_of, status_of
from syncd.metrics.surroundings import Surroundings
from syncd.metrics.tailer import Event, Tailer, TailerOptions, run_name
from syncd.metrics.trackers import create_trackers
from syncd.metrics.trial_journal import TrialJournal
from syncd.status import RunStatus, State

log = logging.getLogger(__name__)

_Work = Tailer | TrialJournal | Literal["start"]

_RETRY_SECONDS = 1.0
_SECONDS_FOR_EXTRAS = 5.0
_SECONDS_FOR_RIVALS = 1.0


class MetricsPipeline:
    """Reads the logs of the trials that it is shown, and delivers each row once to each tracker.

    `experiment` never blocks, and gives None while the answer is not known; rows wait till then.
    Without it, a trial is known by the root's path and its first row. All methods may be called
    from any thread, and only `flush` and `drain` wait for a tracker.

    Without `surroundings`, runs get no extras. With `guest_of` the trainer writes the run of that
    trial itself, and the run gets only references to checkpoints.
    """

    def __init__(
        self,
        trackers: Sequence[str],
        *,
        state_dir: Path,
        root: Path,
        experiment: Callable[[], Experiment | None] | None,
        catalog: Catalog,
        step_key: str | None = None,
        single_run: bool = False,
        settle: float = 2.0,
        timings: Timings = Timings(),  # noqa: B008 - it is frozen
        surroundings: Surroundings | None = None,
        guest_of: str | None = None,
    ) -> None:
        self._directory = state_dir.absolute() / "metrics"
        self._trackers = create_trackers(trackers, self._directory)
        self._experiment = experiment or (lambda: Experiment(str(root.resolve()), root.name))
        self._guests: list[Guest] = []
        if guest_of is not None:
            hosts, self._trackers = self._trackers, []
            self._guests = [
                Guest(host, budget, guest_of, self._experiment, timings)
                for host, budget in zip(hosts, budgets(hosts), strict=True)
            ]
        self._root = root
        self._surroundings = surroundings if self._trackers else None
        self._rivals: Rivals | None = None
        self._options = TailerOptions(
            catalog, step_key, single_run, settle, Writers(root), experiment is None
        )
        self._timings = timings
        self._tailers: dict[str, Tailer] = {}
        self._schedule: Schedule[_Work] = Schedule()
        self._reader: threading.Thread | None = None
        self._router: Router | None = None
        self._troubles: dict[_Work, str] = {}
        self._earlier_progress = 0
        self._draining = threading.Lock()

    def start(self) -> None:
        for guest in self._guests:
            guest.start()
        if self._trackers:
            if self._options.anonymous:
                log.info(
                    "with neither --to nor --experiment, a run can be continued only at this path"
                )
            self._schedule.wake("start")
            self._reader = spawn("reader", self._read)

    def close(self) -> None:
        """Stop within seconds, whatever the trackers do. Call `drain` first to lose no time."""
        self._schedule.close()
        deadline = Deadline(self._timings.close)
        if self._surroundings:
            self._surroundings.close()
        for guest in self._guests:
            guest.close()
        if self._reader:
            self._reader.join(self._timings.close / 2)
        trackers = [*self._trackers, *(guest.tracker for guest in self._guests)]
        closers = [spawn("close", tracker.close) for tracker in trackers]
        if self._rivals:
            spawn("close", self._rivals.close).join(min(_SECONDS_FOR_RIVALS, deadline.left))
        for closer in closers:
            closer.join(deadline.left)

    def observe(self, trial: Trial) -> None:
        """The trial's files may have changed."""
        tailer = self._tailer(trial.name)
        tailer.trial, tailer.forgotten = trial, False
        if self._surroundings:
            self._surroundings.observe(trial)
        self._schedule.wake(tailer)

    def forget(self, name: str) -> None:
        """The trial is gone. Rows that have been read are still delivered."""
        if self._surroundings:
            self._surroundings.forget(name)
        if tailer := self._tailers.get(name):
            tailer.forgotten = True
            self._schedule.wake(tailer)

    def announce(self, name: str, state: State) -> None:
        """Set the run's state, after the rows written so far. It outranks what the files say."""
        if self._surroundings:
            self._surroundings.announce(name, state)
        self._tell(name, state)

    def begin_attempt(self, name: str) -> None:
        """The trial starts, or starts again, on this node, which therefore takes its runs over."""
        if self._surroundings:
            self._surroundings.begin_trial(name, is_continued=True)
        self._tell(name, "attempt")

    def begin_command(self, attempt: Attempt) -> None:
        """`syncd run` starts its command. The runs that it feeds show that, and its console."""
        if self._surroundings:
            self._surroundings.begin_command(attempt)
            self._rivals = self._rivals or Rivals(
                self._trackers, self._root, attempt, self._timings
            )

    def has_heard(self, name: str) -> bool:
        """Whether all that was said of this trial so far is in the journal."""
        tailer = self._tailers.get(name)
        return tailer is None or not tailer.events

    def note_checkpoint(self, name: str, path: str, url: str, step: int | None) -> None:
        """Refer to a committed checkpoint from the trial's runs."""
        checkpoint = Checkpoint(path, redact(url), step)
        self._tell(name, checkpoint)
        for guest in self._guests:
            guest.note(checkpoint)

    def note_newest(self, name: str, path: str, url: str, step: int | None) -> None:
        """Say which of the trial's committed checkpoints it would resume from."""
        checkpoint = Checkpoint(path, redact(url), step)
        if self._surroundings:
            self._surroundings.newest[name] = checkpoint
        for guest in self._guests:
            guest.note_newest(checkpoint)

    def links(self) -> dict[str, dict[str, str]]:
        """The URLs of runs, by trial and by tracker."""
        links = {
            name: {run.tracker: run.url for run in runs if run.url}
            for name, runs in self.status().items()
        }
        for guest in self._guests:
            if guest.url:
                links.setdefault(guest.trial, {})[guest.tracker.location] = guest.url
        return links

    @property
    def progress(self) -> int:
        """Grows whenever a tracker confirms something."""
        routes = self._routes()
        done = sum(route.sender.cursor.confirmations + route.completions for route in routes)
        return self._earlier_progress + done + sum(guest.done for guest in self._guests)

    def flush(self, deadline: Deadline) -> Callable[[], bool]:
        """Drain while that makes progress. Returns the test of when to give up, for more drains."""
        give_up = deadline.or_stalled(lambda: self.progress, self._timings.without_progress)
        self.drain(give_up)
        return give_up

    def drain(self, should_stop: Callable[[], bool]) -> bool:
        """Wait until every tracker shows all that is written now, and tell whether they do.

        It also ends, with False, at `should_stop` and when waiting cannot mend what is left.
        """
        if not self._trackers:
            self._wait_for_guests(should_stop)
            return True
        while not self._draining.acquire(timeout=POLL_SECONDS):
            if should_stop():
                return False
        try:
            while True:
                router = self._router
                safe = self._catch_up(should_stop) and self._deliver(should_stop)
                if self._router is router or router is None or should_stop():
                    return safe
        finally:
            self._draining.release()

    def status(self) -> dict[str, list[RunStatus]]:
        runs: dict[str, list[RunStatus]] = {name: [] for name in list(self._tailers)}
        for route in self._routes():
            trial_journal = route.sender.trial_journal
            tailer = self._tailers.get(trial_journal.record.name)
            if (tailer and tailer.trial_journal is trial_journal) or route.sender.cursor.pending:
                runs.setdefault(trial_journal.record.name, []).append(status_of(route))
        return runs

    def unread(self) -> set[str]:
        """The trials whose latest observation has not been read to its end."""
        tailers = self._observed() if self._trackers else []
        return {
            tailer.name
            for tailer in tailers
            if tailer.behind or tailer.read_from is not tailer.trial
        }

    def problems(self) -> list[str]:
        """All that is not yet safe."""
        if not self._trackers:
            return []
        tailers = self._observed()
        problems = sorted(set(self._troubles.copy().values())) if tailers else []
        problems += [error for tailer in tailers for error in tailer.errors.values()]
        if not problems and (
            unread := [tailer for tailer in tailers if not tailer.read_at or tailer.behind]
        ):
            names = ", ".join(tailer.name or "the root" for tailer in unread[:3])
            problems.append(f"the logs of {len(unread)} trials are not read to their end: {names}")
        return problems + [problem for route in self._routes() for problem in problems_of(route)]

    def plan(self, trial: Trial) -> list[RunPlan]:
        """The runs that a trial would feed. Writes nothing and asks no tracker."""
        options = self._options
        sources = options.catalog.sources(trial, None)
        if sources is None:
            return []
        description = describe(trial)
        experiment = None if options.anonymous else self._experiment()
        identity = trial.name if trial.named else description.trial_id or trial.name
        key = run_key(experiment, identity) if experiment else None
        files = tuple(source.path for source in sources.files)
        name = run_name(trial, description)
        return [RunPlan(tracker.location, name, key, files) for tracker in self._trackers]

    def _tailer(self, name: str) -> Tailer:
        return self._tailers.get(name) or self._tailers.setdefault(
            name, Tailer(name, self._options)
        )

    def _tell(self, name: str, event: Event) -> None:
        if self._trackers:
            tailer = self._tailer(name)
            tailer.events.append(event)
            self._schedule.wake(tailer)

    def _observed(self) -> list[Tailer]:
        return [tailer for tailer in list(self._tailers.values()) if tailer.trial]

    def _routes(self) -> list[Route]:
        return router.routes() if (router := self._router) else []

    # Draining

    def _wait_for_guests(self, should_stop: Callable[[], bool]) -> None:
        for guest in self._guests:
            guest.hurry()
        is_stalled = Deadline().or_stalled(lambda: self.progress, self._timings.rows_stalled)
        wait_until(
            lambda: all(guest.is_settled for guest in self._guests),
            lambda: is_stalled() or should_stop(),
        )

    def _catch_up(self, should_stop: Callable[[], bool]) -> bool:
        start, tailers = time.monotonic(), self._observed()
        settled = start + self._options.settle + 1

        def is_read(tailer: Tailer) -> bool:
            return tailer.forgotten or tailer.read_at >= (settled if tailer.settling else start)

        for tailer in tailers:
            self._schedule.wake(tailer)
        while self._router is None or not all(map(is_read, tailers)):
            if should_stop():
                return False
            if self._router is None and self._troubles and not tailers:
                break
            time.sleep(POLL_SECONDS)
        return True

    def _deliver(self, should_stop: Callable[[], bool]) -> bool:
        if (router := self._router) is None:
            return not self._observed()
        start = time.monotonic()
        goals = {route: route.sender.trial_journal.record.rows for route in router.routes()}
        marks = dict(goals)

        def is_over(route: Route) -> bool:
            trial_journal, cursor = route.sender.trial_journal, route.sender.cursor
            # Rows that are read again, from the source on the run, get new numbers.
            if trial_journal.rereading:
                marks[route] = 0
                return route.denied_at >= start
            if marks[route] <= trial_journal.record.dropped:
                marks[route] = trial_journal.record.rows
            # A trainer that is still writing may never let its sender fall idle.
            overtaken = trial_journal.record.rows > cursor.saved.rows > marks[route]
            return max(route.idle_at, route.denied_at) >= start or overtaken

        for delivery in router.deliveries:
            delivery.hurry(start)
        try:
            waiting = list(goals)
            while waiting := [route for route in waiting if not is_over(route)]:
                if should_stop() or self._router is not router:
                    return False
                time.sleep(POLL_SECONDS)
            patience = Deadline(_SECONDS_FOR_EXTRAS)
            wait_until(
                lambda: all(route.extras_at >= route.idle_at for route in goals),
                lambda: patience.is_over() or should_stop(),
            )
        finally:
            for delivery in router.deliveries:
                delivery.hurry(None)
        return not any(tailer.errors for tailer in self._observed()) and all(
            route.denied_at < start
            and route.sender.cursor.saved.rows >= goal
            and not (route.sender.cursor.refused or route.sender.set_aside)
            for route, goal in goals.items()
        )

    # The reading thread

    def _read(self) -> None:
        while work := self._schedule.take():
            again: float | None = _RETRY_SECONDS
            try:
                if router := self._ready():
                    again = self._turn(work, router)
                    self._troubles.pop(work, None)
                else:
                    again = _RETRY_SECONDS / 5
                    self._troubles[work] = "rows wait until the store says which experiment this is"
            except Exception as error:
                trouble = str(error) if isinstance(error, SyncdError) else redact(repr(error))
                if trouble not in self._troubles.values():
                    log.warning("%s", trouble)
                    log.debug("the reading thread failed", exc_info=error)
                self._troubles[work] = trouble
            self._schedule.done(work, again)
        if self._router:
            self._router.close()

    def _ready(self) -> Router | None:
        if self._router and self._router.journal.damaged:
            log.warning("the journal is damaged, and will be rebuilt from the logs and the runs")
            damaged, self._earlier_progress, self._router = self._router, self.progress, None
            damaged.close()
            for tailer in list(self._tailers.values()):
                tailer.detach()
                self._schedule.wake(tailer)
        if self._router is None and (experiment := self._experiment()):
            router = Router(
                self._directory, experiment, self._trackers, self._timings, self._schedule.wake,
                self._surroundings,
            )  # fmt: skip
            try:
                for trial_journal in router.trial_journals.all():
                    router.offer(trial_journal, only_pending=True)
            except BaseException:
                router.close()
                raise
            self._troubles.clear()
            self._router = router
        return self._router

    def _turn(self, work: _Work, router: Router) -> float | None:
        if isinstance(work, Tailer):
            return self._turn_of_tailer(work, router)
        if isinstance(work, TrialJournal) and work.journal is router.journal:
            work.grant_requests()
            if (tailer := self._tailers.get(work.record.name)) and tailer.trial_journal is work:
                self._schedule.wake(tailer)
            else:
                work.rereading = False
                router.offer(work, only_pending=True)
        return None

    def _turn_of_tailer(self, tailer: Tailer, router: Router) -> float | None:
        started, trial = time.monotonic(), tailer.trial
        router.make_room()
        try:
            again = tailer.turn(router.trial_journals)
        except JournalError:
            raise
        except Exception as error:  # noqa: BLE001 - a faulty reader harms no other trial
            cause = str(error) if isinstance(error, SyncdError) else repr(error)
            tailer.report("", f"cannot read the logs of {tailer.name or 'the root'}: {cause}")
            again = 5 * _RETRY_SECONDS
        if tailer.trial_journal:
            tailer.trial_journal.followed = not tailer.forgotten
            tailer.trial_journal.rereading &= again == 0
            router.offer(tailer.trial_journal)
        self._troubles.pop(tailer, None)  # before `read_at`, which ends a drain
        tailer.behind = again == 0
        if not tailer.behind:
            tailer.read_at, tailer.read_from = started, trial
        if tailer.forgotten and again != 0:
            self._tailers.pop(tailer.name, None)
            return None
        return again
