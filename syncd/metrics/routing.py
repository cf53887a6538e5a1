"""Routes the trials of one journal to the delivery workers of each tracker."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from syncd.base.sqlite import discard_database
from syncd.base.timing import Timings
from syncd.metrics.budget import budgets
from syncd.metrics.delivery import DeliveryWorkers, Route
from syncd.metrics.identity import Experiment, digest, run_key
from syncd.metrics.journal import Journal, JournalError
from syncd.metrics.protocol import Tracker
from syncd.metrics.sender import Sender, address_of
from syncd.metrics.surroundings import Surroundings
from syncd.metrics.trial_journal import TrialJournal, TrialJournals

PRUNE_ABOVE = 256 * 1024 * 1024
STOP_READING_ABOVE = 4 * 1024 * 1024 * 1024
FREE_SPACE_FLOOR = 64 * 1024 * 1024
_UNUSED_JOURNAL_SECONDS = 30 * 24 * 3600


class Router:
    """Only the reading thread calls its methods, except `routes`."""

    def __init__(
        self,
        directory: Path,
        experiment: Experiment,
        trackers: Sequence[Tracker],
        timings: Timings,
        on_request: Callable[[TrialJournal], None],
        surroundings: Surroundings | None,
    ) -> None:
        # A journal for each experiment, or a root that is used again would pass on its old rows.
        self.journal = Journal(directory / f"journal-{digest(experiment.id)[:16]}.db")
        self.deliveries: list[DeliveryWorkers] = []
        try:
            self._node = _node_name(directory / "node")
            self.trial_journals = TrialJournals(self.journal)
        except BaseException:
            self.close()
            raise
        _discard_unused(directory, keep=self.journal.path)
        self.deliveries = [
            DeliveryWorkers(tracker, budget, timings, on_request, surroundings)
            for tracker, budget in zip(trackers, budgets(trackers), strict=True)
        ]
        self._experiment = experiment
        self._timings = timings
        self._pruned_at = 0.0
        self._offered: dict[TrialJournal, object] = {}

    def close(self) -> None:
        for delivery in self.deliveries:
            delivery.close()
        self.journal.close()
        if self.journal.damaged:
            discard_database(self.journal.path)

    def routes(self) -> list[Route]:
        return [route for delivery in self.deliveries for route in delivery.routes.values()]

    def offer(self, trial_journal: TrialJournal, *, only_pending: bool = False) -> None:
        """Have the trial's runs brought up to date. A trial with nothing to show gets no run."""
        record = trial_journal.record
        news = (record, trial_journal.takeovers, trial_journal.rereading, trial_journal.refills)
        started = record.named and (record.checkpoints or record.announced)
        ended = record.announced in ("finished", "failed")
        if not (record.rows or started or ended) or self._offered.get(trial_journal) == news:
            return
        for delivery in self.deliveries:
            if trial_journal not in delivery.routes:
                key = run_key(self._experiment, record.identity)
                sender = Sender(trial_journal, delivery.tracker, key, self._node, self._timings)
                if only_pending and not sender.cursor.pending:
                    continue
                delivery.add(sender)
            delivery.wake(trial_journal)
        if not only_pending:
            self._offered[trial_journal] = news

    def make_room(self) -> None:
        """Raise unless more rows may be journaled. Those that may not are still in their logs."""
        scarce = shutil.disk_usage(self.journal.path.parent).free < FREE_SPACE_FLOOR
        crowded = scarce or self.journal.size() > PRUNE_ABOVE
        if crowded and time.monotonic() - self._pruned_at >= self._timings.journal_prune:
            self._prune()
        size = self.journal.size()
        if size > (min(PRUNE_ABOVE, FREE_SPACE_FLOOR // 8) if scarce else STOP_READING_ABOVE):
            raise JournalError(
                f"the journal {self.journal.path} may not grow beyond {size >> 20} MiB, "
                "so new rows wait in their logs",
                "free some space on its disk" if scarce else "make every tracker reachable",
            )

    def _prune(self) -> None:
        """Drop the values of rows that every run has. They served only a run's successor."""
        self._pruned_at = time.monotonic()
        for trial_journal in self.trial_journals.all():
            key = run_key(self._experiment, trial_journal.record.identity)
            addresses = (address_of(delivery.tracker, key) for delivery in self.deliveries)
            cursors = [
                self.journal.cursor(trial_journal.number, address)[1] for address in addresses
            ]
            if not trial_journal.rereading:
                trial_journal.prune(min(cursor.rows for cursor in cursors))


def _node_name(path: Path) -> str:
    """What this state directory calls itself in claims."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return uuid.UUID(path.read_text()).hex
    name = uuid.uuid4().hex
    path.write_text(name)
    return name


def _discard_unused(directory: Path, keep: Path) -> None:
    for path in directory.glob("journal-*.db"):
        with contextlib.suppress(OSError):  # it only costs space
            if path != keep and time.time() - path.stat().st_mtime > _UNUSED_JOURNAL_SECONDS:
                discard_database(path)
