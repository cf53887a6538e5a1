"""A daemon in the test's own process that makes a pass only when it is told to."""

import itertools
import os
import shutil
import time

import pytest

from syncd import Daemon, Store, restore
from tests.support.command import picture

_clock = itertools.count(time.time_ns() - 3600 * 10**9, 10**7)


def write(path, data="x"):
    """Write a file with a later mtime than any before it, however coarse the clock is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    tick = next(_clock)
    os.utime(path, ns=(tick, tick))
    return path


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())


def save_huggingface(directory, weights="weights"):
    write(directory / "model.safetensors.bin", weights)
    write(directory / "optimizer.pt", weights)
    write(directory / "trainer_state.json", "{}")


class Node:
    def __init__(self, home, store, **options):
        self.root, self.state, self.store = home / "root", home / "state", store
        self.root.mkdir(parents=True, exist_ok=True)
        self._home = home
        self._options = {"settle": 0, "keep": "all", **options}
        self._daemon = None

    def __truediv__(self, path):
        return self.root / path

    def sync(self, *, final=False, timeout=None):
        """Make a pass, and return the reason for each path that it left."""
        if self._daemon is None:
            options = {"to": self.store, "state": self.state, "once": True, **self._options}
            self._daemon = Daemon(self.root, **options)
            self._daemon.start()
        self.status = self._daemon.flush(timeout, final=final)
        return {item.path: item.reason for item in self.status.waiting}

    def stop(self):
        """End as `--once` does."""
        self.sync()
        daemon, self._daemon = self._daemon, None
        return daemon.stop()

    def kill(self, *, lose_state=False, **new_options):
        """End with no last pass. The next `sync` starts a new daemon."""
        if daemon := self._daemon:
            self._daemon = None
            daemon.close()
        if lose_state:
            shutil.rmtree(self.state, ignore_errors=True)
        self._options |= new_options

    def snapshots(self):
        with Store(self.store) as store:
            return [snapshot.id for snapshot in store.snapshots()]

    def stored(self, snapshot=None, **how):
        """The picture of a restored snapshot."""
        if not self.snapshots():
            return {}
        target = self._home / "restored"
        shutil.rmtree(target, ignore_errors=True)
        restore(self.store, target, snapshot=snapshot)
        return picture(target, **how)

    def stored_files(self, snapshot=None):
        return {path: data for path, data in self.stored(snapshot).items() if data is not None}


@pytest.fixture
def make_node(tmp_path):
    """Nodes with roots and states of their own, and one store."""
    nodes = []

    def make(store=None, **options):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", store or tmp_path / "store", **options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.kill()


@pytest.fixture
def node(make_node):
    return make_node()
