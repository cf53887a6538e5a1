"""The `syncd` command. Each public module here is one command, and exports it as `command`.

They import the rest of syncd inside their functions, so that `--help` stays quick.
"""

import io
import logging
import os
import pkgutil
import sys
from importlib import import_module
from types import ModuleType
from typing import Annotated

import typer

import syncd
from syncd.base.log_output import start_logging
from syncd.base.tuning import tune_process
from syncd.cli._help import Command, Group
from syncd.cli._terminal import open_closed_streams
from syncd.cli._urls import taking_urls
from syncd.errors import SyncdError

log = logging.getLogger(__name__)

_INTERRUPTED = 130
_FIRST = ("watch", "run", "status", "flush", "doctor", "get", "restore", "snapshots", "checkpoints")


def main() -> None:
    open_closed_streams()
    tune_process()
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        create_app(*sys.argv[1:2])(prog_name="syncd")
    except SyncdError as error:
        log.error("%s", error)
        log.debug("it was raised here", exc_info=error)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def create_app(wanted: str = "") -> typer.Typer:
    """With only the `wanted` command, if that is one, since each takes time to build."""
    app = typer.Typer(
        cls=Group,
        help=syncd.__doc__,
        epilog="syncd watch runs --to s3://bucket/sweep --track mlflow://sweep",
        rich_markup_mode=None,  # markup would eat [brackets], and importing Rich is slow
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they print local variables, and so secrets
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options_of_all_commands)
    names = [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]
    names = [name for name in names if name.replace("_", "-") == wanted] or names
    modules = [import_module(f"{__name__}.{name}") for name in names]
    for module in sorted(modules, key=_place):
        app.command(
            module.__name__.rpartition(".")[2].replace("_", "-"),
            cls=Command,
            rich_help_panel=module.PANEL.title,
            epilog=module.EXAMPLE,
        )(taking_urls(module.command))
    return app


def _place(module: ModuleType) -> tuple[int, int]:
    name = module.__name__.rpartition(".")[2]
    return module.PANEL.place, _FIRST.index(name) if name in _FIRST else len(_FIRST)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"syncd {syncd.__version__}")
        raise typer.Exit


def _options_of_all_commands(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
