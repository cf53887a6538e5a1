"""syncd flush"""

from typing import Annotated

import typer

from syncd.cli._options import SYNCING, JsonOption, RootArgument, with_settings
from syncd.cli._terminal import coloured, print_json, showing_progress, terminal_width, wrapped
from syncd.config.settings import Settings
from syncd.config.units import parse_duration
from syncd.errors import UsageError

PANEL = SYNCING
EXAMPLE = "syncd flush runs --timeout 10m"


@with_settings("flush", "state")
def command(
    root: RootArgument,
    options: dict[str, object],
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up after this long.")
    ] = None,
    as_json: JsonOption = False,
    final: Annotated[
        bool, typer.Option("--final", help="The trainer has ended well, so its last save is whole.")
    ] = False,
) -> None:
    """Wait until all that is written now is safe.

    It asks the running daemon, and goes on while that makes progress. It exits with 1 if something
    cannot be stored or delivered, such as a checkpoint that is not complete.
    """
    import msgspec

    from syncd.daemon.reporting.client import StatusClient

    settings = Settings.of(root, options)
    try:
        seconds = None if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise UsageError(f"--timeout cannot be {timeout!r}", str(error)) from None
    client = StatusClient(settings.root, settings.state)
    with showing_progress("uploading", client.upload_progress):
        status = client.flush(seconds, is_final=final)
    if as_json:
        print_json({"safe": status.is_safe, **msgspec.structs.asdict(status)})
    else:
        *left, verdict = (
            "\n".join(wrapped(text, terminal_width(), "  ", ""))
            for text in (
                *(f"warning: {line}" for line in status.warnings),
                *status.left(),
                status.verdict,
            )
        )
        typer.echo("\n".join([*left, coloured(verdict, "green" if status.is_safe else "yellow")]))
    raise typer.Exit(0 if status.is_safe else 1)
