"""Format 2: cuts at tensors, byte planes and deltas. Whatever is chosen, every byte comes back."""

import random
import time
from dataclasses import replace

import pytest

from syncd.store import Change, DamageError, Limits, Rejection, Retention, Store, planes, restore
from syncd.store.tensors import LARGEST_HEADER, tensors_in
from syncd.store.tradeoff import Tradeoff
from tests.store.helpers import (
    HOUR,
    SMALL,
    Bytes,
    Spy,
    change_of,
    coding_writer,
    contents,
    extents_of,
    files_under,
    let_pass,
    noise,
    pack_bytes,
    save,
)
from tests.store.test_format import mutate
from tests.support.tensors import archive, safetensors, weights

CHUNK = 64 * 1024
SIZE = 4 * CHUNK


@pytest.fixture
def store(url):
    with Store(url, limits=Limits(chunk_size=CHUNK, concurrency=4)) as store:
        yield store


@pytest.fixture
def writer(store, tmp_path):
    return coding_writer(store, tmp_path / "state")


def share_sent(store, writer, path, data, **fields):
    before = pack_bytes(store)
    assert save(writer, {path: data}, **fields).created
    assert store.snapshot().open(path).read() == data
    return (pack_bytes(store) - before) / len(data)


def has_deltas(store, path):
    return {bool(extent.base) for extent in extents_of(store.snapshot(), path)}


@pytest.mark.parametrize("seed", range(40))
def test_planes_are_lossless_for_any_bytes(monkeypatch, seed):
    monkeypatch.setattr(planes, "BLOCK", 256)
    chance = random.Random(seed)
    size, width = chance.choice([1, 3, 255, 256, 257, 1000, 2051]), chance.choice([2, 4])
    data, base = (bytes(chance.choices(b"\0\1\x7f\x80\xff"[: 1 + seed % 5], k=size)) for _ in "ab")
    for old in (lambda: None, lambda: planes.blocks_of(base)):
        stored = planes.encode(data, width, old())
        assert b"".join(planes.decode(stored, size, width, old())) == data


@pytest.mark.parametrize(("width", "first", "later"), [(2, 0.69, 0.1), (4, 0.85, 0.65)])
@pytest.mark.parametrize(
    "wrap", [safetensors, archive, lambda tensors, note: b"?" * 4 + tensors[0]]
)
def test_floats_shrink_and_later_saves_are_deltas(store, writer, wrap, width, first, later):
    for step, most in enumerate([first, later, later]):
        data = wrap([weights(SIZE, step, seed, width) for seed in (1, 2)], "loss " * step)
        assert share_sent(store, writer, f"t/{step}/w", data) < most
    assert store.verify(data=True).ok


@pytest.mark.parametrize("wrap", [safetensors, archive])
def test_a_tensor_that_has_moved_is_not_sent_again(store, writer, wrap):
    frozen = [noise(SIZE + 6, seed) for seed in range(3)]
    save(writer, {"t/1.pt": wrap(frozen)})
    assert share_sent(store, writer, "t/2.pt", wrap(frozen[::-1], "it has grown")) < 0.01


def test_off_stores_the_bytes_as_they_are(store):
    writer = store.writer("a", compress="off")
    assert share_sent(store, writer, "t/w", weights(SIZE) + b"text\n" * 1000) == 1


def test_one_tensor_is_read_without_the_others(store, writer, url):
    tensors = [weights(CHUNK, 0, seed) for seed in range(20)]
    save(writer, {"t/1/w": archive(tensors)})
    tensors = [weights(CHUNK, 1, seed) for seed in range(20)]
    save(writer, {"t/2/w": (data := archive(tensors))})
    file, spy = store.snapshot().open("t/2/w"), Spy(store)
    file.seek(data.index(tensors[7]))
    assert file.read(CHUNK) == tensors[7]
    assert len(spy.calls) == 2


