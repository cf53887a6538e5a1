"""Decides where a write goes: into a part, the driver's root, Ray's state, or straight through."""

import filecmp
import io
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from syncd.errors import StoreError, UsageError
from syncd.store import TEMPORARY_PREFIX, Change, Directory, is_under
from syncd_ray.cluster.driver_state import driver_state_of
from syncd_ray.cluster.kv import POLL_SECONDS, Part
from syncd_ray.cluster.place import Place, this_node
from syncd_ray.cluster.reading import View
from syncd_ray.cluster.uploading import NODE_RANK, NODE_WRITER, upload

_TUNE_CHECKPOINT = re.compile(r"[^/]+/checkpoint_[^/]+")
_BEFORE_ANY_HOOK = re.compile(r"(tuner|trainable|trainer)\.pkl|[^/]*[-_]states?-[^/]*")

_thread = threading.local()


def expect_a_save() -> None:
    """Ray looks for its marker just before each save, which tells two under one name apart."""
    _thread.expects_a_save = True


class FileWriter:
    """Changes an experiment for one call of the filesystem. Paths start at its directory."""

    def __init__(self, place: Place, name: str) -> None:
        self._place = place
        self._name = name
        self._driver = driver_state_of(place.store, name)
        self._kv, self._host = self._driver.find_session(place)

    def make_directory(self, path: str) -> None:
        """Outside a checkpoint, a directory comes into being with its first file."""
        is_new_save = vars(_thread).pop("expects_a_save", False)
        if self._is_the_drivers(path):
            return
        part = self._open_part(path)
        if (not part or (is_new_save and part.path == path)) and self._is_checkpoint(path):
            part = self._begin(path)
        if part:
            self._place.make(self._place.part(part.id) / path)

    def create(self, path: str) -> pa.NativeFile:
        driver, is_top = self._driver, "/" not in path
        if is_top and (driver.session or (not self._kv and _BEFORE_ANY_HOOK.fullmatch(path))):
            buffer = io.BytesIO()
            return _whole_on_close(buffer, lambda: driver.write_state(path, buffer.getvalue()))
        if driver.root and self._is_the_drivers(path):
            return _replacing(driver.root / path)
        if part := self._open_part(path):
            self._place.make((file := self._place.part(part.id) / path).parent)
            return pa.OSFile(str(file), "w")
        around = View(self._place, self._name).save_around(path)
        if not self._kv or (around and not around[1].is_file):
            return self._write_through(path, around[0] if around else None)
        part = Part.begin(path, is_file=True)
        self._place.make((file := self._place.part(part.id) / path).parent)
        return _whole_on_close(file.open("wb"), lambda: self._announce(part))

    def delete(self, path: str) -> None:
        driver, view = self._driver, View(self._place, self._name)
        if (part := self._open_part(path)) and part.path != path:
            _remove(self._place.part(part.id) / path)
            return
        around = view.save_around(path)
        if self._kv and around and around[0] != path:
            view.wait_until_stored(around[0])
            self._kv.ask("amend", around[0])
        elif driver.session:
            driver.session.delete(path)
        elif self._kv:
            self._kv.ask("delete", path)
        if not around or around[0] != path:
            driver.delete_state(path)
            if driver.root:
                _remove(driver.root / path)
            if view.snapshot and (store := self._place.open_store()).snapshot().lookup(path):
                store.forget([path])
                self._refresh()

    def _is_the_drivers(self, path: str) -> bool:
        """Asks the kv nothing, since Tune copies thousands of these every few seconds."""
        session = self._driver.session
        return bool(session and not session.host.is_train and not _TUNE_CHECKPOINT.match(path))

    def _open_part(self, path: str) -> Part | None:
        """The one that this process is writing at or above a path."""
        parts = self._kv.unsealed() if self._kv else ()
        ours = [p for p in parts if p.is_own and not p.is_file and is_under(path, p.path)]
        return ours[-1] if ours else None

    def _is_checkpoint(self, path: str) -> bool:
        if not self._host:
            return path.rpartition("/")[2].startswith("checkpoint_")
        if not self._host.is_train:
            return bool(_TUNE_CHECKPOINT.fullmatch(path))
        around = View(self._place, self._name).save_around(path)
        return bool(path) and (not around or around[0] == path)

    def _begin(self, path: str) -> Part:
        if not self._kv:
            raise _no_callback(path)
        while self._kv.is_crowded(this_node()):
            time.sleep(POLL_SECONDS)
        self._announce(part := Part.begin(path))
        return part

    def _announce(self, part: Part) -> None:
        if not self._kv or not self._kv.host():
            raise _no_callback(part.path)
        self._kv.announce(part)

    def _write_through(self, path: str, checkpoint: str | None) -> pa.NativeFile:
        """For a late addition, as by `set_metadata`. Closing returns once it is stored."""
        view, parent = View(self._place, self._name), path.rpartition("/")[0]
        if checkpoint:
            view.wait_until_stored(checkpoint)
        holder = checkpoint or parent
        directory = view.snapshot.lookup(holder) if view.snapshot else None
        if not isinstance(directory, Directory):
            raise FileNotFoundError(f"{holder} is gone") if checkpoint else _no_callback(path)
        file = tempfile.NamedTemporaryFile(prefix="syncd-")  # noqa: SIM115 - the stream closes it

        def commit() -> None:
            writer = self._place.open_store().writer(NODE_WRITER)
            put = {path: upload(writer, Path(file.name), lambda _: None)[""]}
            trial = path.partition("/")[0]
            trial = trial if writer.head.trial(trial) else ""
            expects = {holder: directory.version} if holder else {}
            change = Change(trial, put, expects=expects, restored=True, rank=NODE_RANK)
            for rejection in writer.commit([change]).rejected.values():
                raise StoreError(f"cannot store {path}: {rejection.value}", "write it again")
            if self._kv and checkpoint:
                self._kv.ask("amend", checkpoint)
            self._refresh()

        return _whole_on_close(file, commit)  # type: ignore[arg-type]

    def _refresh(self) -> None:
        if self._driver.writer:
            self._driver.writer.refresh()


class _Stream:
    """Unlike those of `io`, it is not closed when it is dropped, as after a failed copy."""

    def __init__(self, file: BinaryIO, on_whole: Callable[[], None]) -> None:
        self.closed = False
        self.write, self.flush, self.tell = file.write, file.flush, file.tell
        self._file = file
        self._on_whole = on_whole

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            with self._file:
                self._file.flush()
                self._on_whole()


def _whole_on_close(file: BinaryIO, on_whole: Callable[[], None]) -> pa.NativeFile:
    return pa.PythonFile(_Stream(file, on_whole), mode="w")


def _replacing(target: Path) -> pa.NativeFile:
    """Ray copies all of its files again every few seconds, changed or not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")

    def replace() -> None:
        if target.exists() and filecmp.cmp(partial, target, shallow=False):
            partial.unlink()
        else:
            os.replace(partial, target)

    return _whole_on_close(partial.open("wb"), replace)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _no_callback(path: str) -> UsageError:
    return UsageError(
        f"nothing would upload {path}, since local_first has no callback at work",
        "add SyncdCallback() to RunConfig(callbacks=...), or for Ray Train SyncdTrainCallback()",
    )
