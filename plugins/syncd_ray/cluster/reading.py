"""Finds what is at a path: on this node's disk if all of it is there, else in the store."""

import contextlib
import io
import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

from syncd.capture import COMPLETE_MARKER
from syncd.store import (
    TEMPORARY_PREFIX,
    Directory,
    Entry,
    File,
    NoSnapshotError,
    Snapshot,
    is_under,
)
from syncd_ray.cluster.driver_state import driver_state_of
from syncd_ray.cluster.kv import POLL_SECONDS, Part, Whereabouts
from syncd_ray.cluster.place import Place, lineage, this_node
from syncd_ray.cluster.uploading import walk


@dataclass(frozen=True)
class Item:
    size: int = 0
    mtime_ns: int | None = None

    open: Callable[[], BinaryIO] | None = None
    """None for a directory."""


DIRECTORY = Item()


class View:
    """Reads an experiment for one call of the filesystem. Paths start at its directory."""

    def __init__(self, place: Place, name: str) -> None:
        self._place = place
        self._name = name
        self._driver = driver_state_of(place.store, name)
        self._kv, self._host = self._driver.find_session(place)

    def find(self, path: str) -> Item | None:
        """Waits only for what is inside a checkpoint, so that the driver can ask for any."""
        if not (found := self.save_around(path)):
            return self._find_plain(path)
        top, whereabouts = found
        if top == path and not whereabouts.is_file:
            return None if whereabouts.state == "absent" else DIRECTORY
        return self._contents(top, path).get(path)

    def list(self, path: str, *, recursive: bool) -> dict[str, Item]:
        """What is in a directory that `find` has found, by path."""
        if found := self.save_around(path):
            contents = self._contents(found[0], path)
            if contents.pop(path, None) is None:
                raise FileNotFoundError(f"{path} was deleted, or lost with its node")
            contents.pop(f"{found[0]}/{COMPLETE_MARKER}", None)  # which no node's copy has
            return {p: item for p, item in contents.items() if recursive or _parent(p) == path}
        children = self._list_plain(path)
        for child, item in list(children.items()) if recursive else ():
            if not item.open:
                children |= self.list(child, recursive=True)
        return children

    def save_around(self, path: str) -> tuple[str, Whereabouts] | None:
        """The checkpoint that a path is or lies in, or the file that a worker wrote there."""
        if not self._kv:
            return None
        unsealed = self._kv.unsealed()  # first, since sealing publishes and then withdraws
        for top in lineage(path):
            parts = tuple(part for part in unsealed if part.path == top)
            if parts and self._host and not self._host.is_train and parts[-1].is_own:
                return top, Whereabouts("pending", parts[-1].is_file, parts[-1:])
            if whereabouts := self._kv.locate(top):
                return top, whereabouts
            if parts:
                return top, Whereabouts("pending", parts[-1].is_file)
        return None

    def wait_until_stored(self, top: str) -> None:
        """Wait until the checkpoint at `top` is stored, deleted or lost."""
        for _ in self._while_pending(top):
            pass

    @cached_property
    def snapshot(self) -> Snapshot | None:
        if writer := self._driver.writer:  # what it lacks is in the root, and it needs no request
            return writer.head
        try:
            snapshot = self._place.open_store().snapshot()
        except NoSnapshotError:
            return None
        self._place.check_name(snapshot, self._name)
        return snapshot

    def _while_pending(self, top: str) -> Iterator[Whereabouts]:
        """Gives each turn's whereabouts, and between two has the owner send it first."""
        asked: tuple[Part, ...] = ()
        while self._kv and self._kv.host() and (found := self.save_around(top)):
            yield (whereabouts := found[1])
            if whereabouts.state != "pending":
                return
            if whereabouts.parts != asked:
                self._kv.ask("want", top)
                asked = whereabouts.parts
            time.sleep(2 * POLL_SECONDS)

    def _contents(self, top: str, path: str) -> dict[str, Item]:
        """All at and below a path in the save at `top`, from one version of it."""
        for whereabouts in self._while_pending(top):
            if whereabouts.state == "absent":
                return {}
            if (local := self._on_disk(whereabouts.parts, top)) is not None:
                return {inner: item for inner, item in local.items() if is_under(inner, path)}
        return self._in_store(path)

    def _on_disk(self, parts: tuple[Part, ...], top: str) -> dict[str, Item] | None:
        if not parts or any(part.node != this_node() for part in parts):
            return None
        items: dict[str, Item] = {}
        try:
            for part in reversed(parts):
                directory = self._place.part(part.id)
                for rest, status in walk(directory / top):
                    items[top + rest] = _local(status, partial(self._open_copy, part, top + rest))
        except FileNotFoundError:  # evicted
            return None
        return items

    def _open_copy(self, part: Part, path: str) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError):
            return open(self._place.part(part.id) / path, "rb")
        item = View(self._place, self._name).find(path)  # evicted since it was listed
        if not item or not item.open:
            raise FileNotFoundError(f"{path} was deleted while it was read")
        return item.open()

    def _in_store(self, path: str) -> dict[str, Item]:
        self.__dict__.pop("snapshot", None)  # it may be from before the wait
        entries = self.snapshot.subtree(path) if self.snapshot else ()
        return {inner: item for inner, entry in entries if (item := self._stored(inner, entry))}

    def _stored(self, path: str, entry: Entry | None) -> Item | None:
        if isinstance(entry, File) and self.snapshot:
            return Item(entry.size, entry.mtime_ns, partial(self.snapshot.open, path))
        return DIRECTORY if isinstance(entry, Directory) else None

    def _find_plain(self, path: str) -> Item | None:
        if not path:
            return DIRECTORY
        if file := self._driver.state.get(path):
            return Item(len(file.content), file.mtime_ns, partial(io.BytesIO, file.content))
        if (root := self._driver.root) and (item := _find_on_disk(root / path)):
            return item
        if self._kv and self._kv.located(path):
            return DIRECTORY
        return self._stored(path, self.snapshot.lookup(path)) if self.snapshot else None

    def _list_plain(self, path: str) -> dict[str, Item]:
        prefix = f"{path}/" if path else ""
        names = set(self.snapshot.list(path)) if self.snapshot else set()
        names.update(() if path else self._driver.state)
        if (root := self._driver.root) and (root / path).is_dir():
            names.update(os.listdir(root / path))
        below = self._kv.located(path) if self._kv else ()
        names.update(inner.removeprefix(prefix).partition("/")[0] for inner in below)
        names.discard(COMPLETE_MARKER)
        paths = (prefix + name for name in sorted(names) if not name.startswith(TEMPORARY_PREFIX))
        return {child: item for child in paths if (item := self.find(child))}


def _find_on_disk(path: Path) -> Item | None:
    try:
        return _local(path.stat(), lambda: path.open("rb"))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _local(status: os.stat_result, opener: Callable[[], BinaryIO]) -> Item:
    is_directory = stat.S_ISDIR(status.st_mode)
    return DIRECTORY if is_directory else Item(status.st_size, status.st_mtime_ns, opener)


def _parent(path: str) -> str:
    return path.rpartition("/")[0]
