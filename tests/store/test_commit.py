import shutil
import threading
import time
from dataclasses import replace

import pytest

from syncd.errors import StoreError, UsageError
from syncd.store import (
    Change,
    Checkpoint,
    Directory,
    Link,
    NoSnapshotError,
    Owner,
    Rejection,
    Retention,
    Store,
)
from syncd.store.backends.protocol import RefusedError
from tests.store.helpers import (
    HOUR,
    SMALL,
    Bytes,
    Spy,
    change_of,
    contents,
    file_of,
    ids,
    let_pass,
    noise,
    save,
    spied,
)


def refuse():
    raise RefusedError("the store is down", "wait")


@pytest.fixture
def later(monkeypatch):
    """Moves the writers' clock on."""
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_a_store_is_not_touched_until_it_has_a_writer(store, url):
    assert store.experiment() is None
    with pytest.raises(NoSnapshotError, match="has no snapshots"):
        store.snapshot()
    assert not url.exists()
    assert store.writer("a", experiment="sweep").head.id == 0
    assert Store(url).writer("b").experiment == store.experiment()
    with pytest.raises(UsageError, match="holds the experiment 'sweep', not 'other'"):
        Store(url).writer("b", experiment="other")


def test_a_store_without_create_if_absent_says_that_it_takes_one_writer(store, caplog):
    backend = store._history.backend._inner
    backend.create = lambda name, data: backend.write(name, data) or True
    writer = store.writer("a")
    assert not writer.takes_several_writers
    assert "one writer" in caplog.text
    assert save(writer, {"t/a": b"a"}).created


def test_entries_change_type_and_parents_appear(writer):
    save(writer, {"t/a/b/c": b"c", "t/x": b"x", "t/a.b": b"beside"})
    assert [*writer.head.list("t")] == ["a", "a.b", "x"]
    writer.commit([Change("t", {"t/a": Directory(0o700, 1)})])
    assert [path for path, _ in writer.head.walk("t/a")] == ["t/a/b", "t/a/b/c"]
    writer.commit([Change("t", {"t/a": Link("x", 1), "t/x/y": file_of(writer, b"y")})])
    assert contents(writer.head) == {"t/a.b": b"beside", "t/x/y": b"y"}
    assert writer.head.lookup("t/a") == Link("x", 1, "a")


@pytest.mark.parametrize("path", ["/a", "a/", "a//b", "../a", "a/./b", "a\0b", ""])
def test_an_improper_path_is_refused(path):
    with pytest.raises(ValueError, match=r"proper form|no filesystem"):
        Change("t", {path: Link("x", 0)})


def test_a_date_beyond_64_bits_does_not_block_commits(writer):
    entry = Link("x", 10**21)
    assert (
        writer.commit([Change("t", {"t/l": entry})]).snapshot.lookup("t/l").version == entry.version
    )


def test_repeating_a_change_creates_nothing(store, writer):
    fields = {
        "delete": ["t/c"],
        "expects": {"t/c/w": None},
        "checkpoints": {"t/c": Checkpoint("k")},
    }
    change = change_of(writer, "t", {"t/c/w": b"w"}, **fields)
    assert writer.commit([change]).created
    again = writer.commit([change])
    assert (again.created, again.rejected) == (False, {})
    spy = Spy(store)
    assert not writer.commit([]).created
    assert spy.calls == []


def test_checkpoint_records_follow_their_files(writer):
    save(writer, {"t/c/a": b"aa", "t/c/b": b"b"}, checkpoints={"t/c": Checkpoint("hf", 5)})
    save(writer, {"t/log": b"x"}, notes={"run": "r"})
    record = writer.head.trial("t")
    assert replace(record.checkpoints["t/c"], version="") == Checkpoint("hf", 5, 3, snapshot=1)
    assert record.notes == {"run": "r"}
    save(writer, {"t/c/new": b"1234"}, delete=["t/c"], checkpoints={"t/c": Checkpoint("hf", 6)})
    assert [*writer.head.list("t/c")] == ["new"]
    assert writer.head.trial("t").checkpoints["t/c"].snapshot == 3
    writer.commit([Change("", delete=["t"])])
    assert writer.head.trial("t").checkpoints == {}


def test_a_rejected_change_leaves_no_trace_and_spares_the_others(writer, other):
    save(other, {"t/a": b"theirs"})
    stale = change_of(writer, "t", {"t/a": b"ours", "t/b": b"b"}, expects={"t/a": None})
    commit = writer.commit([stale, change_of(writer, "u", {"u/a": b"u"})])
    assert commit.rejected == {0: Rejection.CONFLICT}
    assert contents(commit.snapshot) == {"t/a": b"theirs", "u/a": b"u"}


