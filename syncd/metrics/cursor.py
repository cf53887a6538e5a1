"""Which of a trial's rows one run has, by the run's own word."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from syncd.metrics.journal import PendingRow
from syncd.metrics.protocol import Receipt
from syncd.metrics.records import Cursor
from syncd.metrics.trial_journal import TrialJournal

_RECEIPTS_AT_ONCE = 5000
_ROWS_AT_ONCE = 1000
_BYTES_AT_ONCE = 1024 * 1024


class RunCursor:
    """A run's cursor, with the ids behind it. Only `confirm` and `refuse` move it forward."""

    def __init__(self, trial_journal: TrialJournal, address: str) -> None:
        self._trial_journal = trial_journal
        self._journal = trial_journal.journal
        self._run, self.saved = self._journal.cursor(trial_journal.number, address)

        self._refills: int | None = None
        self.refused = 0
        self.confirmations = 0
        self.has_refused_checkpoint = False
        if marks := self._journal.unmark_refused(self._run):  # each start offers them once more
            before = [-mark - 1 for mark in marks if mark < 0]
            self.change(rows=0, checkpoints=min([self.saved.checkpoints, *before]))

    @property
    def pending(self) -> int:
        record = self._trial_journal.record
        return record.rows - max(self.saved.rows, record.dropped)

    def change(self, **fields: Any) -> None:
        cursor = replace(self.saved, **fields)
        if cursor != self.saved:
            self._journal.save_cursor(self._run, cursor)
            self.saved = cursor

    def restart(self, run_id: str) -> None:
        """Begin with another run, of which nothing is known."""
        with self._journal.transaction():
            self._journal.unmark_shown(self._run, -1)
            self._journal.save_cursor(self._run, Cursor(run_id))
        self.saved, self.refused, self.has_refused_checkpoint = Cursor(run_id), 0, False

    def doubt(self, start: int) -> None:
        """Have the run read back again from this position on."""
        self.change(rows=0, length=min(start, self.saved.length))
        self._journal.unmark_shown(self._run, start)

    def confirm(self, receipts: Iterable[Receipt]) -> None:
        cursor, remaining = self.saved, iter(receipts)
        while some := list(islice(remaining, _RECEIPTS_AT_ONCE)):
            self._journal.mark_shown(self._run, some)
            last = max(some, key=lambda receipt: receipt.position)
            if last.position >= cursor.length:
                cursor = replace(cursor, length=last.position + 1, last_id=last.id)
            cursor = replace(cursor, attempt=max(cursor.attempt, *(r.attempt for r in some)))
            self.confirmations += len(some)
        self.change(length=cursor.length, last_id=cursor.last_id, attempt=cursor.attempt)
        self.advance()

    def refuse(self, row: PendingRow) -> None:
        self._journal.mark_refused(self._run, row.id)
        self.refused += 1
        self.confirmations += 1
        self.advance()

    def refuse_checkpoint(self, number: int) -> None:
        self._journal.mark_refused(self._run, -number)  # no row has a negative id
        self.has_refused_checkpoint = True

    def advance(self) -> None:
        """Move the cursor up to the first row that the run lacks."""
        last, refills = self._trial_journal.record.rows, self._trial_journal.refills
        # The cursor passes over pruned rows, so it goes back when they may have returned.
        after = self.saved.rows if refills == self._refills else 0
        if last > after:
            first = self._journal.first_unshown(self._trial_journal.number, self._run, after)
            self.change(rows=last if first is None else min(last, first - 1))
        self._refills = refills

    def lacking(self, after: int) -> list[PendingRow]:
        return self._journal.unshown(
            self._trial_journal.number, self._run, max(after, self.saved.rows),
            rows=_ROWS_AT_ONCE, size=_BYTES_AT_ONCE,
        )  # fmt: skip

    def is_continued_here(self) -> bool:
        """Whether the run's newest row is one of the trial's, so that ours follow on from it."""
        newest = self.saved.last_id
        return newest is None or bool(self._journal.known(self._trial_journal.number, [newest]))
