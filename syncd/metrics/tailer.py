"""Follows one trial directory, and keeps its journal up to date."""

import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from syncd.capture.joining import JoinedTrial
from syncd.capture.trial import Stamp, Trial
from syncd.capture.writers import Writers
from syncd.errors import SyncdError
from syncd.metrics import counting
from syncd.metrics.identity import content_of, digest
from syncd.metrics.journal import JournalError
from syncd.metrics.logs import Log, open_log
from syncd.metrics.media import Spool
from syncd.metrics.protocol import Checkpoint, Details
from syncd.metrics.readers import Catalog, Description, Source, Sources, describe, names
from syncd.metrics.readers.offline import COUNTED
from syncd.metrics.readers.printed import PrintedCatalog
from syncd.metrics.readers.protocol import Batch, Record
from syncd.metrics.readers.saved_settings import saved_settings
from syncd.metrics.records import Bookmark, TrialState
from syncd.metrics.trial_journal import TrialJournal, TrialJournals
from syncd.status import State

log = logging.getLogger(__name__)

Event = State | Literal["attempt"] | Checkpoint

_TURN_SECONDS = 0.25  # so that a long backlog holds up no other trial
_RECHECK_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_SKIPS_LOGGED = 5
_OMISSIONS_LOGGED = 20


@dataclass(frozen=True, slots=True)
class TailerOptions:
    catalog: Catalog
    step_key: str | None
    single_run: bool
    settle: float
    writers: Writers

    anonymous: bool
    """There is no experiment, so a trial is known by its path and its first row."""


class _OtherTrialError(Exception):
    """The directory turned out to hold another trial than its journal does."""


