"""syncd rollback"""

from typing import Annotated

import typer

from syncd.base.words import listed
from syncd.cli._options import CARING, JsonOption, StoreArgument
from syncd.cli._terminal import print_json, say
from syncd.errors import UsageError

PANEL = CARING
EXAMPLE = "syncd rollback s3://bucket/bert --checkpoint checkpoint-500"


def command(
    store: StoreArgument,
    snapshot: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Go back to this snapshot, or to its --checkpoint."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Give up the saves of its trial that came after it."),
    ] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="NAME", help="Leave the other trials as they are.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Make an older state the newest, so that every node resumes from it. Nothing is erased."""
    from syncd.base.paths import join, normalize
    from syncd.browsing.rollback import to_checkpoint, to_snapshot
    from syncd.store import Store

    top = normalize(trial or "")
    with Store(store) as opened:
        if checkpoint is not None:
            result = to_checkpoint(opened, join(top, normalize(checkpoint)), snapshot)
        elif snapshot is not None:
            result = to_snapshot(opened, snapshot, top)
        else:
            raise UsageError("nothing says how far to go back", "give --snapshot or --checkpoint")
    if as_json:
        print_json(result)
        return
    without = f", without {listed(result.removed, 5)}" if result.removed else ""
    say(f"rolled back in snapshot {result.snapshot}{without}")
    say(f"Snapshot {result.before} is kept, so `--snapshot {result.before}` undoes this.")
    say("A job that is running stores nothing more. Start it again.")
