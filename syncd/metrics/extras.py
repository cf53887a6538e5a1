"""Brings a run what it shows beside its rows, in the gaps that the rows leave.

None of it counts for "all is safe". It never claims a run, never queues for a query, and its
failures are no failures of the rows.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from syncd.base.redaction import redact
from syncd.base.timing import Timings
from syncd.metrics.consoles import Console
from syncd.metrics.protocol import Attempt, Checkpoint, Extras, Printed, Run, Sample
from syncd.metrics.sender import Sender
from syncd.metrics.surroundings import Surroundings

log = logging.getLogger(__name__)


class _Labels(NamedTuple):
    attempts: tuple[Attempt, ...] = ()
    checkpoint: Checkpoint | None = None
    alert: str | None = None


class ExtrasSender:
    """The thread that has the sender's turn calls it. Any thread may call `has_news`."""

    def __init__(
        self,
        sender: Sender,
        surroundings: Surroundings,
        timings: Timings,
        on_error: Callable[[Exception], object],
    ) -> None:
        self._sender = sender
        self._surroundings = surroundings
        self._timings = timings
        self._on_error = on_error
        self._is_active = self._has_failed = False
        self._tried_at = -math.inf
        self._labels = _Labels()
        self._sampled_until, self._stopped_at = 0.0, math.inf
        self._sizes: dict[str, int] = {}
        self._run: Run | None = None
        self._printed: dict[str, int] = {}
        sender.before_the_end = self._before_the_end

    def has_news(self) -> bool:
        if not self._is_wanted():
            return False
        labels = self._current_labels()
        return bool(labels != self._labels or self._samples(labels) or self._consoles(labels))

    def turn(self, hurried_since: float | None, has_spare: Callable[[], bool]) -> None:
        """`has_spare` tells whether the budget has queries that no row wants."""
        self._is_active |= self._sender.has_written
        self._follow_the_state()
        due_since = max(time.monotonic() - self._timings.extras / 2, hurried_since or -math.inf)
        is_due = self._tried_at < due_since or (
            not self._has_failed and self._current_labels() != self._labels
        )
        if is_due and self.has_news():
            self._show(lambda: self._sender.lend(has_spare), is_last=False)

    def _before_the_end(self, run: Run) -> bool:
        self._is_active = True
        self._follow_the_state()
        if has_news := self.has_news():
            self._show(lambda: run, is_last=True)
        return has_news

    def _follow_the_state(self) -> None:
        """What the machine does while a trial is paused or over is not that trial's doing."""
        if self._sender.trial_journal.record.state not in (None, "running"):
            self._stopped_at = min(self._stopped_at, time.time())
        elif self._stopped_at < math.inf:
            self._sampled_until, self._stopped_at = time.time(), math.inf

    def _is_wanted(self) -> bool:
        """A run that had ended before this daemon began is left alone."""
        sender = self._sender
        return sender.takes_extras and (self._is_active or not sender.has_ended)

    def _show(self, borrow: Callable[[], Run | None], *, is_last: bool) -> None:
        try:
            if not (run := borrow()):
                return
            if run is not self._run:  # what the earlier one had not sent is lost
                self._printed, self._sizes = dict(run.printed()), {}  # type: ignore[attr-defined]
            labels = self._current_labels()
            samples, consoles = self._samples(labels), self._consoles(labels)
            printed = tuple(filter(None, map(self._new_text, consoles)))
            self._sampled_until = samples[-1].time if samples else self._sampled_until
            run.show(Extras(*labels, samples, printed, is_last))  # type: ignore[attr-defined]
        except Exception as error:
            self._on_error(error)
            level = logging.DEBUG if self._has_failed else logging.INFO
            log.log(
                level, "%s may lack some of its console, system metrics or labels: %s",
                self._sender, redact(str(error)), exc_info=self._has_failed,
            )  # fmt: skip
            self._run, self._has_failed = None, True
        else:
            self._run, self._has_failed, self._labels = run, False, labels
            self._printed |= {text.console: text.end for text in printed}
            self._sizes = self._sizes | {console.name: console.size for console in consoles}
        self._tried_at = time.monotonic()

    def _current_labels(self) -> _Labels:
        record, surroundings = self._sender.trial_journal.record, self._surroundings
        return _Labels(
            surroundings.attempts(record.name, is_active=self._is_active),
            surroundings.newest.get(record.name),
            surroundings.store_alert() or ("paused" if record.state == "paused" else None),
        )

    def _samples(self, labels: _Labels) -> tuple[Sample, ...]:
        name, span = self._sender.trial_journal.record.name, (self._sampled_until, self._stopped_at)
        return self._surroundings.samples_of(name, *span) if labels.attempts else ()

    def _consoles(self, labels: _Labels) -> list[Console]:
        """Those that have changed."""
        trial = self._sender.trial_journal
        consoles = self._surroundings.consoles(
            trial.record.name, trial.bookmarks, is_ours=bool(labels.attempts)
        )
        return [console for console in consoles if self._sizes.get(console.name) != console.size]

    def _new_text(self, console: Console) -> Printed | None:
        start = self._printed.get(console.name, 0)
        if start <= console.size:
            return console.since(start)
        if console.name in self._sizes:  # it was emptied, and begins with the same line again
            self._printed[console.name] = 0
            return console.since(0)
        return Printed(console.name, "[syncd: restored to an earlier state]\n", console.size)