class Tailer:
    """Any thread may set `trial` and add to `events`. The reading thread does the rest."""

    def __init__(self, name: str, options: TailerOptions) -> None:
        self.name = name
        self.trial: Trial | None = None
        self.forgotten = False
        self.events: deque[Event] = deque()
        self.trial_journal: TrialJournal | None = None

        self.errors: dict[str, str] = {}
        """Why a log cannot be read, by its path. "" stands for the whole trial."""

        self.read_at = 0.0
        """All that was written before this monotonic time is read, unless `settling`."""

        self.read_from: Trial | None = None
        """The newest `trial` that has been read to its end."""

        self.behind = False
        self.settling = False
        """A log is being rewritten, or ends in a record that may be unfinished."""

        self._options = options
        self._announced: State | None = None
        self._step_key_checked = False
        self._step_keys: set[str] = set()
        self._fractional: set[str] = set()
        self._spools: dict[TrialJournal, Spool] = {}
        self._paths: set[str] = set()
        self._omitted: set[str] = set()
        self._exhausted: dict[str, Stamp] = {}
        self._rewritten_at: dict[str, float] = {}
        self._unchanged: dict[str, tuple[Stamp, float]] = {}

    def detach(self) -> None:
        """Start afresh at the next turn, since the journal is gone."""
        self.trial_journal, self.read_at = None, 0.0

    def turn(self, trial_journals: TrialJournals) -> float | None:
        """Read for a while. Returns the seconds until the next turn, or None to wait for news."""
        started = time.monotonic()
        # Taken in this order, an event follows every row that was written before it.
        events, trial = len(self.events), self.trial
        if trial is None:
            return None
        if self.forgotten and self.trial_journal and self.trial_journal.record.name != self.name:
            self.trial_journal = None  # it is now a part of another trial, which reads on
            return None
        try:
            trial = _with_fresh_logs(trial, self._paths)
            description = describe(trial)
            trial_journal = self._journal_for(trial, description, trial_journals)
            rows = trial_journal.record.rows
            if description.announced:  # only the callback writes media
                trial_journal.change(directory=str(trial.directory))
            caught_up = self._read(trial, trial_journal, trial_journals, started + _TURN_SECONDS)
        except _OtherTrialError:
            return 0.0
        description = describe(trial, trial_journal.record.source)
        if isinstance(self._options.catalog, PrintedCatalog):  # other runs keep their fingerprints
            config = {**saved_settings(trial), **description.config}
            description = dataclasses.replace(description, config=config)
        if trial_journal.record.rows > rows and not (self._announced or description.announced):
            trial_journal.change(announced=None)  # an earlier process said that, of earlier rows
        trial_journal.change(
            details=_details(trial, description, trial_journal.record.details),
        )
        if caught_up and trial_journal.record.identity and not self._rewritten_at:
            self._apply(events, description, trial_journal)
        is_named = trial.named or bool(description.announced)
        trial_journal.change(named=is_named or self._is_the_jobs(trial_journal.record))
        if not caught_up:
            return 0.0
        self._check_step_key(trial_journal)
        if self.settling:
            return _RECHECK_SECONDS
        # Closing a log changes nothing that a scan would see.
        return _RETRY_SECONDS if self.errors or self._paths - self._exhausted.keys() else None

    def report(self, path: str, error: object) -> None:
        if self.errors.get(path) != str(error):
            log.warning("%s", error)
        self.errors = {**self.errors, path: str(error)}

    def _journal_for(
        self, trial: Trial, description: Description, trial_journals: TrialJournals
    ) -> TrialJournal:
        trial_journal = self.trial_journal or trial_journals.named(self.name)
        record = trial_journal.record if trial_journal else None
        if record and (record.name, record.home) != (self.name, _home_of(trial)):
            trial_journal = None  # folders were joined, or have fallen apart
        if self._options.anonymous:
            trial_journal = trial_journal or trial_journals.of("", self.name)
        elif description.trial_id and not trial.named:
            trial_journal = trial_journals.of(description.trial_id, self.name)
        elif trial_journal is None:
            trial_journal = trial_journals.of(self.name or ".", self.name)
        return self._use(trial_journal, trial)

    def _use(self, trial_journal: TrialJournal, trial: Trial) -> TrialJournal:
        earlier = self.trial_journal
        if trial_journal is not earlier:
            if earlier and earlier.record.name == self.name:
                earlier.followed = False
            if earlier and _home_of(trial) and not earlier.record.rows:  # saves came before logs
                for number in range(1, earlier.record.checkpoints + 1):
                    trial_journal.note(earlier.journal.checkpoint(earlier.number, number))
                if earlier.record.named:  # nothing else would end the run that they began
                    earlier.change(announced="finished", state="finished")
            self.trial_journal, self._exhausted = trial_journal, {}
        trial_journal.change(name=self.name, home=_home_of(trial))
        return trial_journal

    def _is_the_jobs(self, record: TrialState) -> bool:
        """Whether a trial without rows is to have a run. One save may only be ahead of the logs."""
        saves_on = not self.name and record.checkpoints > 1
        return self._options.single_run and bool(record.source or record.announced or saves_on)

    def _apply(self, events: int, description: Description, trial_journal: TrialJournal) -> None:
        for event in list(self.events.copy())[:events]:
            if isinstance(event, Checkpoint):
                trial_journal.note(event)
            elif event == "attempt":
                self._announced = "running"
                trial_journal.change(attempt_due=True)
                trial_journal.takeovers += 1
            else:
                self._announced = event
        announced = description.announced or self._announced or trial_journal.record.announced
        if announced == "running":  # a callback that was killed could not take it back
            announced = self._announced or announced
        # Files that say "running" only say that they know of no end.
        stated = None if description.state == "running" else description.state
        trial_journal.change(announced=announced, state=announced or stated)
        for _ in range(events):
            self.events.popleft()

    def _read(
        self,
        trial: Trial,
        trial_journal: TrialJournal,
        trial_journals: TrialJournals,
        deadline: float,
    ) -> bool:
        options = self._options
        record = trial_journal.record
        begun = bool(record.rows or record.source_agreed)
        sources = options.catalog.sources(
            trial, record.source, anonymous=options.anonymous, begun=begun
        )
        files = sources.files if sources else ()
        self._keep_only({source.path for source in files})
        for path in trial_journal.bookmarks.keys() - {s.lineage or s.path for s in files}:
            trial_journal.rewind(path)
        self._log_omissions(trial, sources)
        if sources:
            trial_journal.change(source=sources.choice)
        settling = False
        for found in files:
            path, reader = found.path, options.catalog.reader(found.path, found.reader)
            # The journal knows a log by its lineage, if it has one.
            source = dataclasses.replace(found, path=found.lineage or path)
            source = self._keep_apart(source, trial_journal)
            step_key = options.step_key or source.step_key
            bookmark = trial_journal.bookmarks.get(source.path)
            if source.step_key and bookmark and bookmark.step is not None:
                step_key = bookmark.step_key  # more rows must not change a log's axis
            try:
                with open_log(trial.directory, path, reader, step_key) as opened:
                    outcome = self._read_log(
                        opened, source, trial_journal, trial_journals, deadline
                    )
            except (FileNotFoundError, NotADirectoryError):
                outcome = "read"
            except JournalError:
                raise
            except (OSError, SyncdError) as error:
                self.report(path, f"cannot read {trial.directory / path}: {error}")
                continue
            self.errors = {other: why for other, why in self.errors.items() if other != path}
            if outcome == "more":
                return False
            settling |= outcome == "settling"
        self.settling = settling
        return True

    def _keep_apart(self, source: Source, trial_journal: TrialJournal) -> Source:
        """A log that gains a prefix is read again, so that its new curves are whole."""
        bookmark = trial_journal.bookmarks.get(source.path)
        if bookmark is None or bookmark.prefix == source.prefix:
            return source
        if len(bookmark.prefix) > len(source.prefix):  # the log that it clashed with is gone
            return dataclasses.replace(source, prefix=bookmark.prefix)
        if bookmark.records:
            log.info(
                "%s has the same keys as a log beside it, so its curves are now under %s",
                self._where(source.path), source.prefix,
            )  # fmt: skip
        trial_journal.rewind(source.path)
        return source

    def _keep_only(self, paths: set[str]) -> None:
        self._paths = paths
        self.errors = {path: why for path, why in self.errors.items() if path in paths}
        for memory in (self._exhausted, self._rewritten_at, self._unchanged):
            for path in memory.keys() - paths:
                del memory[path]

    def _read_log(
        self,
        opened: Log,
        source: Source,
        trial_journal: TrialJournal,
        trial_journals: TrialJournals,
        deadline: float,
    ) -> Literal["read", "more", "settling"]:
        path, name = opened.path, source.path
        if name in trial_journal.bookmarks and self._exhausted.get(path) == opened.stamp:
            return "read"
        bookmark = trial_journal.bookmarks.get(name, Bookmark())
        if moved := opened.find_place(bookmark):
            trial_journal.bookmarks[name] = moved  # saved with the next batch
        elif not opened.extends(bookmark):
            # Part way through a rewrite, a log can hold lines that are half old and half new.
            noticed = self._rewritten_at.setdefault(path, time.monotonic())
            if time.monotonic() - noticed < self._options.settle and not self._at_rest(
                opened, path
            ):
                return "settling"
            trial_journal.rewind(name)
        self._rewritten_at.pop(path, None)

        def journal(batch: Batch, seal: bytes | None) -> None:
            self._journal(batch, seal, opened, source, trial_journal, trial_journals)

        while True:
            bookmark = trial_journal.bookmarks.get(name, Bookmark())
            if (found := opened.read(bookmark)) is None:
                return "settling"
            batch, seal = found
            if batch.offset == bookmark.offset:
                return self._read_tail(opened, path, bookmark, journal)
            journal(batch, seal)
            self._log_skips(path, batch, bookmark)
            if time.monotonic() > deadline:
                return "more"

    def _journal(
        self,
        batch: Batch,
        seal: bytes | None,
        opened: Log,
        source: Source,
        trial_journal: TrialJournal,
        trial_journals: TrialJournals,
    ) -> None:
        catalog, path = self._options.catalog, opened.path
        # An anonymous trial is known by its first row with a number, and has no rows before it.
        numbers = [
            row for row in batch.records if len(row.values) > len(row.media) + bool(row.media)
        ]
        if not (numbers or trial_journal.record.identity):
            batch = dataclasses.replace(batch, records=())
        if batch.records and not trial_journal.bookmarks.get(source.path, Bookmark()).records:
            if numbers:
                self._check_identity(numbers[0], path, trial_journals)
            self._log_step_key(path, batch)
        if catalog.is_table(path):
            self._log_fractions(path, batch)
            batch = counting.through_epochs(batch, source, trial_journal)
        elif batch.step_key == COUNTED and names.is_offline_log(path):
            batch = counting.through_slices(batch, source, trial_journal)
        spool = self._spool(trial_journal) if any(row.media for row in batch.records) else None

        def tidy(record: Record, source: Source) -> Record:
            tidied = catalog.tidy(record, source)
            return (
                spool.attach(tidied, source.prefix, opened.directory)
                if spool and record.media
                else tidied
            )

        written = min(opened.stamp.mtime_ns / 1e9, time.time())
        trial_journal.add(source, batch, seal=seal, written=written, tidy=tidy)

    def _spool(self, trial_journal: TrialJournal) -> Spool:
        if trial_journal not in self._spools:
            path = trial_journal.journal.path
            name = digest(path.name, trial_journal.record.identity)[:16]
            self._spools[trial_journal] = Spool(path.parent / "media" / name, self.name)
        spool = self._spools[trial_journal]
        trial_journal.change(directory=str(spool.directory))
        return spool

    def _read_tail(
        self,
        opened: Log,
        path: str,
        bookmark: Bookmark,
        journal: Callable[[Batch, bytes | None], None],
    ) -> Literal["read", "settling"]:
        if bookmark.offset < opened.stamp.size:
            if not self._settled(opened, path):
                return "settling"
            if opened.has_writer(self._options.writers):
                return "read"
            if (found := opened.read(bookmark, closed=True)) is None:
                return "settling"
            # The bookmark stays before an unterminated record, since it may yet be continued.
            journal(found[0], None)
            self._log_skips(path, found[0], bookmark)
        self._exhausted[path] = opened.stamp
        return "read"

    def _at_rest(self, opened: Log, path: str) -> bool:
        return opened.has_writer(self._options.writers) is False or self._settled(opened, path)

    def _settled(self, opened: Log, path: str) -> bool:
        # The file's own time may come from another host's clock, and lie in the future.
        stamp, since = self._unchanged.get(path, (None, 0.0))
        if stamp != opened.stamp:
            since = time.monotonic()
            self._unchanged[path] = (opened.stamp, since)
        age = max(time.monotonic() - since, time.time() - opened.stamp.mtime_ns / 1e9)
        return age >= self._options.settle

    def _check_identity(self, first: Record, path: str, trial_journals: TrialJournals) -> None:
        """Whose log this is can be told for sure only now that it has a first row."""
        trial, trial_journal = self.trial, self.trial_journal
        if trial is None or trial_journal is None:
            return
        if not self._options.anonymous:
            trial = _with_fresh_logs(trial, [path])
            self._journal_for(trial, describe(trial), trial_journals)
        elif trial_journal.record.origin in (None, path):
            name = trial.homes[0] if isinstance(trial, JoinedTrial) else self.name
            identity = digest(name, content_of(first, ("", "")))
            self._use(trial_journals.of(identity, self.name), trial).change(origin=path)
        if self.trial_journal is not trial_journal:
            raise _OtherTrialError

    def _check_step_key(self, trial_journal: TrialJournal) -> None:
        key, marks = self._options.step_key, trial_journal.bookmarks.values()
        if not key or self._step_key_checked or not any(mark.records for mark in marks):
            return
        self._step_key_checked = True
        if not any(mark.step is not None and mark.step_key == key for mark in marks):
            log.warning(
                "no row of %s so far has a whole number under %r; check --step-key",
                self.name or "the root", key,
            )  # fmt: skip

    def _log_omissions(self, trial: Trial, sources: Sources | None) -> None:
        if len(self._omitted) > _OMISSIONS_LOGGED:
            return
        for path, why in self._options.catalog.passed_over(trial, sources):
            if path in self._omitted:
                continue
            self._omitted.add(path)
            if len(self._omitted) > _OMISSIONS_LOGGED:
                where = self.name or "the root"
                log.warning("more files of %s are not read; --dry-run names them all", where)
                return
            log.warning("not reading rows from %s: %s", self._where(path), why)

    def _log_step_key(self, path: str, batch: Batch) -> None:
        key = next((row.step_key or "step" for row in batch.records if row.step is not None), "")
        if key not in self._step_keys:
            self._step_keys.add(key)
            log.info("the step of %s is %s", self._where(path), key or "the row's number")

    def _log_fractions(self, path: str, batch: Batch) -> None:
        steps = (row.values.get(row.step_key or "") for row in batch.records if row.step is None)
        if path not in self._fractional and any(isinstance(step, float) for step in steps):
            self._fractional.add(path)
            log.warning(
                "%s has fractions under %s, its step, so those rows go to the last whole one; "
                "log a step that is a whole number",
                self._where(path), batch.step_key,
            )  # fmt: skip

    def _where(self, path: str) -> str:
        return f"{self.name}/{path}".lstrip("/")

    def _log_skips(self, path: str, batch: Batch, before: Bookmark) -> None:
        for skip in batch.skipped[: max(0, _SKIPS_LOGGED - before.skipped)]:
            log.warning("skipped line %d of %s: %s", skip.line, self._where(path), skip.reason)


def _home_of(trial: Trial) -> str | None:
    return trial.home if isinstance(trial, JoinedTrial) else None


def _with_fresh_logs(trial: Trial, paths: Iterable[str]) -> Trial:
    """The trial with these stamps renewed, since a description is only as new as its stamps."""
    files = dict(trial.files)
    for path in files.keys() & paths:
        with contextlib.suppress(OSError):  # reading it will tell
            files[path] = Stamp.of((trial.directory / path).stat())
    return dataclasses.replace(trial, files=files)


def run_name(trial: Trial, description: Description) -> str:
    if trial.named:
        return trial.name
    return description.name or trial.name or trial.directory.name


def _details(trial: Trial, description: Description, known: Details) -> Details:
    # A config file is empty for a moment whenever it is written again.
    details = Details(
        name=run_name(trial, description),
        group=description.group,
        tags=tuple(description.tags),
        notes=description.notes,
        config=dict(description.config) or known.config,
    )
    details = replace(details, fingerprint=digest(details.name, details.group, details.tags,
                                                  details.notes, details.config)[:16])  # fmt: skip
    return known if details.fingerprint == known.fingerprint else details
