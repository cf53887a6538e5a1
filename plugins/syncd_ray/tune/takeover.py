"""Finds and fetches a sweep that Ray itself stored at a URL which now names a store."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from syncd.capture import COMPLETE_MARKER
from syncd.errors import StoreError
from syncd_ray import markers
from syncd_ray.files import TRIAL
from syncd_ray.tune.states import newest_of

_OF_A_STORE = ("format.json", "README.txt")
_OF_A_TRIAL = ("params.json", TRIAL)


@dataclass(frozen=True)
class PlainSweep:
    """An experiment's directory in Ray's own storage. It is only read."""

    url: str
    state: bytes
    _filesystem: Any
    _path: str

    @classmethod
    def at(cls, url: str, name: str) -> "PlainSweep | None":
        """`url` was its `storage_path`, or is that with its name."""
        for place in (f"{url.rstrip('/')}/{name}", url):
            with _reading(place), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                filesystem, path = _connect(place)
                # First, since a list of nothing asks outside the URL, which a role may forbid.
                filesystem.cat_file(f"{path}/tuner.pkl")
                names = [each.rpartition("/")[2] for each in filesystem.ls(path, detail=False)]
                if state := newest_of(names):
                    return cls(place, filesystem.cat_file(f"{path}/{state}"), filesystem, path)
        return None

    def fetch(self, target: Path) -> None:
        """Without the checkpoints that nothing shows to be whole."""
        with _reading(self.url):
            found = [each[len(self._path) + 1 :] for each in self._filesystem.find(self._path)]
            paths = {path: path.split("/") for path in found if path and not path.endswith("/")}
            trials = {p[0] for p in paths.values() if len(p) == 2 and p[1] in _OF_A_TRIAL}
            whole = {"/".join(p[:2]) for p in paths.values() if p[2:] == [COMPLETE_MARKER]}
            whole.update(markers.ray_kind().pointed_to(self.state))

            def is_wanted(parts: list[str]) -> bool:
                if ".." in parts or len(parts) == 1:
                    return ".." not in parts and parts[0] not in _OF_A_STORE
                if len(parts) > 2 and parts[1].startswith("checkpoint_"):
                    return "/".join(parts[:2]) in whole
                return parts[0] in trials

            wanted = [path for path, parts in paths.items() if is_wanted(parts)]
            for directory in {(target / path).parent for path in wanted}:
                directory.mkdir(parents=True, exist_ok=True)
            sources = [f"{self._path}/{path}" for path in wanted]
            self._filesystem.get(sources, [str(target / path) for path in wanted])
            for checkpoint in filter(Path.is_dir, map(target.joinpath, whole)):
                (checkpoint / COMPLETE_MARKER).touch()  # a marker counts only if it is the newest


def _connect(url: str) -> tuple[Any, str]:
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    if url.startswith(("gs://", "gcs://")):
        # fsspec would choose a subclass that first asks for the bucket's layout, over gRPC.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**options), url.partition("://")[2].rstrip("/")
    filesystem, path = fsspec.url_to_fs(url, **options)
    return filesystem, path.rstrip("/")


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each cloud's library has errors of its own
        raise StoreError(
            f"cannot read what Ray may have stored at {url}: {error}", "start the sweep again"
        ) from error
