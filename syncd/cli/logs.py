"""syncd logs"""

import logging
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.cli._options import READING, StoreArgument
from syncd.cli._terminal import say
from syncd.errors import StoreError, SyncdError

if TYPE_CHECKING:
    from syncd.browsing.console import Console

PANEL = READING
EXAMPLE = "syncd logs s3://bucket/bert --tail 50 --follow"

log = logging.getLogger(__name__)

_FOLLOW_SECONDS = 2.0


def command(
    store: StoreArgument,
    trial: Annotated[str, typer.Argument(metavar="[TRIAL]", help="Only this trial.")] = "",
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing what is stored, until Ctrl-C.")
    ] = False,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Only this attempt.")] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Only this rank.")] = None,
    tail: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Only the last N lines of each.")
    ] = None,
) -> None:
    """Print what a job's command has printed, by attempt and rank."""
    from syncd.base.paths import normalize
    from syncd.browsing.console import ConsoleReader, consoles_in
    from syncd.store import Snapshot, Store

    readers: dict[object, ConsoleReader] = defaultdict(ConsoleReader)
    output = _Output()

    def is_wanted(console: "Console") -> bool:
        its_attempt, its_rank, _ = console.transcript or (None, None, None)
        return attempt in (None, its_attempt) and rank in (None, its_rank)

    def show(snapshot: Snapshot, last: int | None) -> None:
        consoles = [*filter(is_wanted, consoles_in(snapshot, normalize(trial)))]
        for console in consoles:
            reader = readers[console.title, console.transcript]
            lines = reader.read(snapshot, console, is_last=not follow)
            title = console.title if len(consoles) > 1 else ""
            output.write(title, lines if last is None else deque(lines, last))

    with Store(store) as opened:
        show(shown := opened.snapshot(), tail)
        if not readers and not follow:
            raise SyncdError(
                f"{opened.url} has no such console" if trial or attempt or rank is not None
                else f"{opened.url} has no console",
                "`syncd run` keeps one; with a sidecar, send the output to a .log file in the root",
            )  # fmt: skip
        failure = ""
        while follow:
            time.sleep(_FOLLOW_SECONDS)
            try:
                if (newest := opened.snapshot()).id != shown.id:
                    show(newest, None)
                shown, failure = newest, ""
            except StoreError as error:
                if failure != (failure := str(error)):
                    log.warning("%s", failure)


class _Output:
    """Names a console whenever the lines begin to come from another."""

    def __init__(self) -> None:
        self._title = ""

    def write(self, title: str, lines: Iterable[str]) -> None:
        for line in lines:
            if title != self._title:
                say(f"==> {title} <==")
                self._title = title
            sys.stdout.write(f"{line}\n")
        sys.stdout.flush()
