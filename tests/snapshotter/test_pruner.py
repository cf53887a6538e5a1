import logging
import time
from types import SimpleNamespace

from syncd import Daemon, Store
from syncd.snapshotter import pruner
from syncd.store import Retention
from tests.store.helpers import Spy, let_pass, noise, pack_bytes
from tests.support.node import write
from tests.support.waiting import wait_for

SIZE = 1 << 20


def rotate(daemon, steps):
    root = daemon.settings.root
    for step in steps:
        write(root / f"step={step}.ckpt", noise(SIZE, step))
        (root / f"step={step - 1}.ckpt").unlink(missing_ok=True)
        assert daemon.flush().is_safe


def test_an_idle_daemon_deletes_what_falls_due_and_then_makes_no_request(tmp_path, monkeypatch):
    turns, clock = [], SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr(pruner, "random", SimpleNamespace(uniform=lambda *_: turns.append(1) or 1))
    monkeypatch.setattr(pruner, "_PRUNE_SECONDS", 0.05)
    for module in ("snapshotter.pruner", "store.store"):
        monkeypatch.setattr(f"syncd.{module}.time", clock)
    root, store = write(tmp_path / "root/notes.txt").parent, Store(tmp_path / "store")

    def is_silent():
        spy.calls.clear()
        later = len(turns) + 5
        wait_for(lambda: len(turns) >= later)
        return not spy.calls

    with Daemon(root, to=store.url, settle=0, keep_checkpoints=1) as daemon:
        spy = Spy(daemon._snapshots.store)
        rotate(daemon, range(1, 5))
        wait_for(lambda: store.snapshots()[0].id > 2 and is_silent())
        assert pack_bytes(store) >= 4 * SIZE
        let_pass(store, 2 * 3600)
        clock.monotonic = lambda: time.monotonic() + 2 * 3600
        wait_for(lambda: pack_bytes(store) < 2.5 * SIZE)
        wait_for(is_silent)


def test_the_last_lines_say_what_the_store_holds_and_how_to_free_the_rest(tmp_path, caplog):
    caplog.set_level(logging.INFO, "syncd")
    root, url = write(tmp_path / "root/notes.txt").parent, tmp_path / "store"
    with Daemon(root, to=url, settle=0, once=True) as daemon:
        rotate(daemon, range(1, 7))
    assert "the store holds 6.0 MiB; a prune in an hour frees " in caplog.text
    assert f"`syncd prune --now {url}`" in caplog.text
    Store(url).prune(now=True)
    assert pack_bytes(Store(url)) < 4.1 * SIZE


def test_the_store_has_a_daemons_retention_before_its_first_snapshot(make_node):
    node = make_node(keep="all", keep_best="loss")
    node.sync()
    assert Store(node.store).retention() == Retention(keep=None, keep_best="loss")
    write(node / "a")
    node.sync()
    node.kill(keep="auto", keep_best=None)
    node.sync()
    assert Store(node.store).retention() == Retention(keep_best="loss")