def test_a_lost_race_is_rebased_and_checked_again(store, writer, other):
    Spy(store).once("before", "create", "snapshots", lambda: save(other, {"t/a": b"theirs"}))
    racing = change_of(writer, "t", {"t/a": b"ours"}, expects={"t/a": None})
    commit = writer.commit([racing, change_of(writer, "u", {"u/a": b"u"})])
    assert (commit.snapshot.id, commit.rejected) == (2, {0: Rejection.CONFLICT})
    assert contents(commit.snapshot) == {"t/a": b"theirs", "u/a": b"u"}


def test_a_fold_survives_a_rebase_that_rejects_part_of_it(store, writer, other):
    spy = Spy(store)
    spy.once("before", "create", "snapshots", lambda: save(other, {"t/0": b"theirs"}))
    many = {f"{trial}/{n}": b"%d" % n for trial in "tu" for n in range(400)}
    t, u = ({path: data for path, data in many.items() if path[0] == trial} for trial in "tu")
    writer.commit([change_of(writer, "t", t, expects={"t/0": None}), change_of(writer, "u", u)])
    assert writer.head.table.index
    assert contents(writer.head) == {**u, "t/0": b"theirs"}
    assert store.verify(data=True).ok


def test_ownership(url, writer, other):
    save(writer, {"t/a": b"1"})
    save(other, {"t/a": b"1", "t/new": b"n"})
    assert other.head.trial("t").owners == {0: Owner("a", 1)}
    save(other, {"t/a": b"2"})
    assert other.head.trial("t").owners == {0: Owner("b", 2, ("a",))}
    restarted = Store(url).writer("a")
    assert save(restarted, {"t/late": b"x"}).rejected == {0: Rejection.DISPLACED}
    assert save(restarted, {"t/rank1": b"x"}, rank=1).created
    restarted.commit([Change("t", take_over=True)])
    assert restarted.head.trial("t").owners == {0: Owner("a", 3, ("b",)), 1: Owner("a", 1)}
    assert other.commit([Change("t", delete=["t/a"])]).rejected == {0: Rejection.DISPLACED}


def test_deleting_the_files_of_another_takes_the_trial_over(writer, other):
    save(writer, {"t/c/a": b"1"})
    other.commit([Change("t", delete=["t/c"])])
    assert other.head.trial("t").owners[0].writer == "b"


def test_a_writer_that_sleeps_through_a_prune_does_not_count_its_snapshot(
    url, store, writer, other
):
    save(writer, {"t/a": b"1"})
    spy, seen = Spy(store), []

    def world_moves_on():
        for n in range(3):
            save(other, {"u/a": b"%d" % n}, "u")
        Store(url).prune(Retention(keep=1))
        let_pass(store, 60)
        spy.once("after", "create", "snapshots", look_at_the_stray)

    def look_at_the_stray():
        seen.append(ids(Store(url)))
        with pytest.raises(NoSnapshotError):
            Store(url).snapshot(2)

    spy.once("before", "create", "snapshots", world_moves_on)
    assert save(writer, {"t/a": b"2"}).snapshot.id == 5
    assert seen == [[4]]
    assert ids(store) == [4, 5]
    assert contents(store.snapshot()) == {"t/a": b"2", "u/a": b"2"}


def test_a_writer_that_sleeps_after_its_commit_does_not_repeat_it(url, store, writer, other):
    def world_moves_on():
        for n in range(300):
            save(other, {"u/a": b"%d" % n}, "u")
            if n == 5:
                Store(url).prune(Retention(keep=1))

    Spy(store).once("after", "create", "snapshots", world_moves_on)
    commit = save(writer, {"t/a": b"1"}, expects={"t/a": None})
    assert (commit.rejected, commit.snapshot.id) == ({}, 301)
    assert 1 not in commit.snapshot.chain()
    assert ids(store) == list(range(7, 302))


def test_borrowed_bytes_expire_when_the_head_lets_go_of_them(url, writer, other):
    data = noise(8192)
    save(other, {"u/w": data}, "u")
    writer.refresh()
    change = change_of(writer, "t", {"t/w": data})
    other.commit([Change("u", delete=["u/w"])])
    assert writer.commit([change]).rejected == {0: Rejection.EXPIRED}
    for _ in range(2):
        let_pass(pruner := Store(url), 2 * HOUR)
        pruner.prune(Retention(keep=1))
    again = file_of(writer, data, previous=change.put["t/w"].content)
    assert contents(writer.commit([Change("t", {"t/w": again})]).snapshot) == {"t/w": data}


