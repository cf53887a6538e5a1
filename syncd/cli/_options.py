"""What commands share: their panels in the help, common arguments, and a flag for each setting."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from syncd.base.log_output import start_logging
from syncd.config.settings import OPTIONS, Settings, flag_of
from syncd.config.units import format_duration


class Panel(NamedTuple):
    place: int
    title: str


SYNCING = Panel(0, "Sync")
READING = Panel(1, "Read a store")
CARING = Panel(2, "Care for a store")

RootArgument = Annotated[Path, typer.Argument(metavar="ROOT", help="The directory to watch.")]
StoreArgument = Annotated[
    str, typer.Argument(metavar="STORE", help="A local path or an fsspec URL.")
]
SnapshotOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="This snapshot instead of the newest.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_TYPES = {"value": str | None, "list": list[str] | None, "switch": bool | None}
_ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Settings to read instead of ./syncd.toml.")
]


def with_settings(
    command_name: str, *only: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of its settings, or for `only` those.

    The command's `options` parameter then gets their values, from wherever they were given.
    """
    names = only or [name for name, option in OPTIONS.items() if command_name in option.commands]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            from syncd.config.sources import gather, log_format

            given = {name: arguments.pop(name) for name in names}
            if "log_format" in names:  # first, so that a wrong setting is told in that format
                start_logging(log_format(given["log_format"], config))
            values = gather(given, config)
            command(**arguments, options={n: v for n, v in values.items() if n in names})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        flags = {**{name: _annotation(name) for name in names}, "config": _ConfigOption}
        parameters = own + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        ]
        # Typer reads a command's flags off its signature.
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def default_of(name: str) -> str | None:
    """A setting's default as one would type it, if it is worth telling."""
    default = next(field.default for field in dataclasses.fields(Settings) if field.name == name)
    if isinstance(default, bool) or not isinstance(default, int | float | str):
        return None
    if isinstance(default, enum.Enum):
        return default.name
    return format_duration(default) if isinstance(default, float) else str(default)


def _annotation(name: str) -> Any:
    option = OPTIONS[name]
    default = default_of(name)
    flag = typer.Option(
        flag_of(name),
        metavar=option.metavar or None,
        help=f"{option.help} Default: {default}." if default else option.help,
        rich_help_panel=option.panel,
        show_default=False,
    )
    return Annotated[_TYPES[option.form], flag]
