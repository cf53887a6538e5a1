"""A trial's part of the journal: turns records into rows, each once, and finds their attempts."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from syncd.metrics.identity import content_of, row_id
from syncd.metrics.journal import Journal, PendingRow
from syncd.metrics.protocol import Checkpoint, Details
from syncd.metrics.readers import Source, names
from syncd.metrics.readers.protocol import Batch, Record
from syncd.metrics.records import Bookmark, StoredRow, TrialState

_MOST_KINDS_OF_ROW = 64


class TrialJournal:
    """Only the reading thread changes it. Senders look at `record`, and leave requests."""

    def __init__(self, journal: Journal, number: int, record: TrialState) -> None:
        self.journal = journal
        self.number = number
        self.record = record
        self.bookmarks = journal.bookmarks(number)

        self.takeovers = 0
        """How often this process was told that the trial now runs here."""

        self.followed = False
        """The trial's directory is still there, and still holds this trial."""

        self.recorded_source: str | None = None
        """A sender's request: its run has this source on record."""

        self.reread_wanted = False
        """A sender's request: its run lacks rows whose values were pruned."""

        self.rereading = False
        self.refills = 0
        """Grows whenever pruned rows get their values back."""

    def change(self, **fields: Any) -> None:
        record = replace(self.record, **fields)
        if record != self.record:
            self.journal.save_trial(self.number, record)
            self.record = record

    def grant_requests(self) -> None:
        source = self.recorded_source
        if source and not self.record.source_agreed:
            if source != self.record.source:
                self._clear()
                self.rereading = True
            self.change(source=source, source_agreed=True)
        if self.reread_wanted:
            self._reread()

    def rewind(self, path: str) -> None:
        self.journal.rewind(self.number, path)
        if (bookmark := self.bookmarks.pop(path, None)) and bookmark.skipped:
            self.change(skipped=self.record.skipped - bookmark.skipped)

    def _reread(self) -> None:
        self.journal.rewind(self.number)
        self.bookmarks = {}
        self.change(skipped=0, pruned=0)
        self.rereading = True
        self.reread_wanted = False

    def _clear(self) -> None:
        """Drop all rows. Their numbers are not used again, so cursors stay valid."""
        self.journal.clear_rows(self.number)
        self.bookmarks = {}
        self.change(
            dropped=self.record.rows, skipped=0, pruned=0, attempt_groups=(), last_steps={},
            step_key=None, first_step=None, last_step=None,
        )  # fmt: skip

    def prune(self, through: int) -> None:
        if through > (after := self.record.pruned):
            self.change(pruned=through)
            self.journal.prune(self.number, after, through)

    def note(self, checkpoint: Checkpoint) -> None:
        record = replace(self.record, checkpoints=self.record.checkpoints + 1)
        with self.journal.transaction():
            if not self.journal.add_checkpoint(self.number, record.checkpoints, checkpoint):
                return
            self.journal.save_trial(self.number, record)
        self.record = record

    def add(
        self,
        source: Source,
        batch: Batch,
        *,
        seal: bytes | None,
        written: float,
        tidy: Callable[[Record, Source], Record],
    ) -> None:
        """Journal the new rows of a batch, and move the bookmark past it unless `seal` is None."""
        bookmark = self.bookmarks.get(source.path, Bookmark())
        ids, counts = self._identify(source, batch)
        known = self.journal.known(self.number, ids)
        attempts = _Attempts(self.record, source)
        rows, number, step, step_key = [], self.record.rows, bookmark.step, bookmark.step_key
        for index, (row, raw) in enumerate(zip(ids, batch.records, strict=True), bookmark.records):
            if raw.step is not None:
                step, step_key = raw.step, raw.step_key or "step"
            if known.get(row) or not (values := dict(tidy(raw, source).values)):
                continue
            entry = StoredRow(
                step=index if step is None else step,
                step_key=step_key,
                time=written if raw.time is None else raw.time,
                timed=raw.time is not None,
                values=values,
            )
            if row in known:
                rows.append(PendingRow(0, row, False, entry))
            else:
                number += 1
                rows.append(PendingRow(number, row, attempts.begins(raw, entry.step), entry))

        record = replace(attempts.record(), rows=number)
        if rows and record.step_key is None:
            record = replace(record, step_key=rows[0].entry.step_key)
        with self.journal.transaction():
            if seal is not None:
                record = replace(record, skipped=record.skipped + len(batch.skipped))
                bookmark = Bookmark(
                    batch.offset, batch.memo, seal, bookmark.records + len(ids), step,
                    step_key, bookmark.skipped + len(batch.skipped), source.prefix,
                )  # fmt: skip
                self.journal.save_bookmark(self.number, source.path, bookmark)
                self.journal.save_occurrences(self.number, source.path, counts)
            self.journal.add_rows(self.number, rows)
            self.journal.save_trial(self.number, record)
        self.bookmarks[source.path] = bookmark
        self.record = record
        self.refills += not all(known.values())

    def _identify(self, source: Source, batch: Batch) -> tuple[Sequence[int], dict[int, int]]:
        scope = (source.prefix, source.attempt_group)
        contents = [content_of(record, scope) for record in batch.records]
        counts = self.journal.occurrences(self.number, source.path, contents)
        ids = []
        for content in contents:
            counts[content] = counts.get(content, 0) + 1
            ids.append(row_id(content, counts[content]))
        return ids, counts


