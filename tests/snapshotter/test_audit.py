"""What the store has lost is sent again, or syncd says that it cannot be."""

import os
import shutil
from collections import Counter

import pytest

from syncd import Store
from syncd.base.timing import Timings
from syncd.errors import StoreError
from syncd.store.backends.local import LocalBackend
from tests.support.command import picture, syncd
from tests.support.node import save_huggingface, write
from tests.support.waiting import wait_for


def packs(node):
    return set((node.store / "packs").iterdir())


def save(node, step):
    """Returns the packs that it added."""
    before = packs(node) if node.store.exists() else set()
    save_huggingface(node / f"t/checkpoint-{step}", os.urandom(100_000))
    assert node.sync() == {}
    return packs(node) - before


def is_sound(node):
    with Store(node.store) as store:
        return store.snapshot().id in store.verify(data=True).sound


@pytest.mark.parametrize("restarts", [False, True])
def test_a_store_that_is_put_back_gets_the_difference_again(node, tmp_path, restarts):
    save(node, 1)
    shutil.copytree(node.store, tmp_path / "backup")
    save(node, 2)
    if restarts:
        node.kill()
    shutil.rmtree(node.store)
    shutil.copytree(tmp_path / "backup", node.store)

    assert node.sync() == {}
    assert node.status.is_safe
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_lost_pack_is_sent_again(node, restarts):
    lost = save(node, 1)
    save(node, 2)
    if restarts:
        node.kill()
    max(lost, key=os.path.getsize).unlink()

    assert node.sync() == {}
    assert node.status.is_safe
    assert is_sound(node)
    assert node.stored() == picture(node.root)


def test_a_loss_that_the_disk_cannot_mend_is_exit_1(node):
    lost = save(node, 1)
    node.kill()
    shutil.rmtree(node / "t")
    write(node / "other/notes.txt")
    max(lost, key=os.path.getsize).unlink()

    done = syncd("watch", node.root, "--to", node.store, "--state", node.state, "--once", expect=1)
    assert "packs are missing from the store" in done.stderr
    assert "t/checkpoint-1" in done.stderr


def test_a_prune_that_fails_is_a_warning(make_node, monkeypatch):
    def fail(*_, **__):
        raise StoreError("deleting is denied", "grant it")

    monkeypatch.setattr(Store, "prune", fail)
    node = make_node(keep=1)
    save(node, 1)
    node.sync()
    save(node, 2)
    status = node.stop()
    assert status.is_safe
    assert ["deleting is denied" in warning for warning in status.warnings] == [True]


@pytest.mark.parametrize("folder", ["packs/", "snapshots/"])
def test_one_bad_download_is_no_damage(node, monkeypatch, folder):
    save(node, 1)
    read, tries = LocalBackend.read, Counter()

    def spoil_the_first_try(backend, name, span=None):
        data = read(backend, name, span)
        tries[name] += name.startswith(folder)
        return bytes(len(data)) if tries[name] == 1 else data

    node.kill()
    monkeypatch.setattr(LocalBackend, "read", spoil_the_first_try)
    assert node.stored() == picture(node.root)
    assert max(tries.values()) > 1


def test_a_pack_that_was_emptied_counts_as_lost(node):
    for pack in save(node, 1):
        pack.unlink()
        pack.touch()
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("size", [10, 100_000, 9_000_000])
def test_a_pack_that_was_cut_short_is_sent_again(node, restarts, size):
    write(node / "t/samples.bin", os.urandom(size))
    assert node.sync() == {}
    if restarts:
        node.kill()
    pack = max(packs(node), key=os.path.getsize)
    os.truncate(pack, pack.stat().st_size - 2)  # the last byte may be padding

    assert node.sync() == {}
    assert is_sound(node)
    assert node.stored() == picture(node.root)


def test_a_lost_format_file_is_written_again(node):
    save(node, 1)
    identity = (node.store / "format.json").read_bytes()
    (node.store / "format.json").unlink()

    assert node.sync() == {}
    assert (node.store / "format.json").read_bytes() == identity
    assert node.stored() == picture(node.root)


def test_a_format_file_that_was_spoilt_is_not_safe(make_node):
    node = make_node(timings=Timings(without_progress=2))
    save(node, 1)
    (node.store / "format.json").write_text("{")

    node.sync()
    assert not node.status.is_safe
    assert "format.json" in node.status.problems[0]


def during_the_next_commit(monkeypatch, mishap):
    """The store drops the request that creates a snapshot, and something befalls it meanwhile."""
    create, mishaps = LocalBackend.create, [mishap]

    def fail_once(backend, name, data):
        if name.startswith("snapshots/") and mishaps:
            mishaps.pop()()
            raise ConnectionResetError
        return create(backend, name, data)

    monkeypatch.setattr(LocalBackend, "create", fail_once)


def test_no_snapshot_builds_on_one_that_an_outage_took(node, tmp_path, monkeypatch):
    save(node, 1)
    shutil.copytree(node.store, tmp_path / "backup")
    save(node, 2)

    def put_back():
        shutil.rmtree(node.store)
        shutil.copytree(tmp_path / "backup", node.store)

    during_the_next_commit(monkeypatch, put_back)
    save(node, 3)
    with Store(node.store) as store:
        assert store.verify(data=True).damaged == {}
    assert node.stored() == picture(node.root)


def test_packs_that_an_outage_took_are_sent_again_without_a_flush(make_node, monkeypatch):
    node = make_node(once=False, interval=12)  # so that no prune finds the loss first
    save(node, 1)
    before, taken = packs(node), []

    def lose_the_new_packs():
        taken.extend(pack.unlink() for pack in packs(node) - before)

    during_the_next_commit(monkeypatch, lose_the_new_packs)
    save_huggingface(node / "t/checkpoint-2", os.urandom(100_000))

    def is_mended():
        with Store(node.store) as store:
            return taken and store.snapshot().has("t/checkpoint-2") and is_sound(node)

    wait_for(is_mended)
