"""Draws a report from a daemon's parts."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from syncd.daemon.components import Components
from syncd.daemon.reporting.coverage import NOTHING, Coverages
from syncd.daemon.reporting.history import Held, TrialHistory
from syncd.daemon.reporting.report import MOST_LISTED, Report, TrialReport, TrialState
from syncd.metrics import RunStatus
from syncd.snapshotter import Waiting
from syncd.status import Status, present_status_of


class ReportBuilder:
    """For one thread at a time. It asks neither the store nor a tracker."""

    def __init__(self, parts: Components, history: TrialHistory) -> None:
        settings, local_store = parts.settings, parts.store.local_path if parts.store else None
        self._components = parts
        self._history = history
        self._coverages = Coverages()
        self._blank = Report(
            pid=os.getpid(),
            host=socket.gethostname(),
            started=time.time(),
            root=str(settings.root),
            store=parts.store.url if parts.store else None,
            trial=settings.trial,
            include=settings.include,
            exclude=settings.exclude,
            ours=tuple(_under(settings.root, [parts.state_dir, local_store])),
        )

    def signature(self) -> object:
        """Cheap to take and to compare. While all is safe, only a new one makes a new report."""
        parts, service = self._components, self._components.snapshots
        snapshotter = service.snapshotter if service else None
        return (
            parts.scanner.views,
            parts.metrics.progress,
            self._history.head,
            service and (service.progress, str(service.error)),
            snapshotter and snapshotter.last_plan,
        )

    def compile(self) -> tuple[Status, Report]:
        parts, service = self._components, self._components.snapshots
        # The views come first: what changes after them is left for the reader to find.
        views = parts.scanner.views
        status = present_status_of(parts)
        coverage = self._coverages.of(views)
        waiting: dict[str, list[Waiting]] = defaultdict(list)
        for item in status.waiting:
            waiting[item.trial].append(item)
        names = {parts.stored_name(trial) for trial in views if coverage[trial] != NOTHING}
        names.update(waiting, (name for name, runs in status.runs.items() if runs))
        is_failing = bool(service and service.error)
        held = self._history.held
        trials = tuple(
            _trial(
                name, held.get(name, Held()), waiting[name], status.runs.get(name, ()), is_failing
            )
            for name in sorted(names)
        )
        snapshotter = service.snapshotter if service else None
        return status, replace(
            self._blank,
            root_inode=views[""].listings[""].stamp.inode if "" in views else 0,
            snapshot=status.snapshot,
            problems=status.problems,
            rests_on_settle_time=status.rests_on_settle_time,
            upload=snapshotter.upload_progress() if snapshotter else (0, 0),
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


def _under(root: Path, paths: Iterable[Path | None]) -> tuple[str, ...]:
    resolved = (path.resolve() for path in paths if path)
    return tuple(str(path.relative_to(root)) for path in resolved if path.is_relative_to(root))
