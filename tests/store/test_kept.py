"""Retention by checkpoint version, and `prune(now=True)`."""

import os
import shutil
import time

import fsspec
import pytest

from syncd.store import (
    Checkpoint,
    DamageError,
    Limits,
    Link,
    NoSnapshotError,
    Rejection,
    Retention,
    Store,
    kept,
    restore,
)
from syncd.store.scores import Score
from syncd.store.usage import measure
from tests.store.helpers import (
    HOUR,
    SMALL,
    Spy,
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
    save_checkpoint,
)
from tests.store.test_format import GOLDEN
from tests.support.tensors import weights

SIZE = 8192


def rotation(writer, step, trial="t", data=None):
    """The save of a trainer that keeps one checkpoint."""
    path, data = f"{trial}/c{step}", data or noise(SIZE, f"{trial}{step}")
    return change_of(
        writer,
        trial,
        {f"{path}/w": data},
        delete=[f"{trial}/c{step - 1}"],
        checkpoints={path: Checkpoint("generic", step)},
    )


def scratch(writer, seed):
    """Rewrites a file that is no checkpoint, which makes the snapshot too costly to keep whole."""
    return change_of(writer, "s", {"s/scratch": noise(SIZE, f"s{seed}")})


def rotate(writer, steps):
    for step in steps:
        assert writer.commit([rotation(writer, step), scratch(writer, step)]).created


def old_paths(store):
    return sorted(version.path for version in kept.versions(store.snapshot()))


def read(store, number, path):
    with fsspec.open(f"syncd://@{number}/{path}::{store.url}") as file:
        return file.read()


def all_bytes(store):
    return sum(map(len, files_under(store.local_path).values()))


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize("prunes_meanwhile", [False, True])
def test_30_rotations_leave_at_most_5_checkpoints_worth(url, tmp_path, coded, prunes_meanwhile):
    size, store = 1 << 18, Store(url, limits=Limits(chunk_size=1 << 16))
    writer = coding_writer(store, tmp_path / "state")
    saves = {step: weights(size, step) if coded else noise(size, step) for step in range(1, 31)}
    numbers = {}
    for step, data in saves.items():
        numbers[step] = writer.commit([rotation(writer, step, data=data)]).snapshot.id
        if prunes_meanwhile and step % 4 == 0:
            store.prune()
    assert any(extent.base for extent in extents_of(writer.head, "t/c30/w")) == coded
    result = store.prune(now=True)
    assert all_bytes(store) <= 5 * size
    assert (result.stored, result.waiting) == (pack_bytes(store), 0)
    for step in (27, 28, 29, 30):
        assert read(store, numbers[step], f"t/c{step}/w") == saves[step]
    assert store.verify(data=True).ok
    assert store.prune(now=True).removed == ()


@pytest.mark.parametrize("size", [15_000, 70_000], ids=["in shared packs", "in packs of their own"])
def test_a_sweep_of_50_trials_holds_at_most_four_and_a_half_times_its_live_data(url, size):
    store = Store(url, limits=Limits(chunk_size=70_000))
    writer, ends = store.writer("a"), {f"t{n}": 5 + n % 9 for n in range(50)}
    for step in range(1, 14):
        running = [trial for trial, end in ends.items() if step <= end]
        writer.commit([rotation(writer, step, t, noise(size, f"{t}{step}")) for t in running])
    store.prune(now=True)
    assert 4 * 50 * size <= all_bytes(store) <= 4.5 * 50 * size
    assert old_paths(store) == sorted(f"{t}/c{n - k}" for t, n in ends.items() for k in (1, 2, 3))
    assert store.verify(data=True).ok


def test_every_snapshot_that_held_a_kept_version_leads_to_it(store, writer):
    for step in range(1, 7):  # each is in three snapshots
        rotate(writer, [step])
        for n in range(2):
            save(writer, {"t/log": noise(SIZE, f"{step}{n}")})
    store.prune(now=True)
    assert min(ids(store)) >= 18
    for number in range(7, 19):
        step = (number + 2) // 3
        assert read(store, number, f"t/c{step}/w") == noise(SIZE, f"t{step}")
    for number, path in ((6, "t/c2/w"), (6, "t/c3/w"), (10, "t/c3/w"), (99, "t/c6/w")):
        with pytest.raises(NoSnapshotError):
            read(store, number, path)


