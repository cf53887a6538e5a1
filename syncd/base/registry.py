"""Finds plugins through entry points. The built-in ones come the same way as any other."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from syncd.errors import SyncdError, UsageError

Group = Literal["syncd.trackers", "syncd.readers", "syncd.checkpoints"]

log = logging.getLogger(__name__)

_METHODS: dict[Group, tuple[str, ...]] = {
    "syncd.trackers": ("check", "open", "environment", "close"),
    "syncd.readers": ("claims", "read"),
    "syncd.checkpoints": (
        "claims_file", "claims_directory", "judge", "step", "is_pointer", "pointed_to",
    ),
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Plugin:
    """An installed entry point, and whether it works."""

    group: Group
    name: str
    target: str
    package: str
    version: str
    problem: str | None


def names(group: Group) -> list[str]:
    """The names installed in a group. Nothing is imported."""
    return sorted({entry.name for entry in _installed(group)})


def load(group: Group, name: str) -> Any:
    """Import one plugin's class, or raise a `SyncdError` that names it."""
    return _load(group, next(entry for entry in _installed(group) if entry.name == name))


def create_all(group: Group) -> dict[str, Any]:
    """One instance of each plugin in a group, by rank. One that fails is named and left out."""
    plugins = {}
    for entry in _installed(group):
        try:
            plugins[entry.name] = _create(group, entry)
        except SyncdError as error:
            log.warning("going on without a plugin: %s", error)
    return dict(sorted(plugins.items(), key=lambda item: (item[1].rank, item[0])))


def survey() -> list[Plugin]:
    """Try every plugin. A tracker is only imported, since it takes a URL to create one."""
    plugins = []
    for group in _METHODS:
        for entry in _installed(group):
            problem = None
            try:
                (_load if group == "syncd.trackers" else _create)(group, entry)
            except SyncdError as error:
                problem = str(error)
            version = entry.dist.version if entry.dist else ""
            plugin = Plugin(group, entry.name, entry.value, _package(entry), version, problem)
            plugins.append(plugin)
    return plugins


def _load(group: Group, entry: EntryPoint) -> Any:
    rivals = [e for e in _installed(group) if e.name == entry.name and e is not entry]
    if rivals and not _is_built_in(entry):
        raise _unusable(entry, f"{_package(rivals[0])} has a plugin of the same name")
    try:
        plugin = entry.load()
    except (Exception, SystemExit) as error:
        raise _unusable(entry, error) from error
    if missing := [name for name in _METHODS[group] if not callable(getattr(plugin, name, None))]:
        raise _unusable(entry, f"{entry.value} has no method {missing[0]}")
    return plugin


def _create(group: Group, entry: EntryPoint) -> Any:
    plugin_class = _load(group, entry)
    try:
        plugin = plugin_class()
    except (Exception, SystemExit) as error:
        raise _unusable(entry, error) from error
    if not isinstance(getattr(plugin, "rank", None), int):
        raise _unusable(entry, f"{entry.value} has no whole number as its rank")
    return plugin


def _unusable(entry: EntryPoint, cause: str | BaseException) -> UsageError:
    problem, remedy = cause, f"repair or uninstall {_package(entry)}"
    if isinstance(cause, SyncdError):
        problem, remedy = cause.problem, cause.remedy or remedy
    elif isinstance(cause, BaseException):
        problem = repr(cause)
    return UsageError(f"cannot load {entry.name!r} in {entry.group}: {problem}", remedy)


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def _is_built_in(entry: EntryPoint) -> bool:
    return _package(entry) == "syncd"


@cache
def _installed(group: Group) -> list[EntryPoint]:
    """By name. A built-in plugin keeps its name, so it comes before any other of that name."""
    found = sorted(entry_points(group=group), key=lambda entry: entry.name)
    if len({entry.name for entry in found}) < len(found):  # reading a package's name is slow
        found.sort(key=lambda entry: (entry.name, not _is_built_in(entry)))
    return found
