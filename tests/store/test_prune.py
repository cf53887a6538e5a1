import shutil

import pytest

from syncd.errors import UsageError
from syncd.store import Change, DamageError, Limits, NoSnapshotError, Rejection, Retention, Store
from syncd.store.errors import RolledBackError
from tests.store.helpers import (
    HOUR,
    Spy,
    change_of,
    contents,
    file_of,
    files_under,
    ids,
    let_pass,
    noise,
    pack_bytes,
    save,
    save_checkpoint,
)

ONE = Retention(keep=1, keep_checkpoints=0)
TEN = Retention(keep=10)
GOOD = noise(3000)


def versions(writer, count):
    for n in range(count):
        save(writer, {"t/w": noise(4096, n)})


def is_restorable(store, data):
    return any(data in contents(store.snapshot(number)).values() for number in ids(store))


def for_an_hour(store, step):
    for n in range(120):
        step(n)
        if n % 10 == 9:
            let_pass(store, 300)
            store.prune(TEN)


def test_packs_stay_for_an_hour_after_their_snapshot(store, writer):
    versions(writer, 3)
    let_pass(store, 48 * HOUR)
    reader = store.snapshot(1)
    result = store.prune(ONE)
    assert (result.removed, result.kept, result.freed) == ((1, 2), {3: "recent"}, 0)
    let_pass(store, 0.9 * HOUR)
    assert store.prune(ONE).freed == 0
    assert contents(reader) == {"t/w": noise(4096, 0)}
    let_pass(store, 0.2 * HOUR)
    assert store.prune(ONE).freed == result.waiting >= 8192
    assert pack_bytes(store) <= 4097
    assert not [*store.local_path.glob("trash/*")]


def test_packs_that_no_snapshot_named_stay_for_a_day(store, writer):
    save(writer, {"t/a": b"a"})
    file_of(writer, noise(4096))
    (store.local_path / "packs/.tmp-of-a-killed-writer").write_bytes(b"x")
    let_pass(store, 23 * HOUR)
    assert store.prune().waiting == 0
    for _ in range(2):
        let_pass(store, 2 * HOUR)
        store.prune()
    assert pack_bytes(store) == 1


def test_a_dry_run_changes_nothing(store, writer, url):
    versions(writer, 3)
    spy = Spy(store)
    planned = store.prune(ONE, dry_run=True)
    assert {call.verb for call in spy.calls} == {"list", "read"}
    assert store.prune(ONE) == planned


def test_keep_all_and_keep_within(store, writer):
    versions(writer, 2)
    let_pass(store, 2 * HOUR)
    versions(writer, 3)
    assert store.prune(Retention(keep=None)).removed == ()
    assert store.prune(Retention(keep=1, keep_within=HOUR)).removed == (1, 2)
    with pytest.raises(UsageError):
        Retention(keep=0)


def test_daemons_do_not_repeat_a_recent_prune(store, writer):
    versions(writer, 2)
    store.prune(ONE)
    versions(writer, 2)
    spy = Spy(store)
    assert store.prune(ONE, unless_within=300).removed == ()
    assert len(spy.calls) <= 4
    let_pass(store, 301)
    assert store.prune(ONE, unless_within=300).removed == (2, 3)
    let_pass(store, 301)
    spy.calls.clear()
    store.prune(ONE, unless_within=300)
    assert spy.calls == []  # an idle store costs nothing


def test_pins(store, writer):
    versions(writer, 3)
    store.pin(1)
    assert store.prune(ONE).kept == {1: "pinned", 3: "recent"}
    assert [info.pinned for info in store.snapshots()] == [True, False]
    with pytest.raises(NoSnapshotError):
        store.pin(2)
    store.unpin(1)
    assert store.prune(ONE).removed == (1,)


def test_a_pin_that_arrives_during_a_prune_holds(url, store, writer):
    versions(writer, 2)
    Spy(store).once("before", "delete", "snapshots", lambda: Store(url).pin(1))
    assert store.prune(ONE).removed == ()
    let_pass(store, 2 * HOUR)
    store.prune(ONE)
    assert store.verify(data=True).sound == (1, 2)


def test_the_last_three_checkpoints_of_each_trial_outlast_rotation(store, writer):
    for step in range(6):
        save_checkpoint(writer, f"t/c{step}", b"%d" % step, step, delete=[f"t/c{step - 1}"])
    for n in range(3):
        save(writer, {"u/log": b"%d" % n}, "u")
    assert store.prune(Retention(keep=1)).kept == {4: "checkpoint", 5: "checkpoint", 9: "recent"}


def test_a_checkpoint_outlasts_an_hour_of_bad_overwrites(store, writer):
    save_checkpoint(writer, "t/last.ckpt", GOOD)
    for_an_hour(store, lambda n: save_checkpoint(writer, "t/last.ckpt", b"nan %d" % n))
    assert is_restorable(store, GOOD)
    assert len(ids(store)) <= 20
    let_pass(store, 25 * HOUR)
    assert len(store.prune(TEN).kept) == 10


def test_the_last_version_of_an_attempt_outlasts_the_next_even_days_later(url, store, writer):
    for data in (b"early", b"better", GOOD):
        save_checkpoint(writer, "t/last.ckpt", data)
    for pause in (0, 72 * HOUR):
        let_pass(store, pause)
        good = contents(store.snapshot())["t/last.ckpt"]
        restarted = Store(url).writer("a")
        for_an_hour(store, lambda n: save_checkpoint(restarted, "t/last.ckpt", noise(9, n + pause)))  # noqa: B023
        assert is_restorable(store, good)