def test_what_is_left_of_a_snapshot_never_passes_for_a_whole_one(store, writer, tmp_path):
    save(writer, {"t/config": b"1"})
    rotate(writer, range(2, 8))
    store.prune(now=True)
    files = fsspec.filesystem("syncd", fo=store.url, snapshot=4)
    assert files.find("t/c4") == ["t/c4/w"]
    assert not files.exists("t/c4/other")
    for ask in (
        lambda: restore(store, tmp_path / "out", snapshot=4),
        lambda: restore(store, tmp_path / "out", snapshot=4, path="t"),
        lambda: files.ls("t"),
        lambda: files.exists("t/config"),
    ):
        with pytest.raises(NoSnapshotError, match="only checkpoints are left of it: t/c4"):
            ask()
    for ask in (store.snapshot, store.pin):
        with pytest.raises(NoSnapshotError):
            ask(4)
    assert not (tmp_path / "out").exists()
    restore(store, tmp_path / "out", snapshot=4, path="t/c4")
    assert files_under(tmp_path / "out") == {"t/c4/w": noise(SIZE, "t4")}


def test_a_version_has_its_siblings_and_what_its_links_lead_to(store, writer):
    for step in range(1, 4):
        names = [f"t/model_{step}00.pt", f"t/optim_{step}00.pt", f"t/blobs/{step}"]
        folder = f"t/export-{step}"
        records = {names[0]: Checkpoint("file", step), folder: Checkpoint("generic", step)}
        files = {name: noise(SIZE, name) for name in names}
        change = change_of(writer, "t", files, delete=["t"], checkpoints=records)
        change.put[f"{folder}/w"] = Link(f"../blobs/{step}", 0)
        writer.commit([change, scratch(writer, step)])
    store.prune(Retention(keep_checkpoints=2), now=True)
    assert 2 not in ids(store)
    assert read(store, 2, "t/optim_200.pt") == noise(SIZE, "t/optim_200.pt")
    assert read(store, 2, "t/export-2/w") == noise(SIZE, "t/blobs/2")


def test_a_few_cheap_snapshots_stay_whole_and_costly_ones_do_not(store, writer):
    save(writer, {"t/data": noise(20 * SIZE)})
    for n in range(12):
        save(writer, {"t/config": b"%d" % n})
    assert store.prune().kept == dict.fromkeys(range(4, 14), "recent")
    save(writer, {"t/data": noise(20 * SIZE, 1)})
    assert store.prune().kept == {14: "recent"}


def test_a_number_for_keep_and_format_1_keep_whole_snapshots(url, tmp_path):
    (old := tmp_path / "old").mkdir()
    shutil.copy(GOLDEN / "format.json", old)
    for place, retention in ((url, Retention(keep=10)), (old, None)):
        store = Store(place, limits=SMALL)
        rotate(store.writer("a"), range(1, 16))
        store.prune(retention)
        assert (ids(store), old_paths(store)) == ([*range(6, 16)], [])
    store.upgrade()
    store.prune()
    assert old_paths(store) == ["t/c12", "t/c13", "t/c14"]


def test_the_store_remembers_its_retention(url, store, writer):
    store.remember(Retention(keep=None, keep_best="loss"))
    rotate(writer, range(1, 16))
    assert Store(url).prune(now=True).removed == ()
    store.remember(Retention(keep_checkpoints=1))
    assert store.retention() == Retention(keep_checkpoints=1, keep_best="loss")
    store.remember(Retention(keep_best="off"))
    assert store.retention() == Retention()
    (url / "retention.json").write_text('{"keep": 0}')
    with pytest.raises(DamageError, match=r"retention\.json"):
        store.prune()


@pytest.mark.parametrize("keep", ["auto", 1])
def test_the_best_stays_and_so_does_all_that_cannot_be_ranked(store, writer, keep):
    def rank(metric):
        return [Score(f"t/c{step}", step, abs(step - 2)) for step in (1, 2, 4, 5)]

    def fail(metric):
        raise OSError

    def held():
        return [step for step in range(1, 9) if _has(store, step)]

    store.remember(Retention(keep, keep_checkpoints=0, keep_best="loss"))
    rotate(writer, range(1, 9))
    for ranker in (None, fail, lambda metric: []):
        assert "cannot rank" in store.prune(now=True, rank=ranker).warning
        assert held() == [*range(1, 9)]
    assert store.prune(now=True, rank=rank).warning is None
    assert held() == [2, 6, 7, 8]  # a later score shows that 3 has none
    store.prune(Retention(keep, keep_checkpoints=0), now=True)
    assert 2 in held()
    store.prune(Retention(keep, keep_checkpoints=0, keep_best="off"), now=True)
    assert held() == [8]


