"""A snapshot as a read-only fsspec filesystem: `syncd://trial/metrics.csv::s3://bucket/exp`."""

import errno
import io
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NoReturn, cast

from fsspec.spec import AbstractFileSystem, make_instance
from fsspec.utils import stringify_path

from syncd.base import paths
from syncd.errors import UsageError
from syncd.store.entries import Directory, File, Link
from syncd.store.links import resolve
from syncd.store.snapshot import Snapshot
from syncd.store.store import Store

_START = re.compile(r"syncd://(?:@([0-9]+)(?:/|\Z))?")


def url_of(store: Store, path: str, snapshot: int | None = None) -> str:
    """The URL that fsspec opens a path by. Without `snapshot` it means the newest."""
    start = f"@{snapshot}/" if snapshot else "/" if path.startswith("@") else ""
    return f"syncd://{start}{path}::{store.url}"


class SnapshotFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Shows one snapshot for as long as it lives, also in the processes that it is sent to.

    `fo` is the store and `target_options` are for the store's own filesystem, as fsspec passes
    them for a chained URL. `snapshot` is by default the newest. Of one that was pruned, the
    checkpoints that are kept can be read, and any other path raises NoSnapshotError.
    """

    protocol = "syncd"
    root_marker = ""
    cachable = False  # a cached instance would go on showing an old snapshot

    def __init__(
        self,
        fo: str | os.PathLike[str] | None = None,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        snapshot: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not fo:
            raise UsageError("the URL names no store", "write it like syncd://PATH::STORE")
        if snapshot is not None and not str(snapshot).isdecimal():
            raise UsageError(f"snapshot cannot be {snapshot!r}", "give a snapshot's number")
        url = os.fspath(fo)
        if target_protocol and "://" not in url:
            url = f"{target_protocol}://{url}"
        self._store = Store(url, storage_options=target_options)
        self._url = str(self._store.local_path or url)
        self._target_options = target_options
        self._opened = self._store.what_is_left(None if snapshot is None else int(snapshot))
        self._opened_by = os.getpid()
        self.snapshot = self._opened.id

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"target_options": self._target_options, "snapshot": self.snapshot}
        return make_instance, (type(self), (self._url,), options)

    @property
    def _fs_token(self) -> str:
        """Dask and others key their caches on it."""
        return self._opened.manifest.summary.token

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [*map(cls._strip_protocol, path)]
        text = stringify_path(path)
        if start := _START.match(text):
            text = text[start.end() :].partition("::")[0]
        return "/".join(name for name in text.split("/") if name not in ("", "."))

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, int]:
        start = _START.match(path)
        return {"snapshot": int(start[1])} if start and start[1] else {}

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return _describe(path, resolve(self._current(), path)[1])

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        real, entry = resolve(self._current(), path)
        found = [_describe(path, entry)] if isinstance(entry, File) else []
        for name, child in self._current().list(real).items():
            inner = f"{path}/{name}".lstrip("/")
            if target := self._follow(inner) if isinstance(child, Link) else child:
                found.append(_describe(inner, target))
        return found if detail else [details["name"] for details in found]

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        with self._open(self._strip_protocol(path)) as file:
            span = range(file.size)[start:end]
            file.seek(span.start)
            return file.read(len(span))

    def exists(self, path: str, **_: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> "_File":
        if mode != "rb":
            self._refuse(path)
        real, entry = resolve(self._current(), path)
        file = _File(cast("io.BufferedReader", self._current().open(real)).detach())
        file.size = cast("File", entry).size
        return file

    def _refuse(self, path: Any = None, *_: Any, **__: Any) -> NoReturn:
        problem = "A snapshot is read-only; write under the root that syncd watches"
        raise PermissionError(errno.EROFS, problem, path)

    mkdir = makedirs = rmdir = rm = rm_file = touch = _refuse
    copy = cp_file = mv = put = put_file = pipe = pipe_file = _refuse

    def _current(self) -> Snapshot:
        if self._opened_by != os.getpid():  # connections do not survive a data loader's fork
            self._store = Store(self._url, storage_options=self._target_options)
            self._opened, self._opened_by = self._store.what_is_left(self.snapshot), os.getpid()
        return self._opened

    def _type_of(self, path: str) -> str | None:
        """Unlike fsspec's own methods, it does not take a failing store for an absent file."""
        try:
            return str(self.info(path)["type"])
        except OSError:
            return None

    def _follow(self, link: str) -> File | Directory | None:
        """None if it leads nowhere, or back up, so that a walk would never end."""
        snapshot = self._current()
        try:
            real, entry = resolve(snapshot, link)
        except OSError:
            return None
        passed = (resolve(snapshot, above)[0] for above in paths.ancestors(link))
        return None if any(paths.is_under(place, real) for place in passed) else entry


class _File(io.BufferedReader):
    size: int
    """fsspec expects it of a file."""


def _describe(path: str, entry: File | Directory) -> dict[str, Any]:
    details = {"name": path, "mode": entry.mode, "mtime": entry.mtime_ns / 1e9}
    if isinstance(entry, File):
        return details | {"type": "file", "size": entry.size, "version": entry.version}
    return details | {"type": "directory", "size": 0}
