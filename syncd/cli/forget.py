"""syncd forget"""

from typing import Annotated

import typer

from syncd.base.words import count
from syncd.cli._browsing import numbers
from syncd.cli._options import CARING, StoreArgument
from syncd.cli._terminal import say
from syncd.config.units import format_size
from syncd.errors import SyncdError, UsageError

PANEL = CARING
EXAMPLE = "syncd forget s3://bucket/sweep trial-7/secrets.yaml --purge"


def command(
    store: StoreArgument,
    tops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH...", help="Files, directories or trials, unless STORE is one's URL."
        ),
    ] = None,
    purge: Annotated[
        bool,
        typer.Option("--purge", help="Also erase them from all older snapshots, beyond recovery."),
    ] = False,
) -> None:
    """Take files or trials out of a store."""
    from syncd.base import paths
    from syncd.store import Store

    if not tops or not all(map(paths.normalize, tops)):  # as from a shell variable that is not set
        raise UsageError("that path is the whole store", "name the files or trials to forget")
    with Store(store) as opened:
        result = opened.forget(tops, purge)
    forgotten = f"{count(result.files, 'file')}, {format_size(result.size)}"
    say(f"forgot {forgotten} in snapshot {result.snapshot}")
    if not purge:
        say("Older snapshots have them until they are pruned; --purge erases them now.")
    else:
        older = f"; rewrote snapshots {numbers(result.rewritten)}" if result.rewritten else ""
        say(f"purged their bytes{older}")
        say("A bucket's versioning or soft delete keeps copies. Revoke a secret that has leaked.")
    say("A daemon uploads them again while they are in its root: delete or --exclude them there.")
    if result.copies:
        raise SyncdError(
            f"some of the same bytes stay, as part of {', '.join(result.copies)}",
            "purge those too, if the bytes must go",
        )
