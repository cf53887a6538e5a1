"""Stop before and after each store call, and lose each reply. Nothing may be lost or stuck."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from syncd.errors import UsageError
from syncd.store import TEMPORARY_PREFIX, Checkpoint, Retention, Store, restore
from tests.store.helpers import (
    HOUR,
    SMALL,
    change_of,
    coding_writer,
    contents,
    extents_of,
    files_under,
    ids,
    let_pass,
    noise,
    pack_bytes,
    save,
    spied,
)
from tests.store.test_format import GOLDEN
from tests.support.tensors import weights

IN_ORDER = replace(SMALL, concurrency=1)
SECRET = noise(50, 9)
OLD = {"t/c/shard": weights(5000, 1), "t/c/meta": b"1", "t/latest": b"1", "t/.env": SECRET}
NEW = {**OLD, "t/c/shard": weights(5000, 2), "t/c/meta": b"2", "t/latest": b"2"}
CHECKPOINT = {"t/c": Checkpoint("generic")}


class Killed(BaseException):
    pass


def commit(store, place):
    writer = coding_writer(store, place / "state")
    assert not writer.commit([change_of(writer, "t", NEW, checkpoints=CHECKPOINT)]).rejected


def prune(store, place):
    store.prune(Retention(keep=1, keep_checkpoints=0))


def purge(store, place):
    try:
        store.forget(["t/.env"], purge=True)
    except UsageError as error:  # the first attempt had come that far
        assert "purged all the same" in str(error)  # noqa: PT017


def upgrade(store, place):
    store.upgrade()


def restore_over(store, place):
    restore(store, place / "target", force=True)


def lived_in(place):
    """A store with something for each step of prune: old snapshots, trash, a mostly dead pack.

    Its shard is a delta from a version that only an old snapshot has.
    """
    with Store(place / "store", limits=IN_ORDER) as store:
        writer = coding_writer(store, place / "state")
        save(writer, {"t/c/other": noise(4096, 3)})
        first = {**OLD, "t/dead": noise(2000, 4), "t/c/shard": weights(5000)[:4096]}
        save(writer, first, delete=["t/c/other"])
        store.prune(Retention(keep=1))
        save(writer, OLD, delete=["t/dead"], checkpoints=CHECKPOINT)
        assert extents_of(store.snapshot(), "t/c/shard")[0].base
        let_pass(store, 2 * HOUR)


def of_format_1(place):
    (place / "store").mkdir()
    shutil.copy(GOLDEN / "format.json", place / "store")
    with Store(place / "store", limits=IN_ORDER) as store:
        save(coding_writer(store, place / "state"), OLD, checkpoints=CHECKPOINT)


def inject(spy, fault, number):
    """Returns a list that is not empty once the fault has happened."""
    happened = []

    def at_the_call(call):
        if len(spy.calls) == number and not happened:
            happened.append(call)
            raise ConnectionResetError if fault == "lost reply" else Killed

    setattr(spy, "before" if fault == "before" else "after", at_the_call)
    return happened


@pytest.mark.parametrize("fault", ["before", "after", "lost reply"])
@pytest.mark.parametrize(
    ("start", "job"),
    [
        ("empty", commit),
        ("lived in", commit),
        ("folding", commit),
        ("lived in", prune),
        ("lived in", purge),
        ("lived in", restore_over),
        ("format 1", upgrade),
        ("format 1", commit),
    ],
)
def test_crash_matrix(tmp_path, monkeypatch, start, job, fault):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda seconds: None)
    if start == "folding":
        monkeypatch.setattr("syncd.store.history._MOST_RECENT_ROWS", 0)
    (template := tmp_path / "template").mkdir()
    if start == "format 1":
        of_format_1(template)
    elif start != "empty":
        lived_in(template)
    clean = {path: data for path, data in OLD.items() if path != "t/.env"}
    wanted = {commit: NEW, purge: clean}.get(job, OLD)

    for number in itertools.count(1):
        place = shutil.copytree(template, tmp_path / str(number))
        store, spy = spied(place / "store", IN_ORDER)
        happened = inject(spy, fault, number)
        with store:
            try:
                job(store, place)
            except Killed:
                check(place, [OLD, wanted], may_be_empty=start == "empty")
                with Store(place / "store", limits=IN_ORDER) as restarted:
                    job(restarted, place)
        check(place, [wanted])
        check_finished(job, place, start)
        if not happened:
            break
    assert number > 4


def check(place, states, may_be_empty=False):
    store = Store(place / "store")
    if may_be_empty and not store.snapshots():
        return
    assert store.verify(data=True).ok
    restore(store, place / "check", force=True)
    assert files_under(place / "check") in states
    shutil.rmtree(place / "check")
    assert files_under(place / "target") in ({}, OLD)


def check_finished(job, place, start):
    store = Store(place / "store", limits=IN_ORDER)
    if start == "format 1":
        version = 2 if job is upgrade else 1
        assert ids(store) == [1, 2]
        assert json.loads((place / "store/format.json").read_text())["version"] == version
        assert store.snapshot().manifest.version == version
        assert not any(extent.width for extent in extents_of(store.snapshot(), "t/c/shard"))
    elif job is commit:
        assert ids(store) == ([1] if start == "empty" else [2, 3, 4])
    elif job is purge:
        assert SECRET not in b"".join(files_under(place / "store").values())
    elif job is restore_over:
        assert files_under(place / "target") == OLD
    else:
        assert len(ids(store)) == 1
        for _ in range(2):
            let_pass(store, 25 * HOUR)
            prune(store, place)
        assert pack_bytes(store) <= sum(map(len, OLD.values())) + 100
        assert store.verify(data=True).ok


def run_until_killed(program, *arguments):
    preamble = "import os, sys\nfrom syncd.store import *\nfrom tests.store.helpers import *\n"
    command = [sys.executable, "-c", f"{preamble}if True:{program}", *map(str, arguments)]
    root = __file__.removesuffix("tests/store/test_crashes.py")
    assert subprocess.run(command, cwd=root, check=False).returncode == -signal.SIGKILL


def test_a_killed_upload_goes_on_from_its_last_chunk(url, tmp_path):
    program = """
        store, spy = spied(sys.argv[1], Limits(chunk_size=4096, concurrency=1))
        writer = store.writer("a", state_dir=sys.argv[2])
        spy.calls.clear()
        spy.before = lambda call: len(spy.calls) > 70 and os.kill(os.getpid(), 9)
        writer.upload(Bytes(noise(100 * 4096)))
    """
    run_until_killed(program, url, tmp_path / "state")
    store, spy = spied(url, SMALL)
    with store:
        save(store.writer("a", state_dir=tmp_path / "state"), {"t/w": noise(100 * 4096)})
        assert sum(call.verb == "write" for call in spy.calls) == 30
        assert contents(store.snapshot()) == {"t/w": noise(100 * 4096)}


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_killed_restore_shows_no_part_and_the_next_one_cleans_up(url, writer, tmp_path, renames):
    target = tmp_path / "target"
    save(writer, OLD, checkpoints=CHECKPOINT)
    restore(url, target)
    (target / "t/c/mine").write_bytes(b"mine")
    save(writer, NEW)
    program = """
        left = [int(sys.argv[3])]
        def die_at_a_rename(event, arguments):
            if event == "os.rename" and ".syncd-tmp-" in str(arguments):
                left[0] -= 1
                left[0] < 0 and os.kill(os.getpid(), 9)
        sys.addaudithook(die_at_a_rename)
        restore(sys.argv[1], sys.argv[2], force=True)
    """
    run_until_killed(program, url, target, renames)
    shown = {p: data for p, data in files_under(target).items() if TEMPORARY_PREFIX not in p}
    assert shown in ({**OLD, "t/c/mine": b"mine"}, {"t/latest": b"1", "t/.env": SECRET})
    restore(url, target, force=True)
    assert files_under(target) == {**NEW, "t/c/mine": b"mine"}
