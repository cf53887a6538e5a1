"""Whole snapshots of live training directories, and tracker runs that survive restarts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from syncd.base.redaction import redact
    from syncd.browsing.fetching import local_path
    from syncd.daemon.daemon import Daemon
    from syncd.daemon.supervised import DaemonProcess
    from syncd.errors import SyncdError
    from syncd.store import Store, restore

__all__ = ["Daemon", "DaemonProcess", "Store", "SyncdError", "local_path", "redact", "restore"]

# Imported on first use, so that `syncd --help` and a plugin's worker start at once.
_HOMES = {
    "Daemon": "daemon.daemon",
    "DaemonProcess": "daemon.supervised",
    "Store": "store",
    "SyncdError": "errors",
    "local_path": "browsing.fetching",
    "redact": "base.redaction",
    "restore": "store",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("syncd")
    if name in _HOMES:
        return getattr(import_module(f"syncd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'syncd' has no attribute {name!r}")
