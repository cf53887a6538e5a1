"""syncd plugins"""

import typer

from syncd.cli._options import SYNCING, JsonOption
from syncd.cli._terminal import print_json, print_table, say

PANEL = SYNCING
EXAMPLE = "syncd plugins"


def command(as_json: JsonOption = False) -> None:
    """List the installed trackers, readers and checkpoint kinds.

    Each is loaded. If one fails, the cause is shown and the exit code is 1.
    """
    from syncd.base import registry

    plugins = registry.survey()
    problems = [plugin.problem for plugin in plugins if plugin.problem]
    if as_json:
        print_json(plugins)
    else:
        rows = (
            (each.group, each.name, each.package, each.version, "failed" if each.problem else "ok")
            for each in plugins
        )
        print_table(("GROUP", "NAME", "PACKAGE", "VERSION", "STATE"), rows)
        for problem in problems:
            say()
            say(problem)
    raise typer.Exit(1 if problems else 0)
