"""One trainer on three nodes, each with a disk of its own."""

import contextlib
import os
import shutil
import signal
import threading

import pytest

from syncd import Daemon, Store, restore
from syncd.base.timing import Timings
from syncd.store import PARTS
from tests.support.command import picture, syncd, syncd_in_background
from tests.support.node import append
from tests.support.waiting import wait_for


def save(root, rank, name, data="weights", size=0):
    """As torch DCP does: a shard on each node, a file that all write, and rank 0's marker."""
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"__{rank}_0.distcp").write_bytes(f"{data} {rank}".encode() + os.urandom(size))
    (directory / "config.txt").write_text(f"{data} {rank}")
    if rank == 0:
        (directory / ".metadata").write_text(data)


def whole(name, data="weights"):
    files = {f"__{rank}_0.distcp": f"{data} {rank}" for rank in range(3)}
    files |= {"config.txt": f"{data} 0", ".metadata": data}
    return {f"{name}/{file}": text.encode() for file, text in files.items()}


@pytest.fixture
def job(make_node):
    timings = Timings(rank_poll=0, rank_start=0)
    return [make_node(nodes=3, node_rank=rank, timings=timings) for rank in range(3)]


def save_everywhere(job, name, data="weights"):
    for rank, node in reversed(list(enumerate(job))):
        save(node.root, rank, name, data)


def sync_all(job):
    for node in job:
        node.sync()
    return [node.sync() for node in job]


def is_tidy(job):
    with Store(job[0].store) as store:
        return store.verify(data=True).ok and not store.snapshot().list(PARTS)


def test_a_checkpoint_appears_only_with_every_part(job):
    save_everywhere(job, "step_1")
    assert job[1].sync() == {"step_1": "waits for rank 0 to announce it"}
    assert job[0].sync() == {"step_1": "has this node's part stored, and waits for ranks 1, 2"}
    assert job[1].sync() == {"step_1": "has this node's part stored, and waits for rank 2"}
    assert job[0].stored() == {}
    with Store(job[0].store) as store:
        assert store.verify(data=True).ok
        assert store.snapshots()[-1].files == 0
    assert sync_all(job) == [{}, {}, {}]
    assert job[0].stored_files() == whole("step_1")
    assert is_tidy(job)


def test_single_passes_in_any_order_make_it_whole(job):
    save_everywhere(job, "step_1")
    save_everywhere(job, "step_2")
    assert [node.stop().is_safe for node in reversed(job)] == [False, False, True]
    assert job[0].stored_files() == whole("step_1") | whole("step_2")


def test_all_finish_the_announced_one_before_the_next(job):
    save_everywhere(job, "step_1")
    job[0].sync()
    save_everywhere(job, "step_2")
    assert job[0].sync()["step_2"] == "comes after step_1, which waits for ranks 1, 2"
    job[1].sync()
    job[2].sync()
    assert job[0].stored_files() == whole("step_1")
    for node in job:
        shutil.rmtree(node / "step_1")
    sync_all(job)
    assert job[0].stored_files() == whole("step_2")


def test_a_checkpoint_that_one_rank_has_rotated_away_is_given_up(job):
    save_everywhere(job, "step_1")
    job[0].sync()
    job[1].sync()
    save_everywhere(job, "step_2")
    for node in job:
        shutil.rmtree(node / "step_1")
    job[2].sync()
    assert sync_all(job) == [{}, {}, {}]
    assert job[0].stored_files() == whole("step_2")
    assert is_tidy(job)


def test_a_save_over_a_restored_checkpoint_has_each_ranks_new_shard(job):
    save_everywhere(job, "last", "first")
    sync_all(job)
    for node in job:
        node.kill(lose_state=True)
        restore(node.store, node.root, force=True)
    numbers = job[0].snapshots()
    assert sync_all(job) == [{}, {}, {}]
    assert job[0].snapshots() == numbers
    save(job[0].root, 0, "last", "second")
    save(job[1].root, 1, "last", "second")
    sync_all(job)
    assert job[0].stored_files() == whole("last", "first")
    save(job[2].root, 2, "last", "second")
    sync_all(job)
    assert sync_all(job) == [{}, {}, {}]
    assert job[0].stored_files() == whole("last", "second")


def test_parts_of_two_saves_under_one_name_are_not_mixed(job):
    save_everywhere(job, "last", "first")
    job[0].sync()
    job[1].sync()
    save_everywhere(job, "last", "second")
    job[2].sync()
    assert job[0].stored_files() == {}
    sync_all(job)
    assert job[0].stored_files() == whole("last", "second")


def test_a_final_model_that_rank_0_writes_alone(job):
    (job[0] / "final_model").mkdir()
    (job[0] / "final_model/weights.bin").write_text("all")
    for node in job:
        node.stop()
    assert job[0].stored_files() == {"final_model/weights.bin": b"all"}


