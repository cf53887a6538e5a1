"""Builds what the daemon, `syncd run` and a dry run need. Nothing is started, written or sent."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from syncd.base import linux
from syncd.capture.budget import FileBudget
from syncd.capture.capturer import Capturer
from syncd.capture.checkpoints.endings import Endings
from syncd.capture.claims import Claimer
from syncd.capture.exclusions import Exclusions
from syncd.capture.joining import Joiner
from syncd.capture.layout import Layout
from syncd.capture.readiness import Settling
from syncd.capture.recognition import Kinds
from syncd.capture.root import Root
from syncd.capture.scanner import Scanner
from syncd.capture.trials import TrialFinder
from syncd.capture.writers import Writers
from syncd.config.settings import Settings
from syncd.console.transcript import Transcripts
from syncd.daemon.known_trials import known_trials
from syncd.daemon.state import state_directory
from syncd.errors import UsageError
from syncd.metrics import Experiment, MetricsPipeline
from syncd.metrics.readers import Catalog
from syncd.metrics.readers.printed import PrintedCatalog
from syncd.metrics.surroundings import Surroundings
from syncd.snapshotter.pruner import Rank
from syncd.store import Limits, Store
from syncd.store.scores import Score


def store_for(settings: Settings) -> Store | None:
    if not settings.to and not settings.track:
        raise UsageError(
            "there is nowhere to sync to",
            "give --to STORE for snapshots, --track URL for metrics, or both",
        )
    return open_store(settings) if settings.to else None


def open_store(settings: Settings) -> Store:
    assert settings.to
    return Store(settings.to, limits=Limits.within(settings.budget()))


def rank_for(settings: Settings) -> Rank:
    def rank(store: Store, metric: str) -> list[Score]:
        from syncd.browsing import best  # only --keep-best needs it

        return best.rank(store, metric, settings.metrics)

    return rank


def catalog_for(settings: Settings) -> Catalog:
    choices = settings.metrics, settings.exclude_key, settings.step_key
    if not settings.parse:
        return Catalog(*choices)
    state_dir = state_directory(settings.root, settings.state)
    transcripts = Transcripts(state_dir) if settings.has_command else None
    return PrintedCatalog(settings.parse, settings.root, transcripts, *choices)


def capture_for(settings: Settings, catalog: Catalog, ours: list[Path]) -> tuple[Scanner, Capturer]:
    """`ours` is the state directory, and then a local store."""
    _check_root(settings.root, ours)
    rules = Exclusions(settings.root, include=settings.include, exclude=settings.exclude, ours=ours)
    root, kinds = Root(settings.root, rules), Kinds()
    finder = TrialFinder(settings.root, catalog, settings.is_single_run)
    settling = Settling(Writers(settings.root), settings.settle)
    claimer = Claimer(
        root,
        kinds,
        settling,
        is_metrics=catalog.is_metrics,
        grows=catalog.grows,
        checkpoints=settings.checkpoints,
        resume_from=settings.resume_from,
    )
    asked = partial(open_store, settings) if settings.to and not settings.dry_run else None
    joiner = Joiner(settings.root, partial(known_trials, ours[0], asked))
    is_polled = settings.poll or settings.once or settings.dry_run
    scanner = Scanner(
        root,
        Layout(claimer, finder, joiner, () if settings.trial else settings.trials or None),
        poll_seconds=settings.interval,
        use_events=not (is_polled or linux.network_filesystem(settings.root)),
    )
    budget = FileBudget(settings.root, ours[0] / "spool", settings.spool_limit)
    return scanner, Capturer(
        root, kinds, budget, settling, Endings(ours[0]), catalog.end_of_records
    )


def metrics_for(
    settings: Settings,
    catalog: Catalog,
    state_dir: Path,
    experiment: Callable[[], str | None],
    store_error: Callable[[], object] = lambda: None,
) -> MetricsPipeline:
    """`experiment` gives the name that a store has recorded, once that is known."""

    def identify() -> Experiment | None:
        name = experiment() if settings.to else settings.experiment
        return Experiment(name, name) if name else None

    return MetricsPipeline(
        () if settings.node_rank else settings.track,
        state_dir=state_dir,
        root=settings.root,
        experiment=identify if settings.to or settings.experiment else None,
        catalog=catalog,
        step_key=settings.step_key,
        single_run=settings.is_single_run,
        settle=settings.settle,
        timings=settings.timings,
        surroundings=Surroundings(
            settings.root,
            state_dir,
            store_error,
            console=not settings.no_console,
            system_metrics=not settings.no_system_metrics,
            timings=settings.timings,
        ),
        guest_of=(settings.trial or "") if settings.trainer_tracks else None,
    )


def own_directories(state_dir: Path, store: Store | None) -> list[Path]:
    return [state_dir, *([store.local_path.resolve()] if store and store.local_path else [])]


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
