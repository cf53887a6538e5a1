"""Which saves become deltas of each other, and what that takes of the node's disk."""

import json
import shutil

import pytest

from syncd import Store
from tests.store.helpers import files_under
from tests.store.test_format import GOLDEN
from tests.support.command import picture, syncd
from tests.support.node import write
from tests.support.tensors import archive, safetensors, weights
from tests.support.waiting import wait_for

SIZE = 200_000


def rotating(node, step, tensors):
    write(path := node / f"checkpoint-{step}/model.safetensors", safetensors(tensors))
    write(node / f"checkpoint-{step}/trainer_state.json", "{}")
    shutil.rmtree(node / f"checkpoint-{step - 1}", ignore_errors=True)
    return path


def numbered(node, step, tensors):
    (node / f"model_{step - 1}.pt").unlink(missing_ok=True)
    return write(node / f"model_{step}.pt", archive(tensors, "loss" * step))


def overwriting(node, step, tensors):
    return write(node / "last.ckpt", archive(tensors, "loss" * step))


def save(node, step, layout=rotating):
    """Returns how many of the save's two tensors are stored as deltas."""
    path = layout(node, step, [weights(SIZE, step, seed) for seed in (1, 2)])
    assert node.sync() == {}
    assert node.stored() == picture(node.root)
    with Store(node.store) as store:
        file = store.snapshot().lookup(str(path.relative_to(node.root)))
    return sum(bool(extent.base) for extent in file.content.extents)


def held(node):
    return sum(map(len, files_under(node.state / "bases").values()))


@pytest.mark.parametrize("layout", [rotating, numbered, overwriting])
def test_a_save_is_a_delta_though_its_base_has_left_the_root(node, layout):
    assert [save(node, step, layout) for step in (1, 2, 3)] == [0, 2, 2]
    node.kill()
    assert save(node, 4, layout) == 2
    node.kill(lose_state=True)
    node.sync()
    assert [save(node, step, layout) for step in (5, 6)] == [0, 2]


def test_the_spool_limit_bounds_the_bases(make_node):
    node = make_node(spool_limit=SIZE + 1000)
    assert [save(node, step) for step in (1, 2)] == [0, 1]
    assert held(node) == SIZE


def test_bases_go_when_the_disk_fills(node, monkeypatch):
    save(node, 1)
    assert held(node) == 2 * SIZE
    usage = shutil.disk_usage(node.root)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    wait_for(lambda: not [*(node.state / "bases").iterdir()])


def test_a_daemon_leaves_no_bases_behind(make_node):
    node = make_node(once=False)
    save(node, 1)
    assert held(node)
    node.stop()
    assert not held(node)


def test_a_store_of_format_1_goes_on_as_it_is_until_it_is_upgraded(make_node, tmp_path):
    (store := tmp_path / "old").mkdir()
    shutil.copy(GOLDEN / "format.json", store)
    node = make_node(store)
    assert [save(node, step) for step in (1, 2)] == [0, 0]
    first_lines = {data[:17] for data in files_under(store / "snapshots").values()}
    assert first_lines == {b"syncd snapshot 1\n"}

    assert "now has format 2" in syncd("upgrade", store).stdout
    assert "already has format 2" in syncd("upgrade", store).stdout
    assert json.loads((store / "format.json").read_text())["version"] == 2
    assert [save(node, step) for step in (3, 4, 5)][-1] == 2
    assert syncd("verify", store, "--data").returncode == 0
