"""Snapshots for Ray's loaders, which take a pyarrow filesystem and no fsspec URL."""

from typing import Any, NamedTuple

import fsspec
from pyarrow import fs

from syncd.errors import UsageError


class Location(NamedTuple):
    path: str
    filesystem: Any


def locate(url: str, **storage_options: Any) -> Location:
    """The path and the filesystem of a `syncd://` URL, as in `Checkpoint(*locate(url))`.

    The filesystem stays with the snapshot that it opens, also when it is sent to a worker.
    """
    if not url.startswith("syncd://"):
        raise UsageError(f"{url} is not in a snapshot", "write it like syncd://PATH::STORE")
    files, path = fsspec.url_to_fs(url, **storage_options)
    files.info(path)  # Ray takes some paths that are missing for empty directories
    return Location(path, fs.PyFileSystem(fs.FSSpecHandler(files)))
