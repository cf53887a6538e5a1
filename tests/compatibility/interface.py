"""Describes what programs rely on. At a release, run it to write a file for tests/golden."""

import dataclasses
import inspect
import json
from importlib import import_module

import typer

from syncd.cli import create_app

MODULES = ["syncd", "syncd.capture", "syncd.errors", "syncd.metrics", "syncd.metrics.readers",
           "syncd.store", "syncd.testing", "syncd_ray", "syncd_mlflow", "syncd_wandb"]  # fmt: skip


def names():
    """The parameters of each public function, class and method, by its full name."""
    found = {}
    for module in map(import_module, MODULES):
        defined = [n for n, v in vars(module).items() if _is_from(v, module.__name__)]
        for name in getattr(module, "__all__", defined):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = _parameters(value)
            for member, inner in _members(value).items():
                found[f"{module.__name__}:{name}.{member}"] = _parameters(inner)
    return found


def flags():
    """The options of each command."""
    commands = typer.main.get_command(create_app()).commands
    return {
        name: sorted(flag for p in command.params for flag in p.opts if flag.startswith("-"))
        for name, command in commands.items()
    }


def fields(value, prefix=""):
    """The paths of the keys in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in fields(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {p for k, v in value.items() for p in (prefix + k, *fields(v, f"{prefix}{k}."))}


def _is_from(value, package):
    return str(getattr(value, "__module__", "")).startswith(package)


def _members(value):
    if not inspect.isclass(value):
        return {}
    own = {n: v for c in value.__mro__ if _is_from(c, "syncd") for n, v in vars(c).items()}
    if dataclasses.is_dataclass(value):
        own |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    return {name: member for name, member in own.items() if not name.startswith("_")}


def _parameters(value):
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []


if __name__ == "__main__":
    for kind, entries in (("name", names()), ("flags", flags())):
        for name, words in sorted(entries.items()):
            print(json.dumps([kind, name, words]))
