"""Lets every command with a `store` argument take a `syncd://` URL in its place."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from syncd.base import paths
from syncd.browsing.urls import Address, parse_url
from syncd.errors import UsageError

log = logging.getLogger(__name__)


def taking_urls(command: Callable[..., None]) -> Callable[..., None]:
    """The URL's snapshot and path go to the parameters that the command has for them."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if (url := arguments.get("store")) and (address := parse_url(url)).store != url:
            arguments |= {"store": address.store} | _snapshot(address, arguments)
            arguments |= _path(address, arguments) if address.path else {}
        command(**arguments)

    return run


def _snapshot(address: Address, arguments: dict[str, Any]) -> dict[str, Any]:
    if address.snapshot is not None and "tops" in arguments:
        raise UsageError(
            f"the URL is of snapshot {address.snapshot}, and this acts on the newest",
            f"leave out @{address.snapshot}/ if that is meant",
        )
    if address.snapshot is None or "snapshot" not in arguments:
        return {}
    if arguments["snapshot"] not in (None, address.snapshot):
        raise UsageError("the URL and --snapshot name two snapshots", "give one of them")
    return {"snapshot": address.snapshot}


def _path(address: Address, arguments: dict[str, Any]) -> dict[str, Any]:
    """A path that is given beside the URL starts at the URL's."""
    if arguments.get("trial"):
        raise UsageError("the URL has a path already", "leave out the trial, or give the store")
    for name in {"path", "checkpoint"} & arguments.keys():
        return {name: paths.join(address.path, arguments[name] or "")}
    if "tops" in arguments:
        # An empty one stays so, to be refused: it may be a shell variable that is not set.
        tops = [top and paths.join(address.path, top) for top in arguments["tops"] or ()]
        return {"tops": tops or [address.path]}
    if "trial" in arguments:
        return {"trial": _trial_at(address)}
    if "snapshot" not in arguments:
        log.info("this is about all of the store, and not only %s", address.path)
    return {}


def _trial_at(address: Address) -> str:
    """The trial that holds the path, unless the path holds trials."""
    from syncd.store import Store

    with Store(address.store) as store:
        head = store.snapshot()
        around = (address.path, *paths.ancestors(address.path))
        holder = next((above for above in around if head.trial(above)), address.path)
        return address.path if head.trials(below=address.path) else holder
