"""What is uploaded when: checkpoints at once, shards ahead, and in the grace what can arrive."""

import os
import stat

from syncd import Daemon, Store
from syncd.base import Deadline
from syncd.capture.trial import Stamp
from syncd.capture.view import Item, Role
from syncd.snapshotter.order import Order
from syncd.snapshotter.task import State, Task
from syncd.store import Limits
from tests.support.node import write
from tests.support.waiting import wait_for

MB = 1 << 20


def save(trial, step, megabytes, *, sent=None):
    path = f"{trial}/step_{step}.pt"
    stamp = Stamp(
        **dict.fromkeys(Stamp._fields, 0) | {"mode": stat.S_IFREG, "size": megabytes * MB}
    )
    task = Task(Item(path, Role.CHECKPOINT, {path: stamp}, "file", step, trial), trial, None, 0)
    if sent is not None:
        task.state, task.bytes_read = State.RUNNING, sent * MB
    return task


def order(grace=None):
    found = Order(Limits(), Deadline(grace))
    found.rate = MB
    return found


def test_the_trial_with_the_oldest_safe_checkpoint_goes_first_with_its_newest():
    tasks = [save("a", 2, 10), save("b", 1, 10), save("b", 2, 10)]
    (usual := order()).safe_at = {"a": 20, "b": 10}
    assert usual.turn(tasks, set()).sorted(tasks) == [tasks[2], tasks[0], tasks[1]]


def test_in_the_grace_an_upload_that_fits_is_not_dropped_for_one_that_cannot():
    running, newer = save("a", 1, 1000, sent=900), save("a", 2, 1000)
    assert not order(grace=500).turn([running, newer], set()).admits(newer)


def test_in_the_grace_a_newer_checkpoint_that_fits_takes_the_link():
    running, newer = save("a", 1, 400, sent=10), save("a", 2, 400)
    turn = order(grace=500).turn([running, newer], set())
    assert turn.admits(newer)
    assert turn.add(newer) == [running]


def is_stored(store, path):
    with Store(store) as opened:
        return opened.snapshots() and opened.snapshot().lookup(path)


def test_a_whole_checkpoint_does_not_wait_for_a_pass_and_its_shards_go_ahead(tmp_path):
    root, store = tmp_path / "root", tmp_path / "store"
    write(root / "t/train.log", "started\n")

    def stored_bytes():
        return sum(pack.stat().st_size for pack in store.glob("packs/[0-9a-f]*"))

    with Daemon(root, to=store, interval="1h") as daemon:
        daemon.flush()
        write(root / "t/step_1/.incomplete")
        write(root / "t/step_1/shard-0.bin", os.urandom(9 * MB))
        wait_for(lambda: stored_bytes() >= 8 * MB)
        assert not is_stored(store, "t/step_1")
        write(root / "t/step_1/.syncd-complete")
        (root / "t/step_1/.incomplete").unlink()
        wait_for(lambda: is_stored(store, "t/step_1/shard-0.bin"))
    assert stored_bytes() < 10 * MB


def test_what_cannot_arrive_does_not_delay_the_commit_of_what_has():
    tasks = [done := save("a", 1, 400, sent=400), hopeless := save("a", 2, 400)]
    done.state = State.UPLOADED
    assert not order(grace=2).turn(tasks, set()).admits(hopeless)
    assert order(grace=2).turn([hopeless], set()).admits(hopeless)


def test_bytes_that_went_ahead_are_not_counted_twice(tmp_path):
    """The speed of the link, and so what fits in a grace, is estimated from that count."""
    (root := tmp_path / "root").mkdir()
    with Daemon(root, to=tmp_path / "store", settle=0, interval="1h") as daemon:
        queue = daemon._snapshots._loop.queue
        write(root / "step_1/.incomplete", "")
        write(root / "step_1/weights.bin", os.urandom(4 * MB))
        wait_for(lambda: queue.bytes_read == 4 * MB)
        (root / "step_1/.incomplete").unlink()
        assert daemon.flush().is_safe
        assert queue.bytes_read == 4 * MB
