"""Builds a daemon's parts from its settings. Nothing is started, written or sent."""

import os
from pathlib import Path

from syncd.base import linux
from syncd.capture.budget import FileBudget
from syncd.capture.capturer import Capturer
from syncd.capture.exclusions import Exclusions
from syncd.capture.layout import Layout
from syncd.capture.recognition import Kinds
from syncd.capture.root import Root, join
from syncd.capture.scanner import Scanner
from syncd.capture.trials import TrialFinder
from syncd.capture.view import TrialView
from syncd.config.settings import Settings
from syncd.daemon.state import state_directory
from syncd.errors import UsageError
from syncd.metrics import Experiment, MetricsPipeline
from syncd.metrics.readers import Catalog
from syncd.snapshotter import SnapshotService
from syncd.store import Limits, Store


class Components:
    """capture -> store, and capture -> metrics. All that passes between the two is here."""

    def __init__(self, settings: Settings) -> None:
        if not settings.to and not settings.track:
            raise UsageError(
                "there is nowhere to sync to",
                "give --to STORE for snapshots, --track URL for metrics, or both",
            )
        self.settings = settings
        self.flushes: set[object] = set()
        """A token for each that is under way."""
        self.state_dir = state_directory(settings.root, settings.state)
        limits = Limits.within(settings.budget())
        self.store = Store(settings.to, limits=limits) if settings.to else None
        self.catalog = catalog = Catalog(settings.metrics, settings.exclude_key, settings.step_key)
        kinds = Kinds()
        single_run = settings.single_run or settings.trial is not None
        finder = TrialFinder(settings.root, catalog.is_metrics, single_run)
        is_brief = settings.once or settings.dry_run
        self.scanner = Scanner(
            self._root(),
            Layout(kinds, finder, () if settings.trial else settings.trials or None),
            poll_seconds=settings.interval,
            use_events=not (settings.poll or is_brief or linux.network_filesystem(settings.root)),
            on_change=self._show_to_metrics,
        )
        budget = FileBudget(settings.root, self.state_dir / "spool", settings.spool_limit)
        self.capturer = Capturer(self.scanner.root, kinds, budget, settings.settle)
        self.metrics = MetricsPipeline(
            () if settings.node_rank else settings.track,
            state_dir=self.state_dir,
            root=settings.root,
            experiment=self._experiment if self.store or settings.experiment else None,
            catalog=catalog,
            step_key=settings.step_key,
            single_run=single_run,
            settle=settings.settle,
        )
        self.snapshots = self.store and SnapshotService(
            settings, self.store, self.scanner, self.capturer, self.state_dir, self._note_checkpoint
        )

    def stored_name(self, path: str) -> str:
        """What the store and the trackers call a trial or a file of the root."""
        return join(self.settings.trial or "", path)

    def link_runs(self) -> bool:
        """Have the store record each trial's runs. Tells whether it still lacks any."""
        if not self.snapshots or not (snapshotter := self.snapshots.snapshotter):
            return False
        for name, runs in self.metrics.status().items():
            if links := {f"run {run.tracker}": run.url for run in runs if run.url}:
                snapshotter.annotate("" if self.settings.trial else name, links)
        return snapshotter.has_notes_to_store()

    def _root(self) -> Root:
        settings, ours = self.settings, [self.state_dir]
        if self.store and self.store.local_path:
            ours.append(self.store.local_path.resolve())
        _check_root(settings.root, ours)
        exclusions = Exclusions(
            settings.root, include=settings.include, exclude=settings.exclude, ours=ours
        )
        return Root(settings.root, exclusions)

    def _experiment(self) -> Experiment | None:
        name = self.settings.experiment
        if self.snapshots:
            name = self.snapshots.writer.experiment.name if self.snapshots.writer else None
        return Experiment(name, name) if name else None

    def _show_to_metrics(self, directory: str, view: TrialView | None) -> None:
        if view is None:
            self.metrics.forget(self.stored_name(directory))
        elif self.settings.track:
            self.metrics.observe(view.as_trial(self.settings.root, self.settings.trial))

    def _note_checkpoint(self, trial: str, path: str, step: int | None) -> None:
        if self.store:
            url = f"syncd://{self.stored_name(path)}::{self.store.url}"
            self.metrics.note_checkpoint(self.stored_name(trial), self.stored_name(path), url, step)


def _check_root(root: Path, ours: list[Path]) -> None:
    try:
        os.close(os.open(root, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        raise UsageError(
            f"the root {root} does not exist", "create it, or check the path"
        ) from None
    except NotADirectoryError:
        raise UsageError(f"the root {root} is not a directory", "give the one it is in") from None
    except OSError as error:
        remedy = "run syncd as the trainer's user"
        raise UsageError(f"cannot read the root {root}: {error.strerror}", remedy) from None
    if root in ours:
        raise UsageError(
            f"{root} cannot be the root and also the store or the state",
            "give --to and --state directories of their own",
        )
