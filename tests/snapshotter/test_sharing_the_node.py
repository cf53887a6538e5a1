"""What a pass may take of the machine and of the store."""

import mmap
import os
import re
import shutil
import subprocess
import sys
import threading
import time

import pytest

from syncd.base import linux
from syncd.base.timing import Deadline
from syncd.capture.open_file import OpenFile
from syncd.config.units import KIB, MIB
from syncd.snapshotter import log_checks, plan
from syncd.snapshotter.uploads import Uploads
from syncd.store import Limits, Store
from syncd.store.backends.local import LocalBackend
from tests.store.helpers import Bytes, Spy, noise
from tests.support.command import syncd
from tests.support.node import append, write
from tests.support.waiting import installed, wait_for

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses calls that only Linux has")


def niceness():
    return os.getpriority(os.PRIO_PROCESS, 0)


def watch_calls(monkeypatch, owner, name, note):
    """The list gets `note(*arguments)` before each call, from the calling thread."""
    notes, original = [], getattr(owner, name)

    def watched(*arguments):
        notes.append(note(*arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return notes


@on_linux
def test_chunks_have_low_priority_until_time_is_short_and_leases_never(node, monkeypatch):
    node.sync()  # its start records the retention
    normal = niceness()
    low = min(normal + 10, 19)
    leases = watch_calls(monkeypatch, linux, "has_writer", lambda _: niceness())
    reads = watch_calls(monkeypatch, OpenFile, "read", lambda *_: niceness())
    sends = watch_calls(monkeypatch, LocalBackend, "write", lambda *_: niceness())
    for name in ("a.pt", "b.bin", "c.bin"):
        write(node / f"t/{name}", os.urandom(5 * MIB))
    assert node.sync() == {}
    assert ({*reads}, {*sends}) == ({low}, {low})

    reads.clear()
    node._daemon.hurry(1000)
    write(node / "t/d.pt", os.urandom(5 * MIB))
    assert node.sync() == {}
    assert ({*reads}, {*leases}) == ({normal}, {normal})


@on_linux
def test_the_page_cache_holds_what_it_held_before(node):
    path = write(node / "t/weights.bin", noise(24 * MIB))
    with open(path, "rb") as file:
        os.fsync(descriptor := file.fileno())

        def cached_mib(start):
            pages = linux._cached_pages(descriptor, start * MIB, 12 * MIB)
            return sum(pages) * mmap.PAGESIZE / MIB

        linux.drop_from_cache(descriptor, 12 * MIB)
        if cached_mib(12):
            pytest.skip("this filesystem lives in memory")
        assert node.sync() == {}
        assert (cached_mib(0), cached_mib(12)) == (12, 0)


def test_shards_go_side_by_side_but_never_more_than_the_concurrency(make_node, monkeypatch):
    node, original = make_node(concurrency=3), LocalBackend.write
    in_flight, most, together = set(), [], threading.Barrier(3, timeout=60)

    def write_pack(backend, name, data):
        in_flight.add(name)
        most.append(len(in_flight))
        if len(data) > MIB:
            together.wait()
        original(backend, name, data)
        in_flight.remove(name)

    monkeypatch.setattr(LocalBackend, "write", write_pack)
    for shard in range(6):
        write(node / f"t/checkpoint-1/shard-{shard}.bin", noise(4 * MIB, shard))
    write(node / "t/checkpoint-1/.syncd-complete", "")
    assert node.sync() == {}
    assert max(most) == 3


def test_no_moment_is_ahead_of_the_bandwidth(tmp_path):
    started, rate, starts = time.monotonic(), 8 * MIB, []
    with Store(tmp_path, limits=Limits(bandwidth=rate, chunk_size=256 * KIB)) as store:
        writer, spy = store.writer("a"), Spy(store)
        spy.after = lambda call: starts.append((time.monotonic() - started, call.size))
        writer.upload(Bytes(noise(4 * MIB)))
    sent = 0
    for moment, size in sorted(starts):
        assert (sent := sent + size) <= rate * moment
    assert sent >= 4 * MIB


def test_a_restore_keeps_to_the_bandwidth(node, tmp_path):
    write(node / "t/weights.bin", noise(2 * MIB))
    node.stop()
    refused = syncd("restore", node.store, tmp_path / "copy", "--memory", "10MB", expect=2)
    assert "give --memory" in refused.stderr
    started = time.monotonic()
    syncd("restore", node.store, tmp_path / "copy", "--bandwidth", "1MiB/s")
    assert time.monotonic() - started >= 2


@on_linux
@pytest.mark.slow
def test_memory_holds_also_while_the_store_fails(s3_url, s3_proxy, tmp_path):
    for number, size in enumerate([48 * MIB] + [3 * MIB] * 16):
        write(tmp_path / f"root/t/{number}.bin", noise(size, number))
    s3_proxy.fail(503, count=12, only=lambda request: request.size > MIB)
    command = [installed("syncd"), "watch", tmp_path / "root", "--to", s3_url, "--memory", "128MiB"]
    with subprocess.Popen(command) as daemon, Store(s3_url) as store:
        try:
            wait_for(lambda: s3_proxy.fault_count == 0, timeout=200)
            syncd("flush", tmp_path / "root")
            with open(f"/proc/{daemon.pid}/status") as status:
                peak = int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) * KIB
        finally:
            daemon.kill()
        assert len(store.snapshot().list("t")) == 17
    assert peak <= 128 * MIB


@pytest.mark.slow
def test_the_requests_of_a_whole_run_over_5000_small_files(s3_url, s3_proxy, make_node):
    node = make_node(s3_url)
    for number in range(5000):
        write(node / f"t/{number}.png", os.urandom(4 * KIB))
    syncd("watch", node.root, "--to", s3_url, "--state", node.state, "--once")
    assert len(s3_proxy.requests) <= 15
    assert sum(request.size for request in s3_proxy.requests) <= 1.02 * 5000 * 4 * KIB


def test_more_files_than_one_commit_takes_all_arrive(node, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_UNCOMMITTED", 100)
    files = {f"t/{number}.png": b"%d" % number for number in range(250)}
    for path, data in files.items():
        write(node / path, data)
    assert node.sync() == {}
    assert len(node.snapshots()) >= 3
    assert node.stored_files() == files


def test_a_busy_log_does_not_have_the_files_beside_it_compared(node, monkeypatch):
    files = {f"t/samples/{number}.png": b"x" for number in range(100)}
    files |= {"t/samples.txt": b"x", "t/samples0": b"x"}  # they sort just before and after
    for path, data in files.items():
        write(node / path, data)
    for _ in range(2):
        append(node / "t/metrics.jsonl", "{}\n")
        node.sync()
    compared = watch_calls(monkeypatch, plan, "fingerprint", lambda stamps: stamps)
    append(node / "t/metrics.jsonl", "{}\n")
    for path in ("t/samples.txt", "t/samples0"):
        (node / path).unlink()
        del files[path]
    node.sync()
    assert 0 < len(compared) < 10

    write(node / "t/samples/1.png", "changed")
    (node / "t/samples/2.png").unlink()
    del files["t/samples/2.png"]
    node.sync()
    changed = {"t/samples/1.png": b"changed", "t/metrics.jsonl": b"{}\n" * 3}
    assert node.stored_files() == files | changed


class LongLog:
    """A log of 40 extents, beside a daemon whose passes the test makes."""

    def __init__(self, node, monkeypatch):
        monkeypatch.setattr(log_checks, "_CHECKED_WHOLE", 4000)
        monkeypatch.setattr(log_checks, "_END_BYTES", 1)
        monkeypatch.setattr(Limits, "within", lambda _: Limits(chunk_size=1000))
        self.node, self.path = node, node / "t/out.log"
        append(self.path, b"".join(b"%09d\n" % number for number in range(4000)))
        node.sync()
        append(self.path, "first\n")
        self.reads = watch_calls(monkeypatch, OpenFile, "read", lambda _, offset, length: length)
        self.one_pass()

    def one_pass(self):
        """Returns the bytes that it read."""
        self.reads.clear()
        self.node._daemon._scanner.scan(full=True)
        assert self.node._daemon._snapshots.flush(Deadline(), is_thorough=False).is_over.wait(60)
        return sum(self.reads)

    def edit(self, offset):
        with open(self.path, "r+b") as file:
            file.seek(offset)
            file.write(b"edited")

    def is_stored(self):
        return self.node.stored_files()["t/out.log"] == self.path.read_bytes()


@pytest.fixture
def log(node, monkeypatch):
    return LongLog(node, monkeypatch)


def test_a_growing_log_is_not_read_whole_on_each_pass(log):
    for _ in range(3):
        append(log.path, "more\n")
        assert log.one_pass() < 7000
        assert log.is_stored()
    assert log.one_pass() > 40_000  # once, when it rests
    assert log.one_pass() == 0


@pytest.mark.parametrize("offset", [0, 40_000])
def test_an_edit_at_an_end_of_a_long_log_shows_at_once(log, offset):
    log.edit(offset)
    append(log.path, "more\n")
    log.one_pass()
    assert log.is_stored()


@pytest.mark.parametrize("then", ["it grows on", "it rests", "a flush"])
def test_an_edit_in_the_middle_of_a_long_log_is_found(log, then):
    log.edit(30_000)
    append(log.path, "more\n")
    log.one_pass()
    assert not log.is_stored()
    for _ in range(10 if then == "it grows on" else 1):
        if then != "it rests":
            append(log.path, "more\n")
        log.node.sync() if then == "a flush" else log.one_pass()
    assert log.is_stored()


@pytest.mark.parametrize("path", ["t/step_1/weights.bin", "t/samples.bin", "t/train.log"])
def test_a_file_that_grew_since_the_scan_needs_room_for_its_new_size(node, monkeypatch, path):
    usage, begin = shutil.disk_usage(node.root), Uploads.begin
    usage = usage._replace(total=10 * MIB, free=5 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    def grow_and_begin(uploads, task, *more):
        if path in task.item.stamps and (node / path).stat().st_size < MIB:
            write(node / path, b"a line\n" * MIB)
        return begin(uploads, task, *more)

    monkeypatch.setattr(Uploads, "begin", grow_and_begin)
    write(node / path, "a line\n")
    write(node / "t/step_1/.syncd-complete", "")
    assert "the store shares the trainer's disk" in " ".join(node.sync().values())
    assert path not in node.stored_files()
