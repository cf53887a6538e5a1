"""syncd restore"""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.base.words import count
from syncd.cli._browsing import AtOption
from syncd.cli._options import READING, SnapshotOption, StoreArgument, with_settings
from syncd.cli._terminal import showing_progress
from syncd.config.settings import Settings
from syncd.config.units import format_size
from syncd.errors import SyncdError, UsageError

if TYPE_CHECKING:
    from pathlib import Path

PANEL = READING
EXAMPLE = "syncd restore s3://bucket/sweep runs --path trial-7/checkpoint-900"

log = logging.getLogger(__name__)


@with_settings("restore", "bandwidth", "concurrency", "memory")
def command(
    store: StoreArgument,
    target: Annotated[
        str, typer.Argument(metavar="DIR", help="Becomes a copy of the root. May be an fsspec URL.")
    ],
    options: dict[str, object],
    snapshot: SnapshotOption = None,
    at: AtOption = None,
    path: Annotated[
        str | None, typer.Option(metavar="RELATIVE", help="Only this file or directory.")
    ] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this trial, into DIR itself.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these out. Can be repeated.")
    ] = None,
    latest_checkpoint: Annotated[
        bool, typer.Option("--latest-checkpoint", help="Leave out each trial's older checkpoints.")
    ] = False,
    if_exists: Annotated[
        bool, typer.Option("--if-exists", help="Succeed if it is not in the store yet.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
) -> None:
    """Bring a snapshot back as files, with every byte checked."""
    from syncd.base import paths
    from syncd.browsing.selection import selector, snapshot_number
    from syncd.store import Directory, Limits, Store, restore
    from syncd.store.backends import local_path_of

    if not target:
        raise UsageError("DIR is empty", "give a directory or a URL")
    directory = local_path_of(target)
    top = paths.normalize(trial or "")
    wanted = paths.normalize(f"{top}/{path or ''}")
    progress = (0, 0)

    def on_progress(done: int, total: int) -> None:
        nonlocal progress
        progress = done, total

    limits = Limits.within(Settings.of(".", {**options, "to": store}).budget())
    with Store(store, limits=limits) as opened:
        number, select = snapshot_number(opened, snapshot, at), None
        if if_exists and not opened.snapshots():
            _start_empty(directory, f"{opened.url} has no snapshots yet")
            return
        if top or exclude or latest_checkpoint or (if_exists and wanted):
            source = opened.what_is_left(number)
            if not (source.lookup(wanted) and isinstance(source.lookup(top), Directory)):
                problem = f"snapshot {source.id} has no {wanted if path else f'trial {top}'}"
                if not if_exists:
                    raise UsageError(problem, "`syncd ls` shows what it has")
                _start_empty(directory, problem)
                return
            number = source.id
            select = selector(
                source, top, wanted, exclude or (), latest_checkpoint=latest_checkpoint
            )
        with showing_progress("restoring", lambda: progress):
            result = restore(
                opened,
                directory or target,
                snapshot=number,
                path=top or wanted,
                strip=bool(top),
                force=force,
                select=select,
                progress=on_progress,
            )
    kept = f"; {result.skipped:,} already there" if result.skipped else ""
    written = f"{count(result.files, 'file')}, {format_size(result.size)}{kept}"
    log.info("restored snapshot %d to %s: %s", result.snapshot, target, written)


def _start_empty(directory: "Path | None", reason: str) -> None:
    try:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = "give a directory that this user can write"
        raise SyncdError(f"cannot create {directory}: {error.strerror}", remedy) from None
    log.info("nothing to restore: %s", reason)
