"""syncd status"""

import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import typer

from syncd.cli._browsing import TrialOption
from syncd.cli._options import SYNCING, JsonOption, with_settings
from syncd.cli._terminal import print_json, terminal_width
from syncd.config.settings import Settings
from syncd.config.units import parse_duration
from syncd.errors import StoreError, UsageError

PANEL = SYNCING
EXAMPLE = "syncd status runs --watch\nsyncd status s3://bucket/sweep"

View = TypeVar("View")

log = logging.getLogger(__name__)

_REFRESH_SECONDS, _REFRESH_SECONDS_OF_A_BUCKET = 1.0, 10.0
_SECONDS_BETWEEN_SEARCHES = 60.0
_TRIALS_SHOWN = 50
_SHARE_OF_A_CORE = 0.2
_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_REDRAW = "\x1b[H\x1b[J"


@dataclass(frozen=True)
class _Subject(Generic[View]):
    """A root, or stores."""

    look: Callable[[], View]
    render: Callable[[View, int | None, int | None], list[str]]

    news: Callable[[View], object]
    """What in a view is worth printing it again."""

    is_well: Callable[[View], bool]
    refresh: float = _REFRESH_SECONDS


@with_settings("status", "state")
def command(
    store: Annotated[
        str,
        typer.Argument(metavar="ROOT", help="The directory that is watched, a store, or a prefix."),
    ],
    options: dict[str, object],
    as_json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on showing it, until Ctrl-C.")] = False,
    trial: TrialOption = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Of a store, the N worst trials. Default: 50, in JSON all."
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="KEY", help="Of a store, draw this instead of the loss.")
    ] = None,
    hung_after: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Of a store, the silence of a hung log. Default: 10m."
        ),
    ] = None,
) -> None:
    """Show what is safe in a root, or how the trials in a store are doing.

    Of a root it shows what is waiting and why, also when the daemon is dead or stuck, and the exit
    code is 0 only if all is safe. Of a store, or of all stores under a URL, the exit code is 1 if
    a trial is silent, hung or failed, or has left files behind.
    """
    if "://" in store or _is_a_store(Path(store)):
        most = top or (None if as_json else _TRIALS_SHOWN)
        _show_stores(store, trial or "", most, metric, hung_after, watch=watch, as_json=as_json)
    elif trial or top or metric or hung_after:
        remedy = "give a store, or file://DIR for the stores in a directory"
        raise UsageError("--trial, --top, --metric and --hung-after are not for a root", remedy)
    else:
        _show_a_root(Settings.of(Path(store), options), watch=watch, as_json=as_json)


def _is_a_store(directory: Path) -> bool:
    try:
        return b'"syncd"' in (directory.expanduser() / "format.json").read_bytes()
    except OSError:
        return False


def _show_a_root(settings: Settings, *, watch: bool, as_json: bool) -> None:
    from syncd.cli._status_view import render
    from syncd.daemon.reporting.client import StatusClient

    client = StatusClient(settings.root, settings.state)
    is_unwatched = not os.path.exists(client.state_dir)
    if is_unwatched and any(map(_is_a_store, settings.root.glob("*/"))):
        log.info("for the stores in this directory, give file://%s", settings.root)
    subject = _Subject(
        client.look,
        render,
        lambda view: (view.daemon.state, view.snapshot, view.problems, view.warnings, view.trials),
        lambda view: view.safe,
    )
    _show(subject, watch=watch, as_json=as_json)


def _show_stores(
    url: str,
    trial: str,
    most: int | None,
    metric: str | None,
    hung_after: str | None,
    *,
    watch: bool,
    as_json: bool,
) -> None:
    from syncd.base.paths import normalize
    from syncd.base.timing import Deadline
    from syncd.browsing.fleet import Fleet, FleetView
    from syncd.browsing.stores import Stores
    from syncd.cli._fleet_view import render

    try:
        stall = None if hung_after is None else parse_duration(hung_after)
    except ValueError as error:
        raise UsageError(f"--hung-after cannot be {hung_after!r}", str(error)) from None
    with Stores(url) as stores:
        fleet, search = Fleet(stores, normalize(trial), metric, stall), Deadline(0)
        has_answered = False

        def look() -> FleetView:
            nonlocal search, has_answered
            try:
                if search.is_over():
                    stores.find()
                    search = Deadline(_SECONDS_BETWEEN_SEARCHES)
                view = fleet.look(most)
            except StoreError as error:
                if not has_answered:
                    raise
                # A watch outlasts an outage, and shows nothing old as if it were new.
                return FleetView(url=stores.top.url, problems=(str(error),))
            if trial and not (view.counts or view.problems or watch):
                raise UsageError(f"{view.url} has no trial {trial}", "leave it out to see all")
            has_answered = True
            return view

        subject = _Subject(
            look,
            render,
            lambda v: (v.stores, v.counts, v.problems, [(t.name, t.condition) for t in v.trials]),
            lambda view: not (view.problems or any(trial.is_unwell for trial in view.trials)),
            _REFRESH_SECONDS if stores.top.local_path else _REFRESH_SECONDS_OF_A_BUCKET,
        )
        _show(subject, watch=watch, as_json=as_json)


def _show(subject: _Subject[View], *, watch: bool, as_json: bool) -> None:
    if watch and sys.stdout.isatty() and not as_json:
        _draw(subject)
    elif watch:
        _print_changes(subject, as_json)
    view = subject.look()
    _print(subject, view, as_json)
    raise typer.Exit(0 if subject.is_well(view) else 1)


def _print(subject: _Subject[View], view: View, as_json: bool, *, indent: int | None = 2) -> None:
    if as_json:
        print_json(view, indent=indent)
    else:
        lines = subject.render(view, terminal_width(), None)
        sys.stdout.write("".join(f"{line}\n" for line in lines))
    sys.stdout.flush()


def _views(subject: _Subject[View]) -> Iterator[View]:
    while True:
        started = time.process_time()
        yield subject.look()
        time.sleep(max(subject.refresh, (time.process_time() - started) / _SHARE_OF_A_CORE))


def _print_changes(subject: _Subject[View], as_json: bool) -> None:
    earlier = None
    for view in _views(subject):
        if (news := subject.news(view)) != earlier:
            _print(subject, view, as_json, indent=None)
        earlier = news


def _draw(subject: _Subject[View]) -> None:
    """Ctrl-C returns, so that the last word stays on the screen and in the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the terminal must be put back
    sys.stdout.write(_ENTER_SCREEN)
    try:
        for view in _views(subject):
            sys.stdout.write(_REDRAW + "\n".join(subject.render(view, *shutil.get_terminal_size())))
            sys.stdout.flush()
    except KeyboardInterrupt:
        return
    finally:
        sys.stdout.write(_LEAVE_SCREEN)
        sys.stdout.flush()