def _has(store, step):
    try:
        return read(store, step, f"t/c{step}/w") == noise(SIZE, f"t{step}")
    except NoSnapshotError:
        return False


@pytest.mark.parametrize("during_a_prune", [False, True])
def test_a_kept_version_can_be_pinned(url, store, writer, during_a_prune):
    rotate(writer, range(1, 6))
    store.prune()
    rotate(writer, range(6, 10))
    if during_a_prune:
        Spy(store).once("before", "create", "snapshots", lambda: Store(url).pin_checkpoints(2))
    else:
        assert store.pin_checkpoints(2) == ["t/c2"]
    store.prune(now=True)
    assert old_paths(store) == ["t/c2", "t/c6", "t/c7", "t/c8"]
    assert _has(store, 2)
    store.unpin(2)
    assert store.prune().dropped == 1


def test_a_dropped_version_can_be_read_for_another_hour(store, writer):
    rotate(writer, range(1, 6))
    store.prune(now=True)
    let_pass(store, 48 * HOUR)
    reader = store.what_is_left(2)
    rotate(writer, [6])
    result = store.prune()
    assert (result.dropped, result.freed) == (1, 0)
    assert result.due_in == pytest.approx(HOUR, abs=5)
    assert reader.open("t/c2/w").read() == noise(SIZE, "t2")
    let_pass(store, 1.1 * HOUR)
    result = store.prune()
    assert result.freed >= SIZE
    assert result.due_in is None


