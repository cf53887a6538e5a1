"""Real processes on one store. benchmarks/many_writers.py has the long form with 200."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from syncd.base.parallel import run_all
from syncd.store import Retention, Store, restore
from tests.store.helpers import SMALL, contents, files_under, ids, noise, save, spied
from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).parents[2]
ROUNDS = 20

WRITER = """if True:
    import os, sys
    from tests.store.helpers import *
    os.fsync = lambda descriptor: None
    url, name, rounds = sys.argv[1:]
    store, spy = spied(url, SMALL)
    writer = store.writer(name)
    if name == "0":
        spy.once("before", "create", "snapshots", lambda: (print(flush=True), input()))
    else:
        print(flush=True), input()
    for n in range(int(rounds)):
        files = {f"{name}/{n}": b"%d" % n, f"{name}/last": noise(5000, f"{name}-{n}")}
        commit = save(writer, files, name)
        assert commit.created, commit
"""


@pytest.mark.slow
def test_16_writers_a_pruner_a_sleeper_and_a_slow_restore(url, store, writer, tmp_path):
    first = {f"first/{n}": noise(4096, n) for n in range(8)}
    save(writer, first, "first")
    reader, spy = spied(url, SMALL)
    reading, pruned = threading.Event(), threading.Event()
    spy.before = lambda call: call.name.startswith("packs") and (reading.set(), pruned.wait())
    slow = threading.Thread(target=restore, args=[reader, tmp_path / "slow"], daemon=True)
    slow.start()
    wait_for(reading.is_set)
    save(writer, {}, "first", delete=["first"])

    with contextlib.ExitStack() as stack:

        def start(name):
            command = [sys.executable, "-c", WRITER, url, str(name), str(ROUNDS)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = stack.enter_context(subprocess.Popen(command, cwd=REPOSITORY, **pipes))
            stack.callback(child.kill)
            return child

        def wake(child):
            child.stdin.write(b"\n")
            child.stdin.flush()

        def prune_until_done(children):
            store.prune(Retention(keep=2))
            return all(child.poll() is not None for child in children)

        sleeper, *others = children = [start(name) for name in range(16)]
        for child in children:
            child.stdout.readline()
        for child in others:
            wake(child)
        wait_for(lambda: prune_until_done(others), timeout=240)
        assert 3 not in ids(store)  # the number that the sleeper is about to create
        wake(sleeper)
        wait_for(lambda: prune_until_done([sleeper]), timeout=240)
        assert [child.returncode for child in children] == [0] * 16

    pruned.set()
    slow.join()
    assert files_under(tmp_path / "slow") == first
    expected = {f"{w}/{n}": b"%d" % n for w in range(16) for n in range(ROUNDS)}
    expected |= {f"{w}/last": noise(5000, f"{w}-{ROUNDS - 1}") for w in range(16)}
    assert contents(store.snapshot()) == expected
    assert store.snapshot().id == 2 + 16 * ROUNDS
    assert store.verify(data=True).ok


@pytest.mark.slow
def test_200_writers_each_keep_committing(url):
    def join_and_commit(name):
        writer = Store(url, limits=SMALL).writer(name)
        return [save(writer, {f"{name}/{n}": b"x"}, name).created for n in range(2)]

    assert run_all(join_and_commit, [str(n) for n in range(200)], 8) == [[True, True]] * 200
    assert len(contents(Store(url).snapshot())) == 400


def test_threads_share_one_writer(store, writer):
    def work(name):
        for n in range(10):
            files = {f"{name}/same": noise(9000, n), f"{name}/{n}": noise(700, f"{name}-{n}")}
            while save(writer, files, name).rejected:
                pass  # borrowed chunks that their owner has just overwritten
            store.prune(Retention(keep=3))

    run_all(work, "abcdef", 6)
    assert len(contents(store.snapshot())) == 66
    assert store.verify(data=True).ok