@pytest.mark.parametrize("harm", [lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_base_that_was_harmed_on_the_disk_is_not_used(store, writer, tmp_path, harm):
    save(writer, {"t/1/w": weights(SIZE, 0)})
    for path in (tmp_path / "state/bases").iterdir():
        path.write_bytes(harm(path.read_bytes()))
    assert share_sent(store, writer, "t/2/w", weights(SIZE, 1)) > 0.6
    assert share_sent(store, writer, "t/3/w", weights(SIZE, 2)) < 0.1


def test_no_copy_is_held_of_what_gains_nothing(store, writer, tmp_path):
    for seed in range(3):
        save(writer, {f"t/{seed}/moments": weights(16 * CHUNK, seed=seed)})
    assert has_deltas(store, "t/2/moments") == {False}
    assert sum(map(len, files_under(tmp_path / "state/bases").values())) <= 4 * CHUNK


def test_bases_stay_within_their_room_and_still_serve(store, tmp_path):
    writer = coding_writer(store, tmp_path / "state", room=2 * CHUNK)
    for step in range(3):
        save(writer, {f"t/{step}/w": weights(SIZE, step)})
    assert sum(bool(extent.base) for extent in extents_of(store.snapshot(), "t/2/w")) == 2
    assert sum(map(len, files_under(tmp_path / "state/bases").values())) == 2 * CHUNK


def test_prunes_keep_the_base_of_a_delta(store, writer):
    for step in range(5):
        files = {f"t/{step}/w": weights(CHUNK, step), f"t/{step}/x": noise(20_000, step)}
        save(writer, files, delete=[f"t/{step - 1}"])
        for _ in range(3):
            let_pass(store, 2 * HOUR)
            store.prune(Retention(keep=1, keep_checkpoints=0))
    assert has_deltas(store, "t/4/w") == {True}
    assert contents(store.snapshot()) == files
    assert store.verify(data=True).ok


def test_a_delta_whose_base_has_left_the_store_is_refused(store, writer):
    save(writer, {"t/1/w": weights(SIZE, 0)})
    change = change_of(writer, "t", {"t/2/w": weights(SIZE, 1)})
    writer.commit([Change("t", delete=["t/1"])])
    assert writer.commit([change]).rejected == {0: Rejection.EXPIRED}
    assert share_sent(store, writer, "t/2/w", weights(SIZE, 1)) > 0.6


def test_a_purged_file_does_not_live_on_as_a_base(store, writer):
    files = {f"t/{step}/w": weights(SIZE, step) for step in range(3)}
    for path, data in files.items():
        save(writer, {path: data})
    head = store.snapshot()
    traces = {piece.pack.hex() for path in files for piece in head.lookup(path).content.needs}
    store.forget(["t/0"], purge=True)
    del files["t/0/w"]
    assert contents(store.snapshot()) == files
    assert contents(store.snapshot(2)) == {"t/1/w": files["t/1/w"]}
    assert traces.isdisjoint(path.name for path in store.local_path.glob("packs/*"))
    assert store.verify(data=True).ok


@pytest.mark.parametrize("harm", ["missing", "wrong bytes"])
def test_damage_to_a_base_names_its_pack(store, writer, tmp_path, harm):
    save(writer, {"t/1/w": weights(SIZE, 0)})
    save(writer, {"t/2/w": weights(SIZE, 1)}, delete=["t/1"])
    name = extents_of(store.snapshot(), "t/2/w")[0].base.pack.hex()
    pack = store.local_path / "packs" / name
    pack.unlink() if harm == "missing" else pack.write_bytes(noise(pack.stat().st_size))
    assert name in store.verify(data=harm != "missing").damaged[2]
    with pytest.raises(DamageError, match=name):
        restore(store, tmp_path / "target")


def test_a_lost_base_is_replaced(store, writer):
    save(writer, {"t/1/w": weights(SIZE, 0)})
    save(writer, {"t/2/w": weights(SIZE, 1)}, delete=["t/1"])
    (store.local_path / "packs" / extents_of(store.snapshot(), "t/2/w")[0].base.pack.hex()).unlink()
    writer.look_for_lost_packs()
    save(writer, {"t/2/w": weights(SIZE, 1)})
    assert contents(store.snapshot()) == {"t/2/w": weights(SIZE, 1)}


@pytest.mark.parametrize("wrap", [safetensors, archive])
def test_fuzzed_headers_only_change_the_cuts(url, wrap):
    chance, counts = random.Random(0), set()
    data = wrap([bytes([number]) * 40 for number in range(3)])
    writer = Store(url, limits=replace(SMALL, chunk_size=32)).writer("a")
    for number in range(3000):
        source = Bytes(mutate(data, chance))
        counts.add(len(tensors_in(source, 32)))
        if number % 100 == 0:
            assert save(writer, {"t/w": source.data}).snapshot.open("t/w").read() == source.data
    assert {0, 3} <= counts


def test_a_header_past_the_limit_is_not_read():
    class Watched(Bytes):
        def read(self, offset, length):
            assert length <= LARGEST_HEADER
            return super().read(offset, length)

    assert tensors_in(Watched(safetensors([noise(100)], "x" * 1000)), 32)
    assert tensors_in(Watched(safetensors([noise(100)], "x" * LARGEST_HEADER)), 32) == []


def test_fuzzed_planes_are_damage_or_other_bytes():
    chance, data = random.Random(0), weights(2001 * 2)
    stored, outcomes = planes.encode(data, 4), set()
    for _ in range(1000):
        try:
            outcomes.add(len(b"".join(planes.decode(mutate(stored, chance), len(data), 4))))
        except DamageError:
            outcomes.add(None)
    assert outcomes == {None, len(data)}


@pytest.mark.parametrize(("link", "share_coded"), [(50e6, (1, 1)), (2e9, (0.001, 0.2))])
def test_auto_codes_while_the_link_is_the_limit(monkeypatch, link, share_coded):
    now, chunk, coded = [0.0], 8e6, 0
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tradeoff = Tradeoff(coders=1)
    for _ in range(1000):
        if pays := tradeoff.pays():
            now[0] += (seconds := chunk / 500e6)
            tradeoff.note(chunk / 3, seconds)
            coded += 1
        with tradeoff.sending(size := chunk * (2 / 3 if pays else 1)):
            now[0] += size / link
    assert share_coded[0] <= coded / 1000 <= share_coded[1]
    assert now[0] < 1.1 * 1000 * chunk / link