class TrialJournals:
    """All the trials of a journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_identity: dict[tuple[str, str], TrialJournal] = {}
        self._by_name: dict[str, TrialJournal] = {}
        for number, record in journal.trials().items():
            self._index(TrialJournal(journal, number, record))

    def all(self) -> list[TrialJournal]:
        return list(self._by_identity.values())

    def named(self, name: str) -> TrialJournal | None:
        """The newest trial that had this name."""
        return self._by_name.get(name)

    def of(self, identity: str, name: str) -> TrialJournal:
        """Find or add a trial. An empty identity is one that is not known yet."""
        if trial_journal := self._by_identity.get(_index_key(identity, name)):
            return trial_journal
        record = TrialState(name, identity, Details(name))
        return self._index(TrialJournal(self._journal, self._journal.add_trial(record), record))

    def _index(self, trial_journal: TrialJournal) -> TrialJournal:
        self._by_identity[_index_key(trial_journal.record.identity, trial_journal.record.name)] = (
            trial_journal
        )
        self._by_name[trial_journal.record.name] = trial_journal
        return trial_journal


def _index_key(identity: str, name: str) -> tuple[str, str]:
    return (identity, "" if identity else name)


class _Attempts:
    """Follows the new rows of one log, to tell which of them begin an attempt."""

    def __init__(self, record: TrialState, source: Source) -> None:
        self._record = record
        self._source = source
        # Each start opens an event file of another name, which continues the one before it.
        self._log_name = "" if names.start_time(source.path) else names.file_name(source.path)
        self._groups = record.attempt_groups
        self._due = record.attempt_due
        self._last_steps = dict(record.last_steps)
        self._first, self._last = record.first_step, record.last_step

    def begins(self, record: Record, step: int) -> bool:
        # Only rows with the same keys are compared: others may count epochs, or be logged late.
        keys = ascii((self._source.prefix, self._log_name, sorted(record.values)))
        kind = str(zlib.crc32(keys.encode()))
        begins = self._due or record.restarted or step < self._last_steps.get(kind, step)
        if self._source.attempt_group not in self._groups:
            begins |= bool(self._groups)
            self._groups += (self._source.attempt_group,)
        if begins or self._first is None:
            self._due, self._last_steps, self._first = False, {}, step
        if kind in self._last_steps or len(self._last_steps) < _MOST_KINDS_OF_ROW:
            self._last_steps[kind] = step
        self._last = step
        return begins

    def record(self) -> TrialState:
        return replace(
            self._record,
            attempt_groups=self._groups,
            attempt_due=self._due,
            last_steps=self._last_steps,
            first_step=self._first,
            last_step=self._last,
        )
