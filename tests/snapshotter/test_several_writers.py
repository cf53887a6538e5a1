import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from syncd import Store, restore
from syncd.snapshotter.upload import _WRITTEN_HERE_NS
from syncd.store import Change
from tests.support.command import picture
from tests.support.node import append, save_huggingface, write
from tests.support.waiting import wait_for


def packs(node):
    return sorted(os.listdir(node.store / "packs"))


@pytest.fixture
def old(make_node):
    node = make_node()
    append(node / "t/metrics.jsonl", '{"step": 1}\n')
    write(node / "t/last.ckpt", "1")
    write(node / "t/notes.txt")
    node.sync()
    return node


@pytest.fixture
def new(old, make_node):
    """It has restored the trial, and trained on."""
    node = make_node()
    restore(node.store, node.root)
    append(node / "t/metrics.jsonl", '{"step": 2}\n')
    (node / "t/last.ckpt").write_text("2")
    assert node.sync() == {}
    return node


def test_the_tasks_of_an_array_share_a_store(make_node):
    tasks = [make_node(trial=f"array/{index}") for index in range(4)]

    def train(task):
        for step in (1, 2, 3):
            append(task / "metrics.jsonl", f'{{"step": {step}}}\n')
            save_huggingface(task / f"checkpoint-{step}", task.root.parent.name)
            shutil.rmtree(task / f"checkpoint-{step - 1}", ignore_errors=True)
            assert task.sync() == {}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, tasks))
    weights = {p: data for p, data in tasks[0].stored().items() if p.endswith("optimizer.pt")}
    assert weights == {
        f"array/{i}/checkpoint-3/optimizer.pt": f"node{i}".encode() for i in range(4)
    }


def test_restored_files_are_not_uploaded_again(make_node):
    first, second = make_node(), make_node()
    save_huggingface(first / "t/checkpoint-1", os.urandom(100_000))
    first.sync()
    before = packs(first)
    restore(first.store, second.root)
    assert second.sync() == {}
    assert (second.snapshots(), packs(second)) == ([1], before)


@pytest.mark.parametrize("restart", [None, "with state", "without state"])
def test_a_displaced_node_adds_and_deletes_nothing(old, new, restart, caplog):
    theirs = new.stored_files()
    if restart:
        old.kill(lose_state=restart == "without state")
    append(old / "t/metrics.jsonl", '{"step": 7}\n')
    (old / "t/last.ckpt").write_text("7")
    write(old / "t/epoch=7.ckpt")
    (old / "t/notes.txt").unlink()
    left = old.sync()
    assert left["t/epoch=7.ckpt"] == "is in a trial that another node has taken over"
    assert "another node has taken over the trial 't'" in caplog.text
    assert old.stored_files() == theirs
    append(new / "t/metrics.jsonl", '{"step": 3}\n')
    assert new.sync() == {}


def test_a_displaced_node_keeps_its_other_trials(old, new):
    (old / "t/last.ckpt").write_text("7")
    append(old / "u/metrics.jsonl", "{}\n")
    assert list(old.sync()) == ["t/last.ckpt", "t/metrics.jsonl"]  # the store has another log
    assert "u/metrics.jsonl" in old.stored()


def test_a_displaced_node_has_the_trial_back_after_a_restore(old, new):
    old.kill()
    restore(old.store, old.root, force=True)
    append(old / "t/metrics.jsonl", '{"step": 3}\n')
    assert old.sync() == {}
    assert old.stored()["t/metrics.jsonl"].count(b"\n") == 3
    append(new / "t/metrics.jsonl", '{"step": 9}\n')
    assert list(new.sync()) == ["t/metrics.jsonl"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_takeover_that_the_store_has_lost_is_made_again(old, new, tmp_path, restarts):
    backup = shutil.copytree(old.store, tmp_path / "backup")
    old.kill()
    restore(old.store, old.root, force=True)
    assert old.sync() == {}
    shutil.rmtree(old.store)
    backup.rename(old.store)
    if restarts:
        old.kill()
    write(old / "t/later.txt")
    assert old.sync() == {}
    assert "t/later.txt" in old.stored_files()


def test_a_restored_log_is_proof_enough_if_the_trainer_has_changed_all_else(old, new):
    old.kill(lose_state=True)
    restore(old.store, old.root, force=True)
    append(old / "t/metrics.jsonl", '{"step": 3}\n')
    for path, data in new.stored_files().items():
        if not path.endswith(".jsonl"):
            (old / path).write_bytes(data + b"!")
    assert old.sync() == {}
    assert old.stored() == picture(old.root)


@pytest.mark.parametrize("is_restored", [True, False])
def test_after_an_owner_that_stored_nothing_only_a_restore_brings_the_trial_back(node, is_restored):
    append(node / "t/metrics.jsonl", '{"step": 1}\n')
    append(node / "t/last.ckpt", "1")
    node.stop()
    node.kill(lose_state=True)
    with Store(node.store) as store:
        store.writer("short-lived").commit([Change("t", take_over=True, restored=True)])
    if is_restored:
        stamp = (node / "t/last.ckpt").stat()
        wait_for(lambda: time.time_ns() - stamp.st_mtime_ns > _WRITTEN_HERE_NS)
        shutil.rmtree(node / "t")
        restore(node.store, node.root)
    append(node / "t/metrics.jsonl", '{"step": 2}\n')
    assert (node.sync() == {}) == is_restored


def test_stale_files_on_a_third_node_are_not_uploaded(old, new, make_node):
    third, theirs = make_node(), new.stored_files()
    shutil.copytree(old.root, third.root, dirs_exist_ok=True)
    left = third.sync()
    assert set(left) == {"t/last.ckpt", "t/metrics.jsonl"}
    assert all("is older than the stored version" in reason for reason in left.values())
    assert third.stored_files() == theirs


def test_a_copy_with_coarser_times_is_not_stale(old, make_node):
    copy = make_node()
    shutil.copytree(old.root, copy.root, dirs_exist_ok=True)
    for path in (copy / "t").iterdir():
        os.utime(path, (int(path.stat().st_mtime) - 1,) * 2)
    assert copy.sync() == {}


def test_an_older_file_put_back_on_purpose_is_stored(old):
    os.utime(write(old / "t/last.ckpt", "0"), (1000, 1000))
    assert old.sync() == {}
    assert old.stored()["t/last.ckpt"] == b"0"


def test_a_takeover_without_a_restore_keeps_the_snapshot_before_it(old, make_node):
    fresh = make_node()
    for step in range(15):
        append(fresh / "t/metrics.jsonl", f'{{"from scratch": {step}}}\n')
        assert fresh.sync() == {}
    with Store(old.store) as store:
        assert store.prune().kept[1] == "takeover"
    assert old.stored(1)["t/metrics.jsonl"] == b'{"step": 1}\n'


def test_a_store_that_was_wiped_is_filled_again(old):
    whole = old.stored()
    old.kill()
    shutil.rmtree(old.store)
    assert old.sync() == {}
    assert old.stored() == whole
