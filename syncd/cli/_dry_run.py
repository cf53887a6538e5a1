"""What `syncd watch --dry-run` prints. It writes nothing, and asks neither store nor tracker."""

from syncd.capture.survey import describe_files, describe_left_out
from syncd.capture.view import Role, TrialView
from syncd.cli._terminal import format_table, say
from syncd.config.settings import Settings
from syncd.config.units import count, format_size
from syncd.daemon.components import Components

_HEADER = ("TRIAL", "FILES", "SIZE", "CHECKPOINTS")


def dry_run(settings: Settings) -> None:
    parts = Components(settings)
    parts.scanner.scan(full=True)
    views = parts.scanner.views.values()
    trials = [(view, view.as_trial(settings.root, settings.trial)) for view in views]
    trials = [(view, trial) for view, trial in trials if trial.files]
    rows = [_cells(trial.name, view) for view, trial in trials]
    header, *lines = format_table(_HEADER, rows, right="FILES SIZE CHECKPOINTS")
    say(header if lines else f"{settings.root} has no files yet")
    runs = 0
    for (_, trial), line in zip(trials, lines, strict=True):
        say(line)
        for run in parts.metrics.plan(trial) if settings.track else ():
            say(f"  would feed the run {run.name} at {run.tracker} from {', '.join(run.files)}")
            runs += 1
    say()
    for line in describe_left_out(views):
        say(line)
    for view in views:
        for path, listing in view.listings.items():
            if listing.error:
                say(f"cannot read {path}: {listing.error}; make it readable, or --exclude it")
    if parts.store:
        say(f"would store {describe_files(views)} in {parts.store.url}")
    if settings.track:
        hint = "" if runs else ": no file holds metrics; name one with --metrics"
        say(f"would feed {count(runs, 'run')}{hint}")


def _cells(name: str, view: TrialView) -> tuple[str, ...]:
    sizes = [stamp.size for _, stamp in view.files()]
    checkpoints = sum(item.role is Role.CHECKPOINT for item in view.items())
    return name or ".", f"{len(sizes):,}", format_size(sum(sizes)), f"{checkpoints:,}"