def test_the_furthest_checkpoint_outlasts_a_trainer_that_starts_from_scratch(store, writer):
    save_checkpoint(writer, "t/last.ckpt", b"early", 10)
    save_checkpoint(writer, "t/last.ckpt", GOOD, 9000)
    for_an_hour(store, lambda n: save_checkpoint(writer, "t/last.ckpt", b"%d" % n, n))
    let_pass(store, 100 * HOUR)
    store.prune(TEN)
    assert is_restorable(store, GOOD)


@pytest.mark.parametrize("restored", [False, True])
def test_the_snapshot_before_a_takeover_stays_unless_it_was_restored(
    store, writer, other, restored
):
    save(writer, {"t/model": GOOD})
    for n in range(3):
        save(other, {"t/model": b"%d" % n}, restored=restored)
    store.prune(ONE)
    assert is_restorable(store, GOOD) != restored


def test_a_checkpoint_outlasts_the_deletion_of_its_trial(store, writer):
    save_checkpoint(writer, "t/last.ckpt", GOOD)
    writer.commit([Change("t", delete=["t"])])
    for_an_hour(store, lambda n: save(writer, {"u/log": b"%d" % n}, "u"))
    assert is_restorable(store, GOOD)


def test_a_mostly_dead_pack_is_repacked_without_changing_versions(store, writer):
    save(writer, {"t/dead": noise(2000), "t/live": b"live"})
    writer.commit([Change("t", delete=["t/dead"])])
    before = writer.head.lookup("t/live")
    let_pass(store, 2 * HOUR)
    assert store.prune(ONE).repacked == 1
    let_pass(store, 2 * HOUR)
    store.prune(ONE)
    assert pack_bytes(store) == 4
    assert store.snapshot().lookup("t/live").version == before.version
    grown = file_of(writer, b"live on", previous=before.content, append=True)
    commit = writer.commit([Change("t", {"t/live": grown}, expects={"t/live": before.version})])
    assert contents(commit.snapshot) == {"t/live": b"live on"}


def test_prune_spares_history_while_the_head_lacks_a_pack(store, writer, url):
    versions(writer, 2)
    (url / "packs" / writer.head.lookup("t/w").content.extents[0].pack.hex()).unlink()
    with pytest.raises(DamageError, match="which is missing"):
        store.prune(ONE)
    assert ids(store) == [1, 2]


def test_forget_removes_a_trial_and_what_retention_kept_for_it(store, writer):
    save_checkpoint(writer, "t/last.ckpt", b"1")
    save_checkpoint(writer, "t/last.ckpt", b"22")
    save(writer, {"u/a": b"a"}, "u")
    result = store.forget(["t/"])
    assert (result.snapshot, result.files, result.size) == (4, 1, 2)
    assert [*store.snapshot().trials()] == ["u"]
    assert contents(store.snapshot(3))["t/last.ckpt"] == b"22"
    assert store.prune(Retention(keep=1)).removed == (1, 2, 3)
    for purge in (False, True):
        with pytest.raises(UsageError, match="typo"):
            store.forget(["typo"], purge=purge)


def test_purge_leaves_no_byte_of_any_version_and_keeps_the_rest(url, store, writer):
    secrets = [noise(40, 1), noise(40, 2), noise(5000, 3), noise(40, 4)]
    for n, secret in enumerate(secrets):
        save(writer, {"t/.env": secret, f"t/{n}": b"%d" % n})
    store.pin(2)
    store.prune(Retention(keep=2))  # the first version is now dead bytes in a live pack
    before = {number: contents(store.snapshot(number)) for number in ids(store)}
    Store(url).forget(["t/.env"], purge=True)
    everything = b"".join(files_under(url).values())
    assert not [
        secret for secret in secrets if secret[:40] in everything or secret[-40:] in everything
    ]
    for number, files in before.items():
        del files["t/.env"]
        assert contents(Store(url).snapshot(number)) == files
    assert Store(url).verify(data=True).ok
    assert save(writer, {"t/after": b"x"}).created


def test_purge_names_the_copies_that_it_must_leave(store, writer):
    save(writer, {"t/key": b"secret", "t/backup": b"secret"})
    assert store.forget(["t/key"], purge=True).copies == ("t/backup",)


def test_a_writer_does_not_name_a_pack_that_a_purge_deleted(url, writer):
    waiting = change_of(writer, "u", {"u/a": b"shares a pack"})
    save(writer, {"t/.env": b"secret"})
    Store(url).forget(["t/.env"], purge=True)
    assert writer.commit([waiting]).rejected == {0: Rejection.EXPIRED}
    assert contents(save(writer, {"u/a": b"shares a pack"}, "u").snapshot) == {
        "u/a": b"shares a pack"
    }


@pytest.mark.parametrize(
    ("verb", "folder"), [("delete", "snapshots"), ("read", "snapshots"), ("delete", "packs")]
)
def test_a_prune_ends_if_the_store_comes_out_of_an_outage_in_an_older_state(tmp_path, verb, folder):
    store = Store(place := tmp_path / "store", limits=Limits(concurrency=1))
    save(writer := store.writer("a"), {"t/w": GOOD})
    shutil.copytree(place, backup := tmp_path / "backup")
    versions(writer, 3)
    if folder == "packs":
        store.prune(ONE)
        let_pass(store, 2 * HOUR)

    def outage():
        shutil.rmtree(place)
        shutil.copytree(backup, place)
        raise ConnectionResetError

    spy = Spy(store)
    spy.once("after", "list", "packs", lambda: spy.once("before", verb, folder, outage))
    with pytest.raises(RolledBackError):
        store.prune(ONE)
    assert contents(Store(place).snapshot()) == {"t/w": GOOD}
