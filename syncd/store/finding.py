"""Finds the stores under a prefix, by listing one folder at a time."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from syncd.base.parallel import run_all
from syncd.base.paths import join, name_of
from syncd.base.redaction import redact
from syncd.errors import StoreError
from syncd.store.backends import backend_for, local_path_of
from syncd.store.backends.retrying import RetryingBackend
from syncd.store.limits import Limits

_OF_A_STORE = frozenset({"snapshots", "packs", "pins", "trash", "clock", "heartbeats"})

_Listing = dict[str, bool]
"""By name, whether it is a folder."""


def stores_under(prefix: str) -> list[str]:
    """The URLs of the stores at and below a directory or a URL, sorted.

    Links are not followed. A folder that cannot be listed is an error, since it may hold stores.
    """
    limits, local = Limits(), local_path_of(prefix)
    top = str(local or prefix).rstrip("/")
    list_folder = partial(_list_directory, local) if local else _lister_of(top, limits)

    def look_into(folder: str) -> _Listing:
        try:
            return list_folder(folder)
        except FileNotFoundError:
            return {}
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise StoreError(
                redact(f"cannot look for stores in {top}/{folder}: {cause}"),
                "check the URL and your access to it, or give a narrower prefix",
            ) from error

    found, level = [], [""]
    while level:
        listings = zip(level, run_all(look_into, level, limits.concurrency), strict=True)
        level = []
        for folder, listing in listings:
            below = {name for name, is_folder in listing.items() if is_folder}
            if "format.json" in listing and ("snapshots" in below or "README.txt" in listing):
                found.append(f"{top}/{folder}" if folder else top)
                below -= _OF_A_STORE  # any other may be the store of a group of nodes
            level += (join(folder, name) for name in below)
    return sorted(found)


def _list_directory(top: Path, folder: str) -> _Listing:
    with os.scandir(top / folder) as entries:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}


def _lister_of(url: str, limits: Limits) -> Callable[[str], _Listing]:
    from fsspec.core import url_to_fs

    from syncd.store.backends.clouds import GcsBackend, gcs_filesystem

    backend = backend_for(url, {}, limits)
    try:  # names a wrong bucket or endpoint within seconds
        RetryingBackend(backend, redact(url), limits).list("clock")
    finally:
        backend.close()
    options = {"skip_instance_cache": True, "use_listings_cache": False}
    if isinstance(backend, GcsBackend):
        files = gcs_filesystem(options)
        root = files._strip_protocol(url)
    else:
        files, root = url_to_fs(url, **options)

    def list_folder(folder: str) -> _Listing:
        path = join(root.rstrip("/"), folder)
        # A bucket may show a folder's placeholder among what the folder holds.
        return {
            name_of(name): item["type"] == "directory"
            for item in files.ls(path, detail=True)
            if (name := item["name"].rstrip("/")) != path
        }

    return list_folder
