import errno
import logging
import os
import threading
import time
from types import SimpleNamespace

import pytest

from syncd import Daemon, Store
from syncd.config.settings import Settings
from syncd.snapshotter import pruner
from syncd.store import Retention
from tests.store.helpers import SMALL, Spy, let_pass, noise, pack_bytes
from tests.store.test_kept import rotation, scratch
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
        daemon.flush()  # a pack that the notes shared with a checkpoint would need a second hour
        rotate(daemon, range(1, 5))
        wait_for(lambda: store.snapshots()[0].id > 3 and is_silent())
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
    node.kill(keep=2, keep_best=None)
    node.sync()
    assert Store(node.store).retention() == Retention(keep=2, keep_best="loss")


def joined(url, **options):
    store = Store(url, limits=SMALL)
    writer, joining = store.writer("a"), pruner.Pruner(Settings.of(url, options), None, list)
    joining.join(store, writer)
    return store, writer, joining


@pytest.mark.parametrize("asked_later", [False, True])
@pytest.mark.parametrize(
    "asked", [Retention(keep=None), Retention(keep_within=3600), Retention(keep_checkpoints=9)]
)
def test_default_options_give_up_nothing_that_the_store_was_asked_to_keep(
    tmp_path, asked, asked_later
):
    store, writer, daemon = joined(tmp_path)
    for step in range(1, 8):
        writer.commit([rotation(writer, step)])
    store.remember(asked)
    if not asked_later:
        *_, daemon = joined(tmp_path)
    daemon.finish()
    assert store.retention() == asked
    assert store.what_is_left(1).lookup("t/c1/w")


def test_default_options_keep_no_less_than_the_default(tmp_path):
    store, writer, _ = joined(tmp_path, keep=1, keep_checkpoints=0)
    writer.commit([rotation(writer, 1)])
    joined(tmp_path)
    assert store.retention() == Retention()


def test_a_prune_overwrites_no_commit_in_a_store_that_takes_one_writer(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", link)
    store, writer, daemon = joined(tmp_path)
    for step in range(1, 8):
        writer.commit([rotation(writer, step), scratch(writer, step)])
    commit = threading.Thread(target=writer.commit, args=([rotation(writer, 8)],))
    Spy(store).once("before", "create", "snapshots", lambda: (commit.start(), commit.join(0.5)))
    daemon.finish()
    commit.join()
    assert Store(tmp_path).snapshot().lookup("t/c8/w")
