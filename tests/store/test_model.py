"""Random commits, deltas, prunes and purges against a dictionary, with tiny pages that split."""

import random

import pytest

from syncd.base.paths import is_under
from syncd.store import Change, Rejection, Retention, Store, restore
from tests.store.helpers import (
    HOUR,
    SMALL,
    coding_writer,
    contents,
    file_of,
    files_under,
    ids,
    let_pass,
)
from tests.support.tensors import archive, weights

NAMES = ["a", "a.b", "a0", "\udcff", "\x01"]


def some_bytes(chance, step):
    if chance.random() < 0.4:
        return archive([weights(5000, step / 10)], "note" * chance.randrange(9))
    return random.Random(chance.randrange(9)).randbytes(chance.choice([0, 9, 900, 9000]))


@pytest.mark.parametrize("seed", range(6))
def test_the_store_agrees_with_a_dictionary(url, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("syncd.store.history._MOST_RECENT_ROWS", 12)
    monkeypatch.setattr("syncd.store.history._TRIM_EVERY", 7)
    monkeypatch.setattr("syncd.store.table._PAGE_SIZE", 300)
    monkeypatch.setattr("syncd.store.table._MOST_PACKS", 4)
    chance = random.Random(seed)
    store = Store(url, limits=SMALL)
    writers = [coding_writer(Store(url, limits=SMALL), tmp_path / name, name) for name in "xy"]
    files, known, past, deltas = {}, {}, {}, []

    def without(state, top):
        return {path: data for path, data in state.items() if not is_under(path, top)}

    def put(writer, path, data, append):
        entry = file_of(writer, data, previous=known.get(path), append=append, series="s")
        commit = writer.commit([Change("", {path: entry}, take_over=True, restored=True)])
        if commit.rejected == {0: Rejection.EXPIRED}:
            entry = file_of(writer, data, previous=entry.content)
            assert writer.commit([Change("", {path: entry}, take_over=True, restored=True)]).created
        known[path] = entry.content
        deltas.extend(extent for extent in entry.content.extents if extent.base)

    for step in range(120):
        writer = chance.choice(writers)
        path = "/".join(chance.choices(NAMES, k=chance.choice([1, 2, 2, 3, 3, 3, 3])))
        action = chance.choices(["put", "append", "delete", "prune", "purge"], [9, 6, 1, 2, 0.3])[0]
        if action in ("append", "purge") and files:
            path = chance.choice(sorted(files))
        if action in ("put", "append"):
            data = some_bytes(chance, step)
            append = action == "append" and path in files
            data = files[path] + data if append else data
            put(writer, path, data, append)
            files = {p: d for p, d in without(files, path).items() if not is_under(path, p)}
            files[path] = data
        elif action == "delete":
            writer.commit([Change("", delete=[path], take_over=True, restored=True)])
            files = without(files, path)
        elif action == "prune" and past:
            let_pass(store, 2 * HOUR)
            store.prune(Retention(keep=4))
        elif action == "purge" and files:
            first_clean = store.forget([path], purge=True).snapshot
            files = without(files, path)
            past = {n: without(state, path) for n, state in past.items()} | {first_clean: files}
        if ids(store):
            past[ids(store)[-1]] = dict(files)

    assert deltas
    fresh = Store(url)
    for info in fresh.snapshots():
        assert contents(fresh.snapshot(info.id)) == past[info.id]
        assert (info.files, info.size) == (
            len(past[info.id]),
            sum(map(len, past[info.id].values())),
        )
    assert fresh.verify(data=True).ok
    restore(fresh, tmp_path / "copy")
    assert files_under(tmp_path / "copy") == files
