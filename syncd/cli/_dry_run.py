"""What `syncd watch --dry-run` prints. It writes nothing, and asks neither store nor tracker."""

from collections.abc import Iterable

from syncd.base.words import count
from syncd.capture.omissions import Omissions
from syncd.capture.survey import describe_files, describe_left_out
from syncd.capture.view import TrialView
from syncd.cli._terminal import format_table, say
from syncd.config.settings import Settings
from syncd.config.units import format_size
from syncd.daemon import wiring
from syncd.daemon.state import state_directory
from syncd.metrics.readers import Catalog, Sources, Trial
from syncd.metrics.readers.preview import Preview, previews
from syncd.metrics.readers.printed import ConsoleLogReader

_HEADER = ("TRIAL", "FILES", "SIZE", "CHECKPOINTS")


def dry_run(settings: Settings) -> None:
    is_only_a_try = settings.parse and not (settings.to or settings.track)
    store = None if is_only_a_try else wiring.store_for(settings)
    catalog, console = wiring.catalog_for(settings), ConsoleLogReader(settings.parse)
    state_dir = state_directory(settings.root, settings.state)
    scanner, capturer = wiring.capture_for(
        settings, catalog, wiring.own_directories(state_dir, store)
    )
    metrics = wiring.metrics_for(settings, catalog, state_dir, lambda: None)
    scanner.scan(full=True)
    views = scanner.views.values()
    trials = [(view, view.as_trial(settings.root, settings.trial)) for view in views]
    trials = [(view, trial) for view, trial in trials if trial.files]
    rows = [_cells(trial.name, view) for view, trial in trials]
    header, *lines = format_table(_HEADER, rows, right="FILES SIZE CHECKPOINTS")
    say(header if lines else f"{settings.root} has no files yet")
    runs = 0
    for (_, trial), line in zip(trials, lines, strict=True):
        say(line)
        if settings.parse:
            _show_printed_rows(previews(console, trial.directory, trial.files, settings.step_key))
        if not settings.track:
            continue
        anonymous = not (settings.to or settings.experiment)
        sources = catalog.sources(trial, None, anonymous=anonymous)
        files = ", ".join(source.path for source in sources.files) if sources else ""
        for run in metrics.plan(trial):
            say(f"  would feed the run {run.name} at {run.tracker} from {files}")
            runs += 1
        _say_how_logs_are_read(catalog, trial, sources)
    say()
    for line in (
        *describe_left_out(views),
        *map(str, Omissions(settings.root, capturer.kinds).of(views)),
    ):
        say(line)
    for view in views:
        for path, listing in view.listings.items():
            if listing.error:
                say(f"cannot read {path}: {listing.error}; make it readable, or --exclude it")
    if store:
        say(f"would store {describe_files(views)} in {store.url}")
    if settings.track:
        hint = (
            "" if runs else ": no file holds metrics; name one with --metrics, or try --parse auto"
        )
        say(f"would feed {count(runs, 'run')}{hint}")


def _show_printed_rows(found: Iterable[Preview]) -> None:
    preview = None
    for preview in found:
        say(f"  {preview}")
        for example in preview.examples():
            say(f"    {example}")
    if preview is None:
        say("  --parse has no console log to read here, such as train.log")


def _say_how_logs_are_read(catalog: Catalog, trial: Trial, sources: Sources | None) -> None:
    for source in sources.files if sources else ():
        if catalog.is_table(source.path):
            step = catalog.step_key_of(trial, source) or "the row's number"
            say(f"  the step of {source.path} is {step}")
    for path, why in catalog.passed_over(trial, sources):
        say(f"  would not read rows from {path}: {why}")


def _cells(name: str, view: TrialView) -> tuple[str, ...]:
    sizes = [stamp.size for _, stamp in view.files()]
    checkpoints = sum(1 for _ in view.checkpoints())
    return name or ".", f"{len(sizes):,}", format_size(sum(sizes)), f"{checkpoints:,}"
