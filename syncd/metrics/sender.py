"""Brings one run up to date with one trial.

Nothing here trusts its own memory of what was sent. After any doubt the run is opened again and
read back, exactly as on a new node, so recovery has one path and it is used all the time.
"""

import contextlib
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from syncd.base.timing import Timings
from syncd.errors import TrackerError
from syncd.metrics.cursor import RunCursor
from syncd.metrics.identity import digest
from syncd.metrics.journal import PendingRow
from syncd.metrics.media import with_media
from syncd.metrics.ownership import Ownership
from syncd.metrics.protocol import (
    Claim,
    Details,
    Receipt,
    Row,
    RowRefusedError,
    Run,
    RunLostError,
    RunView,
    Tracker,
    TrackerDeniedError,
)
from syncd.metrics.trial_journal import TrialJournal
from syncd.status import State

log = logging.getLogger(__name__)

_MOST_ROWS_IN_FLIGHT = 4000
_SOON = 0.02
_ENDS = ("finished", "failed")
_REFUSALS_LOGGED = 5


def address_of(tracker: Tracker, key: str) -> str:
    return f"{tracker.location} {key}"


class Sender:
    """One thread at a time calls `turn`. Any may read the public attributes."""

    def __init__(
        self, trial_journal: TrialJournal, tracker: Tracker, key: str, node: str, timings: Timings
    ) -> None:
        self.trial_journal = trial_journal
        self.tracker = tracker
        self.cursor = RunCursor(trial_journal, address_of(tracker, key))
        self.displaced = False
        self.refusal: str | None = None
        self.set_aside: dict[str, str] = {}
        self.confirmed_at = 0.0
        self.inspected_at = 0.0

        self.awaits_survey = False
        """Its last turn only needed to see that the run is still ours, and might not ask."""

        self.surveyed_at = 0.0
        """When the survey began that the run can recall. The surveying thread sets it."""

        self.before_the_end: Callable[[Run], bool] = lambda _: False
        """May write to the run before it is ended, and tells whether it did."""

        self._key = key
        self._ownership = Ownership(node, self.cursor, timings.claim_abandoned)
        self._timings = timings
        self._run: Run | None = None
        self._view = RunView()
        self._may_query: Callable[[bool], bool] = lambda _: True
        self._is_sending = False
        self.has_written = False
        self._is_end_prepared = self._is_end_stale = False
        self._is_survey_of_use = True
        self._takeovers = 0
        self._said_displaced = False
        self._quiet_until = 0.0
        self._taken_over_at: int | None = None
        self._audited_at = 0.0
        self._lagging_since: float | None = None
        self._state_unless_told: State | None = None
        self._told = ("", 0.0)
        self._note_again_at = 0.0

        # Rows in flight: the last one, its number in the journal, and since when none has landed.
        self._flying: tuple[Row, int] | None = None
        self._waiting_since = 0.0
        self._known_length = 0

    def __str__(self) -> str:
        return f"the run of {self.trial_journal.record.details.name} in {self.tracker.location}"

    def turn(
        self, hurried_since: float | None, may_query: Callable[[bool], bool], longest_queue: float
    ) -> float | None:
        """Do a little. Returns the seconds until the next turn, or None if nothing is left to do.

        `hurried_since` is the monotonic time since which someone waits for a fresh answer.
        `may_query` is asked before each query, and is told whether that is merely a poll.
        `longest_queue` is how many seconds it can go on saying no.
        """
        self._may_query, self._is_sending, self.awaits_survey = may_query, False, False
        hurried = hurried_since is not None or self.trial_journal.record.state in _ENDS
        pace = (
            self._timings.confirm_in_a_hurry
            if hurried or self._is_full()
            else self._timings.confirm
        )
        if self._run is None and not may_query(False):
            return self._timings.confirm
        run = self._run or self._open()
        if (wait := self._quiet_until - time.monotonic()) > 0:
            return wait
        age = time.monotonic() - self.confirmed_at
        is_due = self.confirmed_at <= (hurried_since or 0.0) or (
            age >= pace and self._expects_news()
        )
        is_put_off = is_due and not self._confirm(run, hurried_since or 0.0)
        if is_put_off and not (self._flying and self.confirmed_at):
            return pace  # only rows that follow others in flight know their positions
        if not self._source_is_agreed():
            return self._timings.lease  # the reading thread wakes us sooner
        self.cursor.advance()
        if not self._has_work(run):
            return pace if is_put_off else 0.0 if self._audit(hurried_since) else None
        if not self._see(run):
            return pace
        if self.displaced and self._takeovers == self.trial_journal.takeovers:
            slack = self.tracker.lag + longest_queue
            wait_to_return = self._ownership.may_return_in(self._view.length, slack)
            if wait_to_return != 0:
                return wait_to_return and min(wait_to_return, pace)
        if self._next_claim() != self._view.claim and not may_query(False):
            return pace
        if self._secure(run) or self._write(run):
            return 0.0
        due = self.confirmed_at + pace - time.monotonic()
        return max(_SOON, due) if self._expects_news() and not is_put_off else pace

    @property
    def unsettled(self) -> str | None:
        """Why rows wait, if the tracker has long known of some that it does not show."""
        since = self._lagging_since
        if since is None or time.monotonic() - since < self._timings.rows_stalled:
            return None
        hidden = self._view.length - self.cursor.saved.length
        return (
            f"it counts {hidden} more than it shows, and a second copy is not sent on "
            "a guess; if that lasts, delete the run, and its successor gets every row"
        )

    def look(self) -> bool:
        """Raise `RunLostError` if the idle run was deleted. False if another node has it now.

        What the run shows is not acted on, or an idle node would undo a busy one's changes.
        """
        try:
            claim = self._run.inspect().claim if self._run else None
        except RunLostError:
            raise
        except TrackerError:
            return True  # the run lacks nothing, so an outage is not yet a problem
        return claim == self._view.claim or self._ownership.holds(claim)

    @property
    def has_ended(self) -> bool:
        return bool(self._view.ended)

    @property
    def takes_extras(self) -> bool:
        return hasattr(self._run, "show") and not self.displaced

    def lend(self, has_spare: Callable[[], bool]) -> Run | None:
        """The run, if a row could be written to it now. Like `look`, it acts on nothing it sees."""
        run, view, now = self._run, self._view, time.monotonic()
        if not run or not self._ownership.holds(view.claim) or now < self._quiet_until:
            return None
        is_stale = self.inspected_at < now - self._timings.lease
        if (is_stale or not self.has_written) and not has_spare():
            return None
        view = run.inspect() if is_stale else view
        is_lagging = view.length > self.cursor.saved.length and not self._flying
        return run if self._ownership.holds(view.claim) and not is_lagging else None

    def recover(self, *, is_only_busy: bool) -> None:
        """Follows a failed turn. A call that a busy server put off casts no doubt on other rows."""
        self._ownership.start_waiting_anew()
        self.confirmed_at = self.inspected_at = self.surveyed_at = 0.0
        if is_only_busy and not self._is_sending:
            return
        run, self._run, self._flying, self._told = self._run, None, None, ("", 0.0)
        self._view, self.has_written = RunView(), False
        if run:
            with contextlib.suppress(TrackerError):  # reading back shows what became of it
                run.abandon()

    def _open(self) -> Run:
        run = self.tracker.open(self._key, self.trial_journal.record.details.name)
        if run.id != self.cursor.saved.run_id:
            if self.cursor.saved.run_id:
                log.warning("%s was deleted; its successor %s gets every row", self, run.url)
            self.cursor.restart(run.id)
            self._taken_over_at = self._lagging_since = None
        self.cursor.change(url=run.url)
        self.trial_journal.reread_wanted |= (
            self.cursor.saved.rows < self.trial_journal.record.pruned
        )
        self._run, self.confirmed_at = run, 0.0
        return run

    # Reading

    def _audit(self, hurried_since: float | None) -> bool:
        """A predecessor that was stalled may have written over rows that we had confirmed."""
        if self._taken_over_at is None or self._audited_at >= (hurried_since or 0.0):
            return False
        self.cursor.doubt(self._taken_over_at)
        self._audited_at, self.confirmed_at, self._flying = time.monotonic(), 0.0, None
        return True

    def _expects_news(self) -> bool:
        return bool(self._flying or self._told[0] or self._lagging_since or self.displaced)

    def _see(self, run: Run, after: float = 0.0) -> bool:
        """Get a view that is within the lease and was asked for after that time, if we may."""
        after = max(after, time.monotonic() - self._timings.lease)
        surveyed_at, self.surveyed_at = self.surveyed_at, 0.0
        if surveyed_at > max(after, self.inspected_at):
            view: RunView | None = run.recall()  # type: ignore[attr-defined]
            # A list of runs may be older than the run itself, so it can only say that all is well.
            if view and view.claim == self._view.claim and view.length >= self._view.length:
                self._take(view, surveyed_at)
            else:
                self.inspected_at, self._is_survey_of_use = 0.0, False
        if self.inspected_at > after:
            return True
        is_poll = self._is_survey_of_use and self._ownership.holds(self._view.claim)
        if not self._may_query(is_poll):
            self.awaits_survey = is_poll
            return False
        self._inspect(run)
        return True

    def _inspect(self, run: Run) -> None:
        asked = time.monotonic()
        self._take(run.inspect(), asked)

    def _take(self, view: RunView, asked: float) -> None:
        held = self._ownership.holds(self._view.claim)
        self._view, self.inspected_at, self._is_survey_of_use = view, asked, True
        if self._state_unless_told is None:
            self._state_unless_told = self._view.ended or "running"
        displaced = self._ownership.is_displaced(self._view.claim)
        if (
            displaced
            and not self._said_displaced
            and self._takeovers == self.trial_journal.takeovers
        ):
            self._said_displaced = True
            log.warning(
                "another node now sends to %s, so this one has stopped; "
                "to take the run back, start with a new --state",
                self,
            )
        self.displaced = displaced
        if held and not self._ownership.holds(self._view.claim):
            raise RunLostError(f"{self} has another sender")

    def _confirm(self, run: Run, after: float) -> bool:
        """Read the run back. False if that has to wait for the budget."""
        if not self._see(run, max(after, self.confirmed_at)):
            return False
        view = self._view
        is_free = view.counted or view.length <= self.cursor.saved.length
        if not is_free and not self._may_query(bool(self._flying) and view.stored < view.length):
            return False
        before, shown = self.cursor.saved.rows, self.cursor.saved.length
        self.cursor.confirm(run.read_back(self.cursor.saved.length))
        self.confirmed_at, now = self.inspected_at, time.monotonic()
        if self.cursor.saved.rows > before or self._view.length > self._known_length:
            self._waiting_since = now
        self._known_length = self._view.length
        if self._flying and self.cursor.saved.rows >= self._flying[1]:
            self._flying = None
        if self._view.length <= self.cursor.saved.length:
            self._lagging_since = None
        elif self._lagging_since is None or self.cursor.saved.length > shown:
            self._lagging_since = now
        # Rows that the tracker knows of and does not show yet would be doubled by ours.
        is_stalled = now - self._waiting_since > self._timings.rows_stalled
        if self._flying and is_stalled and self._lagging_since is None:
            seconds = self._timings.rows_stalled
            raise TrackerError(f"it does not show rows that were sent {seconds:.0f} s ago")
        return True

    def _source_is_agreed(self) -> bool:
        trial_journal, record = self.trial_journal, self.trial_journal.record
        recorded = self._view.claim.source if self._view.claim else ""
        if record.source_agreed and recorded not in ("", record.source):
            raise TrackerDeniedError(
                f"it was read from {recorded}, and the trial's other run from {record.source}",
                "delete one of the two runs",
            )
        if not record.source_agreed and (source := recorded or record.source):
            trial_journal.recorded_source = trial_journal.recorded_source or source
            return False
        return not (trial_journal.reread_wanted or trial_journal.rereading)

    # Deciding

    def _details(self) -> Details:
        record = self.trial_journal.record
        state = record.state or self._state_unless_told or "running"
        unsent = self.cursor.pending or self.cursor.saved.checkpoints < record.checkpoints
        if state in _ENDS and unsent:
            state = "running"
        fingerprint = digest(record.details.fingerprint, record.step_key, state)[:16]
        return replace(
            record.details, step_key=record.step_key, state=state, fingerprint=fingerprint
        )

    def _shows(self, details: Details) -> bool:
        ended = details.state if details.state in _ENDS else None
        if self._is_end_stale:
            return False
        if self._told[0] not in ("", details.fingerprint):
            return False  # other details are on their way, and would land on top of these
        return (self._view.fingerprint, self._view.ended) == (details.fingerprint, ended)

    def _has_work(self, run: Run) -> bool:
        shown = self._shows(self._details())
        if shown:
            self._told = ("", 0.0)
        return bool(
            not shown
            or self.cursor.pending
            or self.cursor.saved.checkpoints < self.trial_journal.record.checkpoints
            or self._takeovers != self.trial_journal.takeovers
            or getattr(run, "incomplete", None)
        )

    def _next_claim(self) -> Claim:
        return self._ownership.next_claim(self._view.claim, self.trial_journal.record.source or "")

    def _is_full(self) -> bool:
        return bool(self._flying) and self._last_sent() > (
            self.cursor.saved.rows + _MOST_ROWS_IN_FLIGHT
        )

    def _last_sent(self) -> int:
        return self._flying[1] if self._flying else 0

    # Writing. Each of these tells whether it did anything.

    def _secure(self, run: Run) -> bool:
        shown, takeovers = self._view.claim, self.trial_journal.takeovers
        claim = self._next_claim()
        if claim != shown:
            run.claim(claim)
            self.confirmed_at = self.inspected_at = self.surveyed_at = 0.0
            if shown and not self._ownership.holds(shown) and self.tracker.lag:
                self._quiet_until = time.monotonic() + self._timings.lease + self.tracker.lag
                if self._taken_over_at is None:
                    self._taken_over_at = self.cursor.saved.length
                else:
                    self.cursor.doubt(self._taken_over_at)
        self.cursor.change(claim=claim)
        if self._said_displaced:
            log.info("this node has taken %s back", self)
        if takeovers != self._takeovers and self.has_ended and hasattr(run, "show"):
            self._is_end_stale = True  # the new attempt may be over already, and have last words
        self._takeovers, self.displaced, self._said_displaced = takeovers, False, False
        return claim != shown

    def _write(self, run: Run) -> bool:
        if self._view.length > self.cursor.saved.length and not self._flying:
            self._lagging_since = self._lagging_since or time.monotonic()
            return False
        try:
            return self._update(run) or self._send(run) or self._note(run) or self._mend(run)
        finally:
            self._show_set_aside(run)

    def _show_set_aside(self, run: Run) -> None:
        causes = dict(getattr(run, "set_aside", {}))  # a copy, since other threads read it
        if self.cursor.has_refused_checkpoint:
            causes = self.set_aside | causes  # a run that was opened again does not know of it
        new = [part for part in causes if part not in self.set_aside]
        for part in new[: max(0, _REFUSALS_LOGGED - len(self.set_aside))]:
            log.warning("%s refused %s, and gets the rest: %s", self, part, causes[part])
        self.set_aside = causes

    def _update(self, run: Run) -> bool:
        details, now = self._details(), time.monotonic()
        if self._shows(details):
            return False
        told, when = self._told
        if told == details.fingerprint and not self._is_end_stale:
            if (
                now - when > self._timings.rows_stalled
                and self.inspected_at > when + self._timings.rows_stalled
            ):
                raise TrackerError("it does not show the config and state that were sent")
            return False
        if not self._may_query(False):
            return False
        if details.state in _ENDS and not self._is_end_prepared:
            self._is_end_prepared = True
            if self.before_the_end(run):
                return True
        run.update(details)
        self.has_written, self._is_end_prepared, self._is_end_stale = True, False, False
        self._told = (details.fingerprint, time.monotonic())
        if not self.tracker.lag or details.state in _ENDS:
            self._inspect(run)
        return True

    def _send(self, run: Run) -> bool:
        waiting = [] if self._is_full() else self.cursor.lacking(after=self._last_sent())
        # Rows take no query, except for the first, for which an SDK may open the run.
        if not waiting or not (self.has_written or self._may_query(False)):
            return False
        rows = self._place(waiting)
        self._state_unless_told, self._is_sending, self.has_written = "running", True, True
        try:
            self.cursor.change(reach=max(self.cursor.saved.reach, rows[-1].position + 1))
            rows = rows[: run.send(rows)]
        except RowRefusedError as error:
            self.refusal = f"step {rows[0].step}: {error}"
            if self.cursor.refused < _REFUSALS_LOGGED:
                log.warning("%s refused a row, which is set aside: %s", self, self.refusal)
            self.cursor.refuse(waiting[0])
            return True
        if not self.tracker.lag:
            self.cursor.confirm(Receipt(row.id, row.position, row.attempt) for row in rows)
            return True
        if not self._flying:
            self._waiting_since = time.monotonic()
            self.confirmed_at = max(self.confirmed_at, self.inspected_at)
        self._flying = (rows[-1], waiting[len(rows) - 1].number)
        return True

    def _place(self, waiting: list[PendingRow]) -> list[Row]:
        if self._flying:
            start, attempt, begins = self._flying[0].position + 1, self._flying[0].attempt, False
        else:
            start, attempt = self.cursor.saved.length, self.cursor.saved.attempt
            # A run that is ahead of the logs shows that the trial was restored to an older state.
            begins = attempt == 0 or not self.cursor.is_continued_here()
        rows = []
        for position, row in enumerate(waiting, start):
            attempt += begins or row.begins_attempt
            begins = False
            rows.append(_row(row, position, attempt))
        directory = self.trial_journal.record.directory
        return [with_media(row, directory) for row in rows] if directory else rows

    def _note(self, run: Run) -> bool:
        number = self.cursor.saved.checkpoints + 1
        if number > self.trial_journal.record.checkpoints or time.monotonic() < self._note_again_at:
            return False
        if not self._may_query(False):
            return False
        refusals = len(getattr(run, "set_aside", ()))
        try:
            run.note(self.trial_journal.journal.checkpoint(self.trial_journal.number, number))
        except TrackerError:
            # Failing drops the rows in flight, so let them through before the next try.
            self._note_again_at = time.monotonic() + self._timings.confirm
            raise
        if len(getattr(run, "set_aside", ())) > refusals:
            self.cursor.refuse_checkpoint(number)
        self.cursor.change(checkpoints=number)
        self.cursor.confirmations += 1
        return True

    def _mend(self, run: Run) -> bool:
        """Offer again the rows of which the server has refused a part at an earlier start."""
        if not (ids := getattr(run, "incomplete", None)) or not self._may_query(False):
            return False
        rows = self.trial_journal.journal.rows(self.trial_journal.number, ids)
        run.mend([_row(row, 0, 0) for row in rows])  # type: ignore[attr-defined]
        self.cursor.confirmations += 1
        return True


def _row(row: PendingRow, position: int, attempt: int) -> Row:
    entry = row.entry
    return Row(
        row.id, position, attempt, entry.step, entry.step_key, entry.time, entry.timed, entry.values
    )
