"""Builds the report from a daemon's status."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from syncd.base.paths import join
from syncd.capture.scanner import Scanner
from syncd.config.settings import Settings
from syncd.daemon.reporting.coverage import NOTHING, Coverages
from syncd.daemon.reporting.history import Held, TrialHistory
from syncd.daemon.reporting.report import MOST_LISTED, Report, TrialReport, TrialState
from syncd.snapshotter import SnapshotPipeline
from syncd.status import RunStatus, Status, Waiting


class ReportBuilder:
    """For one thread at a time. It asks neither the store nor a tracker."""

    def __init__(
        self,
        settings: Settings,
        ours: Sequence[Path],
        scanner: Scanner,
        snapshots: SnapshotPipeline | None,
        status: Callable[[], Status],
        history: TrialHistory,
    ) -> None:
        self._scanner, self._snapshots, self._status = scanner, snapshots, status
        self._history = history
        self._coverages = Coverages()
        inside = (path for path in ours if path.is_relative_to(settings.root))
        self._blank = Report(
            pid=os.getpid(),
            host=socket.gethostname(),
            started=time.time(),
            root=str(settings.root),
            store=snapshots.store.url if snapshots else None,
            trial=settings.trial,
            include=settings.include,
            exclude=settings.exclude,
            ours=tuple(str(path.relative_to(settings.root)) for path in inside),
        )

    def compile(self) -> tuple[Status, Report]:
        snapshots, prefix = self._snapshots, self._blank.trial or ""
        # The views come first: what changes after them is left for the reader to find.
        views = self._scanner.views
        status = self._status()
        coverage = self._coverages.of(views)
        waiting: dict[str, list[Waiting]] = defaultdict(list)
        for item in status.waiting:
            waiting[item.trial].append(item)
        names = {join(prefix, trial) for trial in views if coverage[trial] != NOTHING}
        names.update(waiting, (name for name, runs in status.runs.items() if runs))
        is_failing = bool(snapshots and snapshots.error)
        held = self._history.held
        trials = tuple(
            _trial(
                name, held.get(name, Held()), waiting[name], status.runs.get(name, ()), is_failing
            )
            for name in sorted(names)
        )
        return status, replace(
            self._blank,
            root_inode=views[""].listings[""].stamp.inode if "" in views else 0,
            snapshot=status.snapshot,
            problems=status.problems,
            warnings=status.warnings,
            rests_on_settle_time=status.rests_on_settle_time,
            upload=snapshots.upload_progress() if snapshots else (0, 0),
            trials=trials,
            coverage=coverage,
        )


def _trial(
    name: str, held: Held, waiting: list[Waiting], runs: Sequence[RunStatus], store_fails: bool
) -> TrialReport:
    state: TrialState = "waiting" if waiting or any(run.pending for run in runs) else "safe"
    if any(store_fails or item.is_alarming for item in waiting) or any(map(_fails, runs)):
        state = "failing"
    return TrialReport(
        name=name,
        state=state,
        snapshot=held.snapshot,
        snapshot_time=held.time,
        checkpoint=held.checkpoint,
        waiting=tuple(sorted(waiting, key=lambda w: (not w.is_alarming, -w.size))[:MOST_LISTED]),
        waiting_count=len(waiting),
        waiting_size=sum(item.size for item in waiting),
        runs=tuple(runs),
    )


def _fails(run: RunStatus) -> bool:
    return bool(run.refused or (run.pending and (run.error or run.displaced)))
