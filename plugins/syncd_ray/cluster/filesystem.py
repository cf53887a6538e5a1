"""`local_first`, as pyarrow sees it."""

import errno
import io
import os
import shutil
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import fs

import syncd
from syncd.config import parse_size
from syncd.errors import UsageError
from syncd_ray.cluster.place import Place
from syncd_ray.cluster.reading import DIRECTORY, Item, View
from syncd_ray.cluster.writing import FileWriter, expect_a_save
from syncd_ray.options import as_store

_MARKER = ".validate_storage_marker"
"""By this file Ray tests that all nodes see the same storage. They do, so it is never stored."""


def local_first(
    store: str | os.PathLike[str],
    local_dir: str | os.PathLike[str] | None = None,
    *,
    keep_local: int | str = "10GiB",
) -> Any:
    """A pyarrow filesystem for `RunConfig(storage_filesystem=..., storage_path="results")`.

    A trial writes its checkpoints to its node's disk, under `local_dir`, and trains on while they
    go to `store`. Each node keeps up to `keep_local` bytes of those that are stored. The run needs
    a `SyncdCallback`, or for Ray Train a `SyncdTrainCallback`.
    """
    if (url := as_store(store)) is None:
        raise UsageError("local_first needs a store", "give an fsspec URL that all nodes can reach")
    if syncd.redact(url) != url:
        raise UsageError(
            f"the URL {url} holds a secret, which Ray would pickle into its stored state",
            "give the credentials to each node through the cloud's usual variables or roles",
        )
    syncd.Store(url).close()  # which refuses an unknown scheme
    try:
        limit = parse_size(keep_local)
    except ValueError as error:
        raise UsageError(f"keep_local cannot be {keep_local!r}", str(error)) from None
    return fs.PyFileSystem(_Handler(Place(url, _as_directory(local_dir), limit)))


def place_of(filesystem: Any) -> Place | None:
    handler = getattr(filesystem, "handler", None)
    return handler.place if isinstance(handler, _Handler) else None


def split(path: str) -> tuple[str, str]:
    """The experiment's name and the path in it, from `STORAGE_PATH/NAME/...`."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise UsageError(f"local_first cannot follow the path {path}", "write it without ..")
    return "".join(names[1:2]), "/".join(names[2:])


class _Handler(fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(self, place: Place) -> None:
        self.place = place
        self._listed: dict[str, Item] = {}
        """A copy lists a checkpoint and then opens its files, which must be of that version."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handler, (self.place,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and other.place == self.place

    def __hash__(self) -> int:
        return hash(self.place)

    def get_type_name(self) -> str:
        return "syncd"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [_info(path, self._find(path)) for path in paths]

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        base = selector.base_dir.rstrip("/")
        name, path = split(base)
        if (found := self._find(base)) is None:
            return [] if selector.allow_not_found else _fail(errno.ENOENT, base)
        if found.open:
            _fail(errno.ENOTDIR, base)
        items = View(self.place, name).list(path, recursive=selector.recursive) if name else {}
        start = len(path) + 1 if path else 0
        listed = {f"{base}/{inner[start:]}": item for inner, item in items.items()}
        if selector.recursive:
            self._listed = dict(listed)
        return [_info(inner, item) for inner, item in listed.items()]

    def open_input_file(self, path: str) -> Any:
        item = self._listed.pop(path, None) or self._find(path) or _fail(errno.ENOENT, path)
        return pa.PythonFile(item.open() if item.open else _fail(errno.EISDIR, path), mode="r")

    open_input_stream = open_input_file

    def create_dir(self, path: str, recursive: bool) -> None:
        name, inner = split(path)
        if inner:
            FileWriter(self.place, name).make_directory(inner)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        self._listed.pop(path, None)
        name, inner = split(path)
        if inner == _MARKER:
            self.place.reopen_store()
            _ = View(self.place, name).snapshot  # a wrong store or name shows before any training
            return pa.BufferOutputStream()
        if path.endswith(_MARKER) or not inner:
            raise UsageError(
                f"local_first cannot keep {path}",
                'give RunConfig(storage_path="results"), and a name without a slash',
            )
        return FileWriter(self.place, name).create(inner)

    def copy_file(self, source: str, target: str) -> None:
        with self.open_input_file(source) as reader, self.open_output_stream(target, None) as file:
            shutil.copyfileobj(reader, file)

    def delete_file(self, path: str) -> None:
        name, inner = split(path)
        if not inner:
            self._refuse()
        if not self._find(path):
            _fail(errno.ENOENT, path)
        self._listed = {}
        FileWriter(self.place, name).delete(inner)

    delete_dir = delete_file

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        selector = fs.FileSelector(path, allow_not_found=missing_dir_ok)
        for info in self.get_file_info_selector(selector):
            self.delete_file(info.path)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("local_first cannot move, append, or delete a whole experiment")

    move = open_append_stream = delete_root_dir_contents = _refuse

    def _find(self, path: str) -> Item | None:
        name, inner = split(path)
        if inner == _MARKER:
            expect_a_save()
            return Item(open=io.BytesIO)
        return View(self.place, name).find(inner) if inner else DIRECTORY


def _info(path: str, item: Item | None) -> Any:
    if item is None or not item.open:
        return fs.FileInfo(path, fs.FileType.Directory if item else fs.FileType.NotFound)
    return fs.FileInfo(path, fs.FileType.File, size=item.size, mtime_ns=item.mtime_ns)


def _fail(code: int, path: str) -> NoReturn:
    raise OSError(code, os.strerror(code), path)


def _as_directory(value: object) -> str | None:
    """`~` stays, since each node has its own."""
    if value is None:
        return None
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(text, str) or not text.strip() or "://" in text:
        raise UsageError(f"local_dir cannot be {value!r}", "give a path on each node's own disk")
    return text if text.startswith("~") else os.path.abspath(text)
