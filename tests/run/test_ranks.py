"""`syncd run --nodes 2`: each rank has a disk of its own, and they share only the store."""

import contextlib
import re
import sys

import pytest

from syncd import Daemon, Store
from syncd.base.timing import Timings
from syncd.errors import UsageError
from syncd.run.preparation import DisplacedError
from syncd.store import PARTS
from tests.run import rank_trainer
from tests.run.jobs import Job
from tests.run.node import Node
from tests.run.rank_trainer import RANKS, load, save
from tests.support.command import syncd


@pytest.fixture
def nodes(tmp_path):
    timings = Timings(rank_poll=0, rank_start=0)
    return lambda name: [
        Node(tmp_path, f"{name}-{r}", nodes=2, node_rank=r, timings=timings) for r in RANKS
    ]


def make_a_pass(node):
    with Daemon(node.root, **node.options, once=True):
        pass


def save_and_store(job, step, data="weights"):
    for rank, node in enumerate(job):
        save(node.root, rank, step, data)
        make_a_pass(node)


def test_the_ranks_count_attempts_alike_and_displace_only_their_own_kind(nodes, caplog):
    old, new = nodes("old"), nodes("new")
    assert [node.preparation(node.root.name).first().number for node in old] == [1, 1]
    save_and_store(old, 1)
    assert [node.preparation(node.root.name).first().number for node in old[::-1]] == [2, 2]
    assert "ANOTHER COMMAND" not in caplog.text
    failed = new[1].preparation().first()
    with pytest.raises(DisplacedError):
        old[1].preparation().after(failed)
    assert old[0].preparation().after(failed).number == failed.number == 3


def test_a_node_that_has_its_own_part_fetches_only_the_others(nodes):
    job = nodes("a")
    save_and_store(job, 1)
    for rank, node in enumerate(job):
        shard = node.root / f"step_1/__{rank}_0.distcp"
        inode = shard.stat().st_ino
        assert node.resume_from() == "step_1"
        assert load(node.root / "step_1") == 1
        assert shard.stat().st_ino == inode
        assert not node.aside()


def test_a_checkpoint_that_lacks_a_part_is_neither_resumed_from_nor_completed_later(nodes):
    job = nodes("a")
    save_and_store(job, 1)
    save(job[1].root, 1, 2)
    save_and_store(job[:1], 2)
    assert [node.resume_from() for node in job] == ["step_1", "step_1"]
    assert [node.aside() for node in job] == [{"step_2"}, {"step_2"}]

    save(job[1].root, 1, 2, "later weights")
    make_a_pass(job[1])
    with Store(job[0].options["to"]) as store:
        assert not store.snapshot().lookup("step_2")
    save_and_store(job, 2, "later weights")
    for node in nodes("b"):
        assert load(node.root / node.resume_from(), "later weights") == 2


def test_a_file_that_only_rank_0_has_saved_over_is_put_back(nodes):
    job = nodes("a")
    (job[0].root / "last.pt").write_text("stored")
    make_a_pass(job[0])
    (job[0].root / "last.pt").write_text("only on this node")
    assert [(node.root / node.resume_from()).read_text() for node in job] == ["stored"] * 2


def test_checkpoints_from_before_syncd_are_not_passed_over_in_silence(nodes):
    job = nodes("a")
    for rank, node in enumerate(job):
        save(node.root, rank, 1)
        (node.root / "pretrained.pt").write_text("weights")
        with pytest.raises(UsageError, match="has step_1, which the store lacks"):
            node.resume_from()
    for node in job:
        make_a_pass(node)
    assert [node.resume_from() for node in job] == ["step_1", "step_1"]


def test_ranks_need_a_store(tmp_path):
    options = ["--nodes", "2", "--track", "mlflow://x?uri=http://127.0.0.1:1"]
    assert "need a store" in syncd("run", tmp_path, *options, "--", "true", expect=2).stderr


@pytest.mark.slow
def test_two_ranks_move_fail_and_finish_as_one_run(tmp_path, mlflow_project):
    def run_on_new_nodes(name):
        with contextlib.ExitStack() as stack:
            running = []
            for rank in RANKS:
                (place := tmp_path / f"{name}-{rank}").mkdir()
                job = Job(place, "--nodes", "2", "--node-rank", rank, store=tmp_path / "store")
                trainer = [sys.executable, rank_trainer.__file__, job.root, rank, tmp_path]
                options = ["--track", mlflow_project.url, "--max-restarts", "1"]
                running.append(stack.enter_context(job.running(*trainer, options=options)))
            codes = [run.process.wait(180) for run in running]
        assert codes == [0, 0], [run.log for run in running]
        return [re.findall(r"attempt (\d) after step (\d)", run.log) for run in running]

    assert run_on_new_nodes("first") == [[("1", "0")]] * 2
    assert run_on_new_nodes("second") == [[("2", "1"), ("3", "2")]] * 2
    run = mlflow_project.run()
    assert run.rows == [{"step": n, "loss": 0, "attempt": n} for n in (1, 2, 3)]
    assert run.state == "finished"
    syncd("restore", tmp_path / "store", tmp_path / "copy")
    assert load(tmp_path / "copy/step_3") == 3
    with Store(tmp_path / "store") as store:
        assert {*store.snapshot().list(PARTS)} == {"console"}
