"""Whole commands on one store: arrays, moves, killed uploads, and retention."""

import contextlib
import os
import signal
import sqlite3
from types import SimpleNamespace

import pytest

from syncd import Daemon, Store, restore
from syncd.snapshotter import pruner
from tests.run import trainer
from tests.run.jobs import Job, wait_for_line
from tests.support.command import picture, syncd, syncd_in_background
from tests.support.node import write
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

CHUNK = 8 << 20


def job_on(tmp_path, node, *options):
    (tmp_path / node).mkdir()
    return Job(tmp_path / node, *options, store=tmp_path / "store")


def chunks_remembered(state):
    for memo in state.glob("uploads-*.db"):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(memo)) as found:
            return found.execute("SELECT count(*) FROM chunks").fetchone()[0]
    return 0


def test_a_task_of_an_array_moves_while_its_old_node_lives(tmp_path):
    old, new = (job_on(tmp_path, node, "--trial", "a") for node in ("old", "new"))
    other = job_on(tmp_path, "other", "--trial", "b")
    holding = {"env": {**os.environ, "HOLD_AT": "5"}, "options": ["--interval=0.2", "--grace=300"]}
    with (
        old.running(*old.trainer("--save-on-term", "0"), **holding) as zombie,
        other.running(*other.trainer("--save-on-term", "0"), **holding) as neighbour,
    ):
        wait_for_line(zombie, "checkpoint-5")
        assert "attempt 2 begins after step 5" in new.run(*new.trainer()).stdout
        wait_for_line(neighbour, "holding")
        assert (zombie.stop(), neighbour.stop()) == (1, 0)
    assert "another node has taken over" in zombie.log
    assert old.stored("a") == {"metrics.jsonl", "checkpoint-5", "checkpoint-10"}
    assert old.stored("b") == {"metrics.jsonl", "checkpoint-5", "checkpoint-6"}

    back = old.run(*old.trainer("--steps", "15"))
    assert "attempt 3 begins after step 10" in back.stdout
    syncd("restore", old.store, tmp_path / "copy", "--trial", "a")
    assert trainer.load(tmp_path / "copy/checkpoint-15") == 15
    assert (tmp_path / "copy/metrics.jsonl").read_text().count("\n") == 15
    assert not (tmp_path / "copy/checkpoint-6").exists()


def test_a_killed_daemon_goes_on_with_a_large_checkpoint(tmp_path, s3_url, s3_proxy):
    root, sent = tmp_path / "root", []
    write(root / "last.ckpt", os.urandom(4 * CHUNK))

    def is_a_chunk(request):
        return request.size > CHUNK // 2

    def is_after_the_second_chunk(request):
        return is_a_chunk(request) and (sent.append(request) or len(sent) > 2)

    s3_proxy.fail("hang", only=is_after_the_second_chunk)
    options = [root, "--to", s3_url, "--state", tmp_path / "state"]
    with syncd_in_background("watch", *options, log=tmp_path / "log") as daemon:
        wait_for(lambda: chunks_remembered(tmp_path / "state") == 2, timeout=180)
        daemon.stop(signal.SIGKILL)
    s3_proxy.fail(None)
    s3_proxy.requests.clear()
    syncd("watch", *options, "--once")
    assert sum(map(is_a_chunk, s3_proxy.requests)) == 2
    restore(s3_url, tmp_path / "copy")
    assert picture(tmp_path / "copy") == picture(root)


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        ({"keep": 2, "keep_checkpoints": 0}, [5, 6]),
        ({"keep": 1, "keep_checkpoints": 4}, [3, 4, 5, 6]),
        ({"keep": 1, "keep_checkpoints": 0, "keep_within": "1h"}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_daemon_prunes_by_its_settings(tmp_path, retention, kept):
    root = write(tmp_path / "root/notes.txt").parent
    with Daemon(root, to=tmp_path / "store", settle=0, once=True, **retention) as daemon:
        for step in range(1, 7):
            (root / f"step={step - 1}.ckpt").unlink(missing_ok=True)
            write(root / f"step={step}.ckpt")
            assert daemon.flush().snapshot == step
    with Store(tmp_path / "store") as store:
        assert [snapshot.id for snapshot in store.snapshots()] == kept


def test_a_running_daemon_prunes(tmp_path):
    path = write(tmp_path / "root/notes.txt")
    with Daemon(path.parent, to=tmp_path / "store", interval=0.1, keep=1) as daemon:
        first = daemon.flush().snapshot
        write(path, "changed")
        with Store(tmp_path / "store") as store:
            wait_for(lambda: first not in [snapshot.id for snapshot in store.snapshots()])


def test_a_daemon_with_nothing_to_store_does_not_prune(tmp_path, monkeypatch):
    root, turns, prunes = write(tmp_path / "root/notes.txt").parent, [], []
    syncd("watch", root, "--to", tmp_path / "store", "--once")
    dice = SimpleNamespace(uniform=lambda *_: turns.append(1) or 1)
    monkeypatch.setattr(pruner, "random", dice)
    monkeypatch.setattr(Store, "prune", lambda *_, **__: prunes.append(1))
    with Daemon(root, to=tmp_path / "store", interval=0.1):
        wait_for(lambda: len(turns) >= 3)
        assert not prunes
