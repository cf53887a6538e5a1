"""syncd status"""

import shutil
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.cli._options import SYNCING, JsonOption, RootArgument, with_settings
from syncd.cli._terminal import print_json, terminal_width
from syncd.config.settings import Settings

if TYPE_CHECKING:
    from syncd.daemon.reporting.client import StatusClient, StatusView

PANEL = SYNCING
EXAMPLE = "syncd status runs --watch"

_REFRESH_SECONDS = 1.0
_SHARE_OF_A_CORE = 0.2
_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_REDRAW = "\x1b[H\x1b[J"


@with_settings("status", "state")
def command(
    root: RootArgument,
    options: dict[str, object],
    as_json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on showing it, until Ctrl-C.")] = False,
) -> None:
    """Show what is safe, what is waiting and why.

    It also works when the daemon is dead or stuck. The exit code is 0 only if all is safe.
    """
    from syncd.daemon.reporting.client import StatusClient

    settings = Settings.of(root, options)
    client = StatusClient(settings.root, settings.state)
    if watch and sys.stdout.isatty() and not as_json:
        _draw(client)
    elif watch:
        _print_changes(client, as_json)
    view = client.look()
    _print(view, as_json)
    raise typer.Exit(0 if view.safe else 1)


def _print(view: "StatusView", as_json: bool, *, indent: int | None = 2) -> None:
    from syncd.cli._status_view import render

    if as_json:
        print_json(view, indent=indent)
    else:
        sys.stdout.write("".join(f"{line}\n" for line in render(view, terminal_width())))
    sys.stdout.flush()


def _views(client: "StatusClient") -> Iterator["StatusView"]:
    while True:
        started = time.process_time()
        yield client.look()
        time.sleep(max(_REFRESH_SECONDS, (time.process_time() - started) / _SHARE_OF_A_CORE))


def _print_changes(client: "StatusClient", as_json: bool) -> None:
    earlier = None
    for view in _views(client):
        news = view.daemon.state, view.snapshot, view.problems, view.warnings, view.trials
        if news != earlier:
            _print(view, as_json, indent=None)
        earlier = news


def _draw(client: "StatusClient") -> None:
    """Ctrl-C returns, so that the last word stays on the screen and in the exit code."""
    from syncd.cli._status_view import render

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the terminal must be put back
    sys.stdout.write(_ENTER_SCREEN)
    try:
        for view in _views(client):
            sys.stdout.write(_REDRAW + "\n".join(render(view, *shutil.get_terminal_size())))
            sys.stdout.flush()
    except KeyboardInterrupt:
        return
    finally:
        sys.stdout.write(_LEAVE_SCREEN)
        sys.stdout.flush()
