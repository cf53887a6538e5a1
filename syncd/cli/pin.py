"""syncd pin"""

from typing import Annotated

import typer

from syncd.cli._browsing import numbers
from syncd.cli._options import CARING, SnapshotOption, StoreArgument
from syncd.cli._terminal import say
from syncd.errors import UsageError

PANEL = CARING
EXAMPLE = "syncd pin s3://bucket/sweep 42"


def command(
    store: StoreArgument,
    number: Annotated[
        int | None, typer.Argument(metavar="[N]", min=1, help="By default the newest snapshot.")
    ] = None,
    snapshot: SnapshotOption = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin away.")] = False,
    checkpoints: Annotated[
        bool,
        typer.Option("--checkpoints", help="Pin the checkpoints left of a pruned snapshot."),
    ] = False,
) -> None:
    """Keep a snapshot through every prune."""
    from syncd.store import Store
    from syncd.store.remains import Remains

    if number and snapshot and number != snapshot:
        raise UsageError("two snapshots are given", "pin one at a time")
    number = number or snapshot
    with Store(store) as opened:
        if not remove:
            left = opened.what_is_left(number)
            if not isinstance(left, Remains):
                say(f"pinned snapshot {opened.pin(number)}")
            elif checkpoints:
                paths = ", ".join(opened.pin_checkpoints(left.id))
                say(f"pinned what is left of snapshot {left.id}: {paths}")
            else:
                raise left.refusal("give --checkpoints to pin those")
            return
        pinned = opened.pins()
        if number is None or number not in pinned:
            raise UsageError(
                f"snapshot {number} is not pinned" if number else "--remove needs a snapshot",
                f"give one of {numbers(pinned)}" if pinned else f"{opened.url} has no pins",
            )
        opened.unpin(number)
    say(f"unpinned snapshot {number}; a prune may now remove it")