def test_own_bytes_expire_before_prune_may_take_them(writer, later):
    change = change_of(writer, "t", {"t/w": noise(5000)})
    later(13 * HOUR)
    assert writer.commit([change]).rejected == {0: Rejection.EXPIRED}
    assert save(writer, {"t/w": noise(5000)}).created


def test_a_piece_expires_soon_once_its_pack_was_named_and_let_go(writer, later):
    waiting = change_of(writer, "u", {"u/a": b"shares a pack"})
    save(writer, {"t/a": b"1"})
    save(writer, {"t/a": b"2"})
    later(0.6 * HOUR)
    assert writer.commit([waiting]).rejected == {0: Rejection.EXPIRED}


@pytest.mark.parametrize("call", [("write", "packs"), ("create", "snapshots")])
def test_small_pieces_survive_a_failed_commit(store, writer, call):
    change = change_of(writer, "t", {"t/a": b"a"})
    Spy(store).once("before", *call, refuse)
    with pytest.raises(StoreError, match="is down"):
        writer.commit([change])
    assert contents(writer.commit([change]).snapshot) == {"t/a": b"a"}


def test_an_error_of_the_source_comes_out_unchanged_after_all_reads(writer):
    error, running = FileNotFoundError("gone"), set()

    class Failing(Bytes):
        def read(self, offset, length):
            if offset == 8192:
                raise error
            running.add(offset)
            time.sleep(0.05)
            running.remove(offset)
            return super().read(offset, length)

    with pytest.raises(FileNotFoundError) as caught:
        writer.upload(Failing(noise(100_000)))
    assert caught.value is error
    assert not running


def test_a_stuck_upload_holds_back_no_small_file_or_commit(writer):
    started, release = threading.Semaphore(0), threading.Event()

    class Stuck(Bytes):
        def read(self, offset, length):
            if length == SMALL.chunk_size:  # not the look at its header
                started.release()
                release.wait()
            return super().read(offset, length)

    upload = threading.Thread(target=writer.upload, args=[Stuck(noise(100_000))], daemon=True)
    upload.start()
    for _ in range(SMALL.concurrency):
        started.acquire()
    assert save(writer, {"t/log": b"line\n"}).created
    assert not started.acquire(blocking=False)  # no more chunks than the budget
    release.set()
    upload.join()


def test_an_unusable_memo_costs_only_the_resuming(url, tmp_path, caplog):
    (tmp_path / "state").write_text("not a directory")
    store, _ = spied(url, SMALL)
    assert save(store.writer("a", state_dir=tmp_path / "state"), {"t/w": noise(9000)}).created
    assert "start over" in caplog.text


def test_a_store_that_is_emptied_under_a_writer_is_reported(url, writer):
    save(writer, {"t/a": b"a"})
    shutil.rmtree(url)
    with pytest.raises(StoreError, match="snapshot 1 has vanished"):
        save(writer, {"t/b": b"b"})


def test_a_memo_from_a_backup_names_no_pack_that_was_pruned(url, tmp_path):
    state, data = tmp_path / "state", noise(8192)
    with Store(url, limits=SMALL) as store:
        file_of(store.writer("a", state_dir=state), data)
    shutil.copytree(state, tmp_path / "backup")
    with Store(url, limits=SMALL) as store:
        writer = store.writer("a", state_dir=state)
        save(writer, {"t/w": data})
        save(writer, {"t/w": b"other"})
        store.prune(Retention(keep=1))
        change = change_of(
            revived := store.writer("a", state_dir=tmp_path / "backup"), "t", {"t/w": data}
        )
        let_pass(store, 2 * HOUR)
        assert store.prune(Retention(keep=1)).freed
        assert contents(revived.commit([change]).snapshot) == {"t/w": data}


def test_a_writer_whose_head_lost_its_pages_moves_on(url, store, writer, other):
    def fold(n):
        save(other, {f"u/{name}": b"%d" % n for name in range(600)}, "u")

    def world_moves_on():
        fold(2)
        for _ in range(2):
            Store(url).prune(Retention(keep=1))
            let_pass(store, 2 * HOUR)

    fold(1)
    Spy(store).once("before", "read", "packs", world_moves_on)
    assert save(writer, {"t/a": b"a"}).snapshot.id == 3
