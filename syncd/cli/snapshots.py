"""syncd snapshots"""

import logging
from typing import TYPE_CHECKING

from syncd.base.words import listed
from syncd.cli._browsing import numbers
from syncd.cli._options import READING, JsonOption, StoreArgument
from syncd.cli._terminal import print_json, print_table, say
from syncd.config.units import format_size

if TYPE_CHECKING:
    from syncd.store import Store

PANEL = READING
EXAMPLE = "syncd snapshots s3://bucket/sweep"

log = logging.getLogger(__name__)

_TRIALS_SHOWN = 3


def command(store: StoreArgument, as_json: JsonOption = False) -> None:
    """List the snapshots in a store, oldest first."""
    from syncd.store import Store

    with Store(store) as opened:
        snapshots = opened.snapshots()
        old = _old_versions(opened, {info.id for info in snapshots}) if snapshots else ""
        if not snapshots and opened.experiment():
            log.warning("%s has no snapshots yet", opened.url)
        elif not snapshots:
            log.warning("there is no store at %s; check the URL", opened.url)
    if as_json:
        print_json(snapshots)
    if as_json or not snapshots:
        return
    rows = (
        (
            f"{snapshot.id}{' (pinned)' if snapshot.pinned else ''}",
            f"{snapshot.time.astimezone():%Y-%m-%d %H:%M:%S}",
            f"{snapshot.files:,}",
            format_size(snapshot.size),
            snapshot.writer,
            _some_of(snapshot.trials),
        )
        for snapshot in snapshots
    )
    print_table(("ID", "TIME", "FILES", "SIZE", "WRITER", "CHANGED"), rows, right="FILES SIZE")
    if old:
        say()
        say(old)


def _old_versions(store: "Store", whole: set[int]) -> str:
    from syncd.store import DamageError, kept

    try:
        left = {version.last for version in kept.versions(store.snapshot())} - whole
    except DamageError:  # the snapshots are listed all the same
        return ""
    pinned = set(store.pins()) - whole
    return " ".join(
        f"{text} {numbers(sorted(ids))}{end}"
        for ids, text, end in (
            (left, "Only checkpoints are left of", "; `syncd checkpoints` lists them."),
            (pinned, "Those of", " are pinned."),
        )
        if ids
    )


def _some_of(trials: tuple[str, ...]) -> str:
    return listed([trial or "." for trial in trials], _TRIALS_SHOWN)