def test_spaced_versions_outlast_bad_overwrites_and_then_fall_due(url, store, writer):
    clock = [time.time() // (6 * HOUR) * 6 * HOUR]

    def date(call):
        if call.verb in ("write", "create"):
            os.utime(url / call.name, (clock[0], clock[0]))

    Spy(store).after = date
    for n in range(40):  # for an hour
        save_checkpoint(writer, "t/last.ckpt", noise(SIZE, n))
        writer.commit([scratch(writer, n)])
        clock[0] += 90
        if n % 5 == 4:
            store.prune()
    assert read(store, 1, "t/last.ckpt") == noise(SIZE, 0)
    counts = []
    while (due_in := store.prune().due_in) is not None:
        counts.append(len(old_paths(store)))
        clock[0] += due_in + 1
    assert (counts[0], sorted(set(counts))[1], counts[-1]) == (3 + 4, 3 + 1, 3)
    assert pack_bytes(store) < 6 * SIZE  # with the live one and the scratch file


def test_now_spares_uploads_and_a_writer_names_no_pack_that_it_deleted(url, store, writer):
    in_flight = change_of(writer, "u", {"u/big": noise(SIZE)})
    shares_a_pack = change_of(writer, "u", {"u/a": b"small"})
    save(writer, {"t/a": noise(2000)})
    save(writer, {"t/a": b""})
    assert Store(url, limits=SMALL).prune(now=True).freed >= 2000
    assert writer.commit([in_flight, shares_a_pack]).rejected == {1: Rejection.EXPIRED}
    assert store.verify(data=True).ok


def test_two_pruners_lose_nothing_wherever_they_meet(tmp_path):
    template = Store(tmp_path / "template", limits=SMALL)
    writer = template.writer("a")
    for step, trials in enumerate(["tu", "tu", "tu", "u"], 1):
        writer.commit([rotation(writer, step, t, noise(1500, f"{t}{step}")) for t in trials])
    template.remember(Retention(keep_checkpoints=1))
    for moment in range(1, 200):
        place = shutil.copytree(template.local_path, tmp_path / str(moment))
        spy = Spy(store := Store(place, limits=Limits(chunk_size=4096, concurrency=1)))

        def meet(call, spy=spy, moment=moment, place=place):
            if len(spy.calls) == moment:
                Store(place, limits=SMALL).prune(now=True)

        spy.before = meet
        store.prune(now=True)
        assert Store(place).verify(data=True).ok, moment
        assert read(store, 2, "t/c2/w") == noise(1500, "t2")
        assert read(store, 3, "u/c3/w") == noise(1500, "u3")
        if len(spy.calls) < moment:
            break


@pytest.mark.parametrize("purges_at_once", [False, True])
@pytest.mark.parametrize("path", ["t/c3", "t/c3/key"])
def test_a_purge_reaches_kept_versions(url, store, writer, path, purges_at_once):
    for step in range(1, 6):
        change = rotation(writer, step, data=noise(900, step))
        change.put.update(change_of(writer, "t", {f"t/c{step}/key": noise(40, -step - 9)}).put)
        writer.commit([change, scratch(writer, step)])
    store.prune(now=True)
    assert "t/c3" in old_paths(store)
    if not purges_at_once and path == "t/c3":
        store.forget([path := "t"])
        save(writer, {"t/a": b"a"})
    store.forget([path], purge=True)
    assert noise(40, -12) not in b"".join(files_under(url).values())
    assert store.verify(data=True).ok
    if path != "t":
        assert read(store, 4, "t/c4/w") == noise(900, 4)
    if path == "t/c3/key":
        assert read(store, 3, "t/c3/w") == noise(900, 3)


def test_a_prune_does_not_bring_back_what_a_purge_removed(url, store, writer):
    rotate(writer, range(1, 6))
    purge = lambda: Store(url).forget(["t/c3/w"], purge=True)  # noqa: E731
    Spy(store).once("before", "create", "snapshots", purge)
    for _ in range(2):
        store.prune()
    assert _has(store, 4)
    assert noise(SIZE, "t3")[:99] not in b"".join(files_under(url).values())
    assert store.verify(data=True).ok


def test_verify_and_a_restore_name_a_damaged_version(url, store, writer, tmp_path):
    rotate(writer, range(1, 6))
    store.prune(now=True)
    (url / "packs" / extents_of(store.what_is_left(3), "t/c3/w")[0].pack.hex()).unlink()
    result = store.verify()
    assert (result.ok, [*result.damaged_versions], result.versions) == (False, ["@3/t/c3"], 2)
    with pytest.raises(DamageError, match="lists other versions"):
        restore(store, tmp_path / "out", snapshot=3, path="t/c3")
    rotate(writer, range(6, 9))
    store.prune()
    assert store.verify().ok


def test_a_writer_never_builds_on_less_than_a_whole_snapshot(url, store, writer):
    save(writer, {"t/config": b"1"})
    rotate(writer, range(2, 9))
    store.prune(now=True)
    files = contents(store.snapshot())
    max((url / "snapshots").iterdir()).write_bytes(b"damaged")
    assert contents(Store(url).writer("b").head) == files


def test_usage_foretells_what_a_prune_frees(store, tmp_path):
    writer = coding_writer(store, tmp_path / "state")
    rotate(writer, range(1, 7))
    store.prune()  # what this releases is still there, and reclaimable
    rotate(writer, range(7, 10))
    writer.commit([rotation(writer, 1, "u", weights(SIZE))])
    usage = measure(store)
    _, t, u = usage.trials
    assert (t.live, t.retained, t.reclaimable, t.saved) == (SIZE, 3 * SIZE, 3 * SIZE, 0)
    assert 0 < u.saved == SIZE - u.live
    assert usage.reclaimable == store.prune(now=True).freed == usage.stored - pack_bytes(store)
    assert usage.reclaimable >= 5 * SIZE


@pytest.mark.parametrize(("step", "path"), [(2, "t"), (5, "t"), (5, "t/c5")])
def test_a_pinned_version_outlasts_a_forget_but_no_purge(store, writer, step, path):
    rotate(writer, range(1, 6))
    writer.commit([scratch(writer, 6)])
    store.prune()
    assert store.pin_checkpoints(step) == [f"t/c{step}"]
    store.forget(path)
    writer.commit([scratch(writer, 8)])
    store.prune(now=True)
    assert _has(store, step)
    store.forget(path, purge=True)
    assert not _has(store, step)


@pytest.mark.parametrize("now", [False, True])
def test_a_damaged_head_has_a_fallback_after_a_repack(url, now):
    store = Store(url, limits=Limits(chunk_size=8 * SIZE))
    rotate(store.writer("a"), range(1, 9))
    let_pass(store, 2 * HOUR)
    assert store.prune(now=now).repacked
    let_pass(store, 2 * HOUR)
    store.prune()
    max((url / "snapshots").iterdir()).write_bytes(b"damaged")
    writer = (store := Store(url)).writer("a")
    writer.commit([scratch(writer, 9)])
    assert [step for step in range(1, 9) if _has(store, step)] == [5, 6, 7, 8]
