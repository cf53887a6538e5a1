"""The crash matrix and the model test, for checkpoint versions that outlast their snapshots."""

import contextlib
import itertools
import random
import shutil

import pytest

from syncd.errors import UsageError
from syncd.store import Checkpoint, NoSnapshotError, Rejection, Retention, Store, kept
from tests.store.helpers import (
    HOUR,
    SMALL,
    change_of,
    coding_writer,
    contents,
    files_under,
    let_pass,
    noise,
    pack_bytes,
    spied,
)
from tests.store.test_crashes import IN_ORDER, Killed, inject
from tests.support.tensors import weights

TWO = Retention(keep_checkpoints=2)
SECRET = noise(50, 9)


def files_of(trial, step):
    key = SECRET if (trial, step) == ("t", 3) else b"%d" % step
    return {f"{trial}/c{step}/w": noise(900, f"{trial}{step}"), f"{trial}/c{step}/key": key}


def rotate(writer, files, trial, step):
    fields = {"delete": [trial], "checkpoints": {f"{trial}/c{step}": Checkpoint("generic", step)}}
    for _ in range(2):
        commit = writer.commit([change_of(writer, trial, files, **fields)])
        if commit.rejected != {0: Rejection.EXPIRED}:
            break
    assert commit.created
    return commit.snapshot.id


def read(store, number, paths):
    left = store.what_is_left(number)
    return {path: left.open(path).read() for path in paths}


def lived_in(place):
    """It has versions to move, to drop and to repack. Returns the first snapshot of each step."""
    with Store(place, limits=IN_ORDER) as store:
        writer, numbers = store.writer("a"), {}
        for step in range(1, 6):
            waiting = change_of(writer, "s", {"s/scratch": noise(2500, step)})  # in the same pack
            numbers[step] = rotate(writer, files_of("t", step), "t", step)
            writer.commit([waiting])
            if step == 4:
                store.prune(TWO)
        let_pass(store, 2 * HOUR)
    return numbers


def prune(store):
    store.prune(TWO)


def prune_now(store):
    store.prune(TWO, now=True)


def purge(store):
    with contextlib.suppress(UsageError):  # the first attempt had come that far
        store.forget(["t/c3/key"], purge=True)


# The calls are made one at a time, so to stop before one is to stop after the last.
@pytest.mark.parametrize("fault", ["after", "lost reply"])
@pytest.mark.parametrize("job", [prune, prune_now, purge])
def test_crash_matrix(tmp_path, monkeypatch, job, fault):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda seconds: None)
    numbers = lived_in(tmp_path / "template")

    def check(store):
        assert store.verify(data=True).ok
        for step in (3, 4, 5):
            path = f"t/c{step}/w"
            assert read(store, numbers[step], [path]) == {path: files_of("t", step)[path]}

    for number in itertools.count(1):
        place = shutil.copytree(tmp_path / "template", tmp_path / str(number))
        store, spy = spied(place, IN_ORDER)
        happened = inject(spy, fault, number)
        with contextlib.suppress(Killed):
            job(store)
        if happened and happened[0].verb in ("read", "list"):
            continue  # the store is as the write before it left it, which was checked
        check(restarted := Store(place, limits=IN_ORDER))
        job(restarted)
        if job is purge:
            assert SECRET not in b"".join(files_under(place).values())
        else:
            let_pass(restarted, 25 * HOUR)
            prune_now(restarted)
            assert pack_bytes(restarted) <= 2500 + 3 * 950 + 1024
        check(restarted)
        if not happened:
            break
    assert number > 20


@pytest.mark.parametrize("seed", range(2))
def test_each_trial_has_its_last_versions_whatever_else_happens(url, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("syncd.store.history._MOST_RECENT_ROWS", 12)
    monkeypatch.setattr("syncd.store.history._TRIM_EVERY", 7)
    monkeypatch.setattr("syncd.store.table._PAGE_SIZE", 600)
    chance, store = random.Random(seed), Store(url, limits=SMALL)
    writers = {t: coding_writer(Store(url, limits=SMALL), tmp_path / t, t) for t in "tuv"}
    saves, pinned = {trial: [] for trial in writers}, []
    for step in range(1, 70):
        trial = chance.choices("tuv", [6, 3, 1])[0]
        action = chance.choices(["save", "prune", "now", "purge", "pin"], [12, 2, 2, 1, 0.5])[0]
        if action == "save" or not saves[trial]:
            top = f"{trial}/c{step}"
            files = {f"{top}/w": weights(5000, step / 10), f"{top}/x": noise(500, step)}
            saves[trial].append((rotate(writers[trial], files, trial, step), files))
        elif action in ("prune", "now"):
            let_pass(store, chance.choice([0, 2 * HOUR]))
            store.prune(TWO, now=action == "now")
        elif action == "pin":
            pinned.append(save := chance.choice(saves[trial][-3:]))
            store.pin_checkpoints(save[0])
        elif len(files := chance.choice(saves[trial][-3:-1] or [(0, {})])[1]) == 2:
            store.forget([path := max(files)], purge=True)
            assert files.pop(path) not in b"".join(files_under(url).values())

    store.prune(TWO, now=True)
    fresh = Store(url)
    assert fresh.verify(data=True).ok
    assert kept.versions(fresh.snapshot())
    live = {path: data for each in saves.values() for path, data in each[-1][1].items()}
    assert contents(fresh.snapshot()) == live
    for number, files in (*pinned, *(save for each in saves.values() for save in each[-3:])):
        assert read(fresh, number, files) == files
    for number in fresh.pins():
        fresh.unpin(number)
    fresh.prune(TWO, now=True)
    for number, files in (save for each in saves.values() for save in each[:-3]):
        with pytest.raises(NoSnapshotError):
            read(fresh, number, files)
