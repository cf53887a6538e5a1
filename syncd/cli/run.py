"""syncd run"""

from typing import Annotated

import typer

from syncd.cli._options import SYNCING, RootArgument, with_settings
from syncd.cli._terminal import showing_progress

PANEL = SYNCING
EXAMPLE = "syncd run out --to s3://bucket/bert --track mlflow://bert -- python train.py"


@with_settings("run")
def command(
    root: RootArgument,
    options: dict[str, object],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The training command.")
    ] = None,
) -> None:
    """Restore the root, run a training command beside the daemon, and finish safely."""
    from syncd.run.program import find_program
    from syncd.run.signals import Signals

    signals = Signals()  # before the other imports, which take a while
    find_program(arguments or ())
    from syncd.base.grace import exit_now
    from syncd.run.job import Job

    exit_now(Job(root, options, arguments or (), signals, showing_progress).run())
