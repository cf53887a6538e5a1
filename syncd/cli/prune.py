"""syncd prune"""

from typing import Annotated

import typer

from syncd.base.words import count
from syncd.cli._browsing import numbers
from syncd.cli._options import CARING, JsonOption, StoreArgument, with_settings
from syncd.cli._retention import RETENTION, retention_of
from syncd.cli._terminal import print_json, say
from syncd.config.units import format_size

PANEL = CARING
EXAMPLE = "syncd prune s3://bucket/sweep --keep 3 --dry-run"

_REASONS = {
    "recent": "recent",
    "checkpoint": "for their checkpoints; see --keep-checkpoints",
    "takeover": "the last before a takeover that did not restore",
    "pinned": "pinned",
}


@with_settings("prune", *RETENTION)
def command(
    store: StoreArgument,
    options: dict[str, object],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old snapshots and free their bytes. Safe beside writers and readers."""
    from syncd.store import Store

    with Store(store) as opened:
        result = opened.prune(retention_of(options), dry_run)
    if as_json:
        print_json(result)
        return
    remove, keep, free, repack = (
        ("would remove", "would keep", "would free", "would repack")
        if dry_run
        else ("removed", "kept", "freed", "repacked")
    )
    which = f": {numbers(result.removed)}" if result.removed else ""
    say(f"{remove} {count(len(result.removed), 'snapshot')}{which}")
    for reason in dict.fromkeys(result.kept.values()):
        kept = [number for number, why in result.kept.items() if why == reason]
        say(f"{keep} {numbers(kept)} ({_REASONS.get(reason, reason)})")
    if result.repacked:
        say(f"{repack} {count(result.repacked, 'mostly dead pack')}")
    later = (
        f"; a prune an hour later frees {format_size(result.waiting)} that readers may still use"
    )
    say(f"{free} {format_size(result.freed)}{later if result.waiting else ''}")
