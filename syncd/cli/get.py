"""syncd get"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from syncd.base.log_output import printable
from syncd.cli._options import READING, with_settings
from syncd.cli._terminal import showing_progress
from syncd.config.settings import Settings
from syncd.errors import UsageError

PANEL = READING
EXAMPLE = "syncd get syncd://trial-7/checkpoint-900::s3://bucket/sweep"


@with_settings("restore", "bandwidth", "concurrency", "memory")
def command(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="As `syncd checkpoints` prints it, or a store.")
    ],
    options: dict[str, object],
    target: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="Gets its files. By default a cache.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite files in DIR that differ.")
    ] = False,
) -> None:
    """Fetch a checkpoint or a file, with every byte checked, and print its local path."""
    from syncd.browsing.fetching import fetch
    from syncd.browsing.urls import parse_url
    from syncd.store import Limits, Store

    if target is not None and (not target or "://" in target):
        raise UsageError(f"{target!r} is not a directory", "give one, or use `syncd restore`")
    address, progress = parse_url(url), (0, 0)

    def on_progress(done: int, total: int) -> None:
        nonlocal progress
        progress = done, total

    directory = Path(target).expanduser() if target else None
    limits = Limits.within(Settings.of(".", {**options, "to": address.store}).budget())
    with (
        Store(address.store, limits=limits) as store,
        showing_progress("fetching", lambda: progress),
    ):
        path = fetch(
            store, address.snapshot, address.path, directory, force=force, progress=on_progress
        )
    # A script needs the very bytes of the path, and a terminal must not get control codes.
    line = printable(str(path)) if sys.stdout.isatty() else str(path)
    sys.stdout.buffer.write(os.fsencode(line) + b"\n")
    sys.stdout.buffer.flush()
