"""Compares a script's arguments with those of an earlier process, where `==` cannot."""

import inspect
import types
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import PurePath
from typing import Any

from ray import tune

_DEEPEST = 12
_MISSING = object()


def describe(value: Any, depth: int = _DEEPEST) -> Any:
    """Plain data. Of an object it has the class, and the attributes named as its arguments are."""
    if value is None or isinstance(value, str | int | float | timedelta | PurePath):
        return repr(value)
    if not depth:
        return "..."
    if isinstance(value, Mapping):
        return {str(key): describe(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [describe(each, depth - 1) for each in value]
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, tune.Stopper):  # a change that is missed here would be lost in silence
        return [type(value).__qualname__, describe(attributes, depth - 1)]
    names = [*_arguments_of(type(value)), "sampler"]  # which tells uniform from loguniform
    found = {name: attributes.get(name, attributes.get(f"_{name}")) for name in names}
    return [type(value).__qualname__, describe(found, depth - 1)]


def differences(name: str, old: Any, new: Any) -> Iterator[str]:
    """The names of what differs in two descriptions. No values, since one may be a secret."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(f"{name}.{key}", old.get(key, _MISSING), new.get(key, _MISSING))
    elif old != new:
        yield name


def _arguments_of(kind: Any) -> list[str]:
    try:
        return list(inspect.signature(kind.__init__).parameters)[1:]
    except (TypeError, ValueError):
        return []