@pytest.mark.parametrize("order", [1, -1])
def test_files_that_every_rank_writes_cause_no_conflict(job, order):
    for step in range(3):
        for rank, node in enumerate(job):
            append(node / "t/metrics.jsonl", f'{{"rank": {rank}}}\n')
            append(node / f"t/rank{rank}.log", f"{step}\n")
        assert [node.sync() for node in job[::order]] == [{}, {}, {}]
    (job[1] / "t/metrics.jsonl").unlink()
    job[1].sync()
    logs = {f"t/rank{rank}.log": b"0\n1\n2\n" for rank in range(3)}
    assert job[0].stored_files() == {"t/metrics.jsonl": b'{"rank": 0}\n' * 3, **logs}


def test_a_restored_copy_of_another_ranks_file_does_not_replace_it(job):
    append(job[1] / "rank1.log", "old\n")
    os.utime(job[1] / "rank1.log", (1000, 1000))
    job[1].sync()
    restore(job[0].store, job[0].root)
    append(job[1] / "rank1.log", "new\n")
    assert sync_all(job[1::-1]) == [{}, {}]
    assert job[0].stored_files() == {"rank1.log": b"old\nnew\n"}


@pytest.mark.slow
def test_daemons_keep_up_with_rotation_and_only_rank_0_sends_rows(tmp_path, mlflow_project):
    roots, stop, step = [tmp_path / str(rank) for rank in range(3)], threading.Event(), 0

    def train():
        nonlocal step
        while not stop.wait(0.3):
            step += 1
            for rank, root in reversed(list(enumerate(roots))):
                append(root / "metrics.jsonl", f'{{"step": {step}, "loss": {rank}}}\n')
                save(root, rank, f"step_{step}", str(step))
                shutil.rmtree(root / f"step_{step - 10}", ignore_errors=True)

    options = {"to": tmp_path / "store", "track": mlflow_project.url, "keep": "all", "nodes": 3}
    with contextlib.ExitStack() as stack, Store(tmp_path / "store") as store:
        for root in roots:
            root.mkdir()
        daemons = [
            stack.enter_context(Daemon(root, node_rank=rank, interval=0.2, settle=0.1, **options))
            for rank, root in enumerate(roots)
        ]
        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            wait_for(lambda: step > 12 and len(store.snapshot().list()) > 2)
        finally:
            stop.set()
            trainer.join()
        wait_for(lambda: store.snapshot().lookup(f"step_{step}"))
        for snapshot in map(store.snapshot, (info.id for info in store.snapshots())):
            for name in snapshot.list().keys() - {"metrics.jsonl"}:
                files = {path: snapshot.open(path).read() for path, _ in snapshot.walk(name)}
                assert files == whole(name, name.removeprefix("step_"))
        for daemon in daemons:
            daemon.hurry(10)
    assert mlflow_project.series("loss") == [(n, 0) for n in range(1, step + 1)]


@pytest.mark.slow
def test_a_rank_that_dies_in_mid_upload_leaves_the_previous_checkpoint(tmp_path, s3_url, s3_proxy):
    roots = [tmp_path / str(rank) for rank in range(3)]
    for rank, root in enumerate(roots):
        save(root, rank, "step_1")
    options = ["--to", s3_url, "--interval=0.2", "--settle=0.1", "--grace=3", "--nodes=3"]
    with contextlib.ExitStack() as stack, Store(s3_url) as store:
        daemons = [
            stack.enter_context(
                syncd_in_background("watch", root, *options, f"--node-rank={r}", log=f"{root}.log")
            )
            for r, root in enumerate(roots)
        ]
        wait_for(lambda: any("step_1, from all ranks" in daemon.log for daemon in daemons))
        s3_proxy.fail("hang", only=lambda request: request.size > 1 << 20)
        for rank, root in reversed(list(enumerate(roots))):
            save(root, rank, "step_2", size=9 << 20 if rank == 2 else 0)
            shutil.rmtree(root / "step_1")
        wait_for(lambda: any(request.size > 1 << 20 for request in s3_proxy.requests))
        daemons[2].stop(signal.SIGKILL)
        s3_proxy.fail(None)
        wait_for(lambda: all("part of step_2" in daemon.log for daemon in daemons[:2]))
        assert [daemon.stop() for daemon in daemons[:2]] == [1, 1]
        assert "step_2 has this node's part stored, and waits for rank 2" in daemons[0].log
        assert store.verify(data=True).ok
    syncd("restore", s3_url, tmp_path / "copy")
    assert picture(tmp_path / "copy") == {"step_1": None, **whole("step_1")}


def test_a_rank_that_never_rotates_is_safe_and_brings_nothing_back(job):
    for step in (1, 2, 3):
        save_everywhere(job, f"step_{step}")
        sync_all(job)
        shutil.rmtree(job[0] / f"step_{step - 1}", ignore_errors=True)
    assert sync_all(job) == [{}] * 3
    assert all(node.stop().is_safe for node in job)
    assert job[0].stored_files() == whole("step_3")
