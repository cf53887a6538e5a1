"""syncd doctor"""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.base.words import count
from syncd.cli._options import SYNCING, JsonOption, RootArgument, with_settings
from syncd.cli._terminal import Colour, coloured, print_json, terminal_width, wrapped
from syncd.config.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from syncd.doctor import Finding

PANEL = SYNCING
EXAMPLE = "syncd doctor runs --to s3://bucket/sweep --track mlflow://sweep -- python train.py"

_COLOURS: dict[str, Colour] = {"ok": "green", "warning": "yellow", "failed": "red"}
_COLUMN = 9
_NARROW = 60


@with_settings("doctor", *OPTIONS)
def command(
    root: RootArgument,
    options: dict[str, object],
    trainer: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="What `syncd run` is to run. It is not started."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check before a long job what would fail in it.

    It takes the options of `watch` and `run`, leaves nothing in the store, and creates no run.
    """
    from syncd.doctor import examine

    findings = []
    for finding in examine(Settings.of(root, options), trainer or ()):
        findings.append(finding)
        if not as_json:
            _show(finding)
    levels = Counter(finding.level for finding in findings)
    if as_json:
        print_json(findings)
    else:
        verdict = (
            f"not ready: {count(levels['failed'], 'failure')}" if levels["failed"] else "ready"
        )
        warnings = f", {count(levels['warning'], 'warning')}" if levels["warning"] else ""
        typer.echo(f"\n{verdict}{warnings}")
    raise typer.Exit(1 if levels["failed"] else 0)


def _show(finding: "Finding") -> None:
    width, level = terminal_width(), finding.level.ljust(_COLUMN)
    indent = "  " if width and width < _NARROW else " " * 2 * _COLUMN
    lines = wrapped(finding.text, width, indent, level + finding.check.ljust(_COLUMN))
    lines += wrapped(finding.remedy, width, f"{indent}   ", f"{indent}-> ")
    typer.echo(coloured(level, _COLOURS[finding.level]) + "\n".join(lines)[_COLUMN:])
