"""Short ways to fill a store, to look into one, and to watch or break its calls."""

import os
import random
import threading
from pathlib import Path
from typing import NamedTuple

from syncd.store import Change, Checkpoint, File, Limits, Store
from syncd.store.bases import Bases

HOUR = 3600
SMALL = Limits(chunk_size=4096, concurrency=4)


class Bytes:
    """A source in memory."""

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, length):
        return bytes(self.data[offset : offset + length])


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def file_of(writer, data, **upload_options):
    return File(0o644, 10**18, writer.upload(Bytes(data), **upload_options))


def coding_writer(store, state, name="a", room=2**30):
    """It stores each file as a delta from the last one of the same name, where that pays."""
    state.mkdir(exist_ok=True)
    (bases := Bases(state / "bases", lambda held: room)).load()
    return store.writer(name, state_dir=state, compress="on", bases=bases)


def change_of(writer, trial, files, **fields):
    put = {p: file_of(writer, data, series=os.path.basename(p)) for p, data in files.items()}
    return Change(trial, put, **fields)


def save(writer, files, trial="t", **fields):
    return writer.commit([change_of(writer, trial, files, **fields)])


def save_checkpoint(writer, path, data, step=None, **fields):
    trial = path.partition("/")[0]
    commit = save(
        writer, {path: data}, trial, checkpoints={path: Checkpoint("file", step)}, **fields
    )
    assert commit.created
    return commit.snapshot.id


def contents(snapshot):
    return {
        path: snapshot.open(path).read()
        for path, entry in snapshot.walk()
        if isinstance(entry, File)
    }


def files_under(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for folder, _, names in os.walk(directory)
        for path in (Path(folder, name) for name in names)
        if not path.is_symlink()
    }


def extents_of(snapshot, path):
    return snapshot.lookup(path).content.extents


def ids(store):
    return [info.id for info in store.snapshots()]


def let_pass(store, seconds):
    """Make everything in a local store older, as if its clock had moved on."""
    for path in store.local_path.glob("*/*"):
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def pack_bytes(store):
    return sum(path.stat().st_size for path in store.local_path.glob("packs/*"))


class Call(NamedTuple):
    verb: str
    name: str
    size: int


class Spy:
    """Sits under a store's retries. `before` and `after` see each call, and may raise or block."""

    def __init__(self, store):
        retrying = store._history.backend
        self._inner, retrying._inner = retrying._inner, self
        self._lock = threading.Lock()
        self.calls = []
        self.before = self.after = lambda call: None

    def __getattr__(self, verb):
        def relay(name, *arguments):
            call = Call(verb, name, len(arguments[0]) if verb in ("write", "create") else 0)
            with self._lock:
                self.calls.append(call)
            self.before(call)
            try:
                return getattr(self._inner, verb)(name, *arguments)
            finally:
                self.after(call)

        return relay

    def close(self):
        self._inner.close()

    def once(self, moment, verb, folder, action):
        """Run `action` "before" or "after" the next such call."""

        def hook(call):
            if call.verb == verb and call.name.startswith(folder):
                setattr(self, moment, lambda call: None)
                action()

        setattr(self, moment, hook)

    @property
    def sent(self):
        return sum(call.size for call in self.calls)


def spied(url, limits=None):
    store = Store(url, limits=limits)
    return store, Spy(store)
