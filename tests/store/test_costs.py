"""Requests and bytes are a bill, so their counts are part of the contract."""

import io
import os
import shutil

import pytest

from syncd.config.units import KIB, MIB
from syncd.store import Change, File, Limits, Store, restore
from syncd.store.cutting import chunks, extents_to_keep
from tests.store.helpers import (
    SMALL,
    Bytes,
    Spy,
    change_of,
    file_of,
    files_under,
    noise,
    save,
    spied,
)


@pytest.mark.slow
def test_5000_small_files(url, tmp_path):
    files = {f"t/{n}": os.urandom(4 * KIB) for n in range(5000)}
    store, spy = spied(url)
    save(store.writer("a"), files)
    assert len(spy.calls) <= 15
    store, spy = spied(url)
    restore(store, tmp_path / "copy")
    assert len(spy.calls) <= 10
    assert files_under(tmp_path / "copy") == files


@pytest.mark.slow
def test_1000_trials_with_100000_files(url):
    store, spy = spied(url)
    writer = store.writer("a")
    small = file_of(writer, b"small")
    log = bytearray(200 * MIB)
    log[:: 8 * MIB] = range(25)
    changes = [Change(f"t{t}", {f"t{t}/{n}": small for n in range(100)}) for t in range(1000)]
    writer.commit([*changes, change_of(writer, "t500", {"t500/log": log})])

    spy.calls.clear()
    log += b"one line\n"
    grown = file_of(writer, log, previous=writer.head.lookup("t500/log").content, append=True)
    writer.commit([Change("t500", {"t500/log": grown})])
    assert len(spy.calls) <= 4
    assert spy.sent <= 4 * KIB

    for round_ in range(30):
        spy.calls.clear()
        active = [f"t{(7 * n + 100 * round_) % 1000}" for n in range(100)]
        writer.commit([change_of(writer, t, {f"{t}/{round_}": os.urandom(99)}) for t in active])
        assert len(spy.calls) <= 5

    store, spy = spied(url)
    head = store.writer("a").head
    assert all(len(head.list(trial)) >= 100 for trial in head.trials())
    assert len(spy.calls) <= 40


@pytest.mark.slow
def test_a_log_grown_to_100_mb_over_1000_snapshots(url, tmp_path):
    store, spy = spied(url)
    writer = store.writer("a")
    log, content = bytearray(), None
    for _ in range(1000):
        log += os.urandom(100_000)  # the worst case: it does not compress
        content = writer.upload(Bytes(log), previous=content, append=True)
        writer.commit([Change("t", {"t/log": File(0o644, 0, content)})])
    assert spy.sent <= 3 * len(log)
    store, spy = spied(url)
    restore(store, tmp_path / "copy")
    assert len(spy.calls) <= 100
    assert (tmp_path / "copy/t/log").read_bytes() == log
    for directory in (url, tmp_path / "copy"):
        shutil.rmtree(directory)


def test_a_fifth_request_for_one_line_is_rare(url):
    store, spy = spied(url)
    writer, log, content, requests = store.writer("a"), bytearray(), None, []
    for step in range(520):
        spy.calls.clear()
        log += b"line %d\n" % step
        content = writer.upload(Bytes(log), previous=content, append=True)
        writer.commit([Change("t", {"t/log": File(0o644, 0, content)})])
        requests.append(len(spy.calls))
        assert spy.sent <= 128 * KIB
    assert sorted(requests)[-2:] == [4, 5]


@pytest.mark.parametrize(
    "pattern", [[80], [80] * 14 + [MIB], [80] * 5 + [5 * MIB], [9, 999, 99_999]]
)
def test_any_pattern_of_appends_keeps_extents_few(pattern):
    sizes, sent = [], 0
    for added in pattern * (1200 // len(pattern)):
        kept = extents_to_keep(sizes, added, 8 * MIB)
        sent += (again := sum(sizes[kept:]) + added)
        sizes[kept:] = chunks(again, 8 * MIB)
    assert len(sizes) <= 60 + sum(sizes) // (3 * MIB)
    assert sent <= 4 * sum(sizes)


def test_only_changed_chunks_are_sent(store, writer):
    weights = noise(100 * 4096)
    save(writer, {"t/1/w": weights})
    spy = Spy(store)
    writer.upload(Bytes(weights[:100_000] + noise(40_960, 1) + weights[140_960:]))
    assert spy.sent <= 11 * 4097


def test_the_same_weights_are_stored_once_by_several_writers(url):
    weights = noise(MIB)
    for trial in range(10):
        store, spy = spied(url, Limits(chunk_size=256 * KIB))
        filler = {f"t{trial}/{n}": b"" for n in range(200)}  # moves the weights into pages
        copies = {f"t{trial}/{name}": weights for name in ("base", "copy")}
        save(store.writer(f"w{trial}"), {**copies, **filler}, f"t{trial}")
        assert spy.sent < (1.1 if trial == 0 else 0.1) * MIB


def test_text_is_compressed(url):
    store, spy = spied(url)
    text = b"".join(b'{"step": %d, "loss": %f}\n' % (n, 1 / (n + 1)) for n in range(50_000))
    save(store.writer("a"), {"t/log": text})
    assert spy.sent < len(text) / 4


def test_unchanged_bytes_keep_their_version_and_cost_nothing(store, writer):
    first = file_of(writer, b"one\n")
    log = file_of(writer, b"one\ntwo\n", previous=first.content, append=True)
    writer.commit([Change("t", {"t/log": log})])
    spy = Spy(store)
    assert file_of(writer, b"one\ntwo\n", previous=log.content) == log
    assert file_of(writer, b"one\nTWO\n", previous=log.content).version != log.version
    assert log.content.is_prefix_of(Bytes(b"one\ntwo\nthree"))
    assert not log.content.is_prefix_of(Bytes(b"one\nTWO\nthree"))
    assert not log.content.is_prefix_of(Bytes(b"one\n"))
    assert spy.calls == []


def test_a_ranged_read_fetches_only_its_chunks(url, writer):
    data = noise(50 * 4096 + 7)
    save(writer, {"t/w": data})
    store = Store(url, limits=SMALL)
    snapshot, spy = store.snapshot(), Spy(store)
    with snapshot.open("t/w") as file:
        file.seek(-10, io.SEEK_END)
        assert file.read() == data[-10:]
        file.seek(4090)
        assert file.read(10) == data[4090:4100]
    assert len(spy.calls) == 4
    with pytest.raises(IsADirectoryError):
        snapshot.open("t")
    with pytest.raises(FileNotFoundError):
        snapshot.open("t/absent")


def test_sequential_reading_fetches_ahead_and_each_chunk_once(url, writer):
    data = noise(20 * 4096)
    save(writer, {"t/w": data})
    store = Store(url, limits=SMALL)
    snapshot, spy = store.snapshot(), Spy(store)
    with snapshot.open("t/w") as file:
        start = file.read(3 * 4096)
        assert len(spy.calls) > 3
        assert start + file.read() == data
    assert len(spy.calls) == 20
