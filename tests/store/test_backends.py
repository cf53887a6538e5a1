"""One contract for every kind of store, and what each cloud's failures turn into."""

import base64
import errno
import hashlib
import os
import stat
import subprocess
import sys
import time
import uuid

import fsspec.config
import pytest

from syncd.base.parallel import run_all
from syncd.errors import StoreError
from syncd.store import Limits, Retention, Store, StoreRefusedError, restore
from syncd.store.backends import backend_for
from syncd.store.identity import store_time
from tests.store.helpers import contents, files_under, ids, noise, save
from tests.support.stores import BUCKET, point_at
from tests.support.waiting import free_port, wait_for

CLOUDS = [pytest.param(cloud, marks=pytest.mark.slow) for cloud in ("s3", "s3fs", "gcs", "azure")]
IMPATIENT = Limits(timeout=1, patience=0, first_patience=0)


@pytest.fixture
def s3fs_url(s3_url, monkeypatch):
    """S3 with an option that only s3fs knows."""
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": False})
    return s3_url


@pytest.fixture
def s3fs_proxy(s3fs_url, s3_proxy):
    return s3_proxy


@pytest.fixture(params=["local", "memory", *CLOUDS])
def anywhere(request, tmp_path):
    if request.param in ("local", "memory"):
        return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else tmp_path / "store"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def backend(anywhere):
    with Store(anywhere) as store:
        yield store._history.backend


@pytest.fixture(params=CLOUDS)
def cloud(request):
    return request.param


@pytest.fixture
def cloud_url(request, cloud):
    return request.getfixturevalue(f"{cloud}_url")


@pytest.fixture
def proxy(request, cloud):
    return request.getfixturevalue(f"{cloud}_proxy")


def test_objects_are_written_read_listed_and_deleted(backend):
    assert backend.list("packs") == []
    backend.write("packs/a", b"old")
    assert [(item.name, item.size) for item in backend.list("packs")] == [("a", 3)]
    backend.write("packs/a", b"0123456789")
    backend.write("packs/b", b"b")
    backend.write("packs-elsewhere/c", b"c")
    assert backend.read("packs/a") == b"0123456789"
    assert backend.read("packs/a", (2, 5)) == b"234"
    assert backend.read("packs/a", (8, 20)) == b"89"
    assert sorted((item.name, item.size) for item in backend.list("packs")) == [("a", 10), ("b", 1)]
    assert [item.name for item in backend.list("packs", after="a")] == ["b"]
    backend.delete("packs/a")
    backend.delete("packs/a")
    assert [item.name for item in backend.list("packs")] == ["b"]
    with pytest.raises(FileNotFoundError):
        backend.read("packs/a")
    assert abs(store_time(backend) - time.time()) < 300


def test_one_of_several_racing_creators_wins(backend, anywhere):
    threads = 1 if str(anywhere).startswith(("memory", "s3")) else 6  # these check, then write
    won = run_all(lambda n: backend.create("snapshots/1", b"%d" % n), range(6), threads)
    assert sum(won) == 1
    assert backend.read("snapshots/1") == b"%d" % won.index(True)


def test_the_life_of_a_store(anywhere, tmp_path):
    limits = Limits(chunk_size=64 * 1024)
    with Store(anywhere, limits=limits) as store, Store(anywhere, limits=limits) as second:
        assert store.experiment() is None
        assert store.snapshots() == []
        a, b = store.writer("a", experiment="sweep"), second.writer("b")
        assert a.takes_several_writers != str(anywhere).startswith("memory")
        assert b.experiment.name == "sweep"
        files = {"t/big": noise(65535) + b"\r" + noise(100_000, 1), "t/\udcff?x=1\\": b"odd\r"}
        save(a, files)
        save(b, {"u/secret": b"hunter2"}, "u")
        save(a, {"t/more": b""})
        store.pin(1)
        assert second.prune(Retention(keep=1)).removed == (2,)
        assert ids(store) == [1, 3]
        store.forget(["u"], purge=True)
        assert store.verify(data=True).ok
        restore(anywhere, tmp_path / "copy")
        assert files_under(tmp_path / "copy") == {**files, "t/more": b""}


def test_a_missing_bucket_is_an_error_and_is_not_created(cloud_url):
    with Store(cloud_url.replace(BUCKET, "absent")) as store:
        for call in (lambda: store.writer("a"), store.experiment, store.snapshots):
            with pytest.raises(StoreRefusedError, match="bucket does not exist; create it"):
                call()


def test_a_dead_endpoint_is_an_error(cloud, cloud_url, monkeypatch):
    point_at(monkeypatch, cloud.removesuffix("fs"), f"http://127.0.0.1:{free_port()}")
    with Store(cloud_url, limits=IMPATIENT) as store, pytest.raises(StoreError, match="endpoint"):
        store.experiment()


def test_refused_credentials_are_read_again_once_and_then_reported(cloud_url, proxy):
    with Store(cloud_url) as store:
        writer = store.writer("a")
        proxy.fail(403, count=1)
        assert save(writer, {"t/a": b"a"}).created
        proxy.fail(403)
        with pytest.raises(StoreRefusedError, match=r"access denied.*credentials"):
            Store(cloud_url).experiment()


@pytest.mark.parametrize("fault", [503, "reset", "lose reply"])
def test_a_commit_outlasts_a_fault_and_happens_once(cloud_url, proxy, fault):
    with Store(cloud_url) as store:
        writer = store.writer("a")
        proxy.fail(fault, 1, lambda r: r.size and ("snapshots" in r.path or "Match" in r.path))
        assert save(writer, {"t/a": b"a"}).created
        assert proxy.fault_count == 0
        assert ids(store) == [1]


def test_a_hung_request_times_out_and_the_store_recovers(cloud_url, proxy):
    with Store(cloud_url, limits=Limits(timeout=1, patience=120, first_patience=120)) as store:
        writer = store.writer("a")
        proxy.fail("hang", count=1)
        save(writer, {"t/a": b"a"})
        assert proxy.fault_count == 0
        assert contents(store.snapshot()) == {"t/a": b"a"}


@pytest.mark.parametrize(("options", "kind"), [({}, "Plain"), ({"requester_pays": True}, "S3")])
def test_no_option_of_s3fs_is_ignored(options, kind, monkeypatch):
    given = backend_for("s3://bucket/x", options, Limits())
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    for backend in (given, backend_for("s3://bucket/x", {}, Limits())):
        assert type(backend).__name__.startswith(kind)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["when_supported", "when_required"])
def test_s3_is_given_a_way_to_check_each_body(s3_url, s3_proxy, monkeypatch, setting):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    sent, forward = {}, s3_proxy.forward
    s3_proxy.forward = lambda *request: sent.update(request[2]) or forward(*request)
    with Store(s3_url) as store:
        store._history.backend.write("packs/a", b"123456789")
    if setting == "when_supported":
        assert base64.b64decode(sent["x-amz-checksum-crc32"]).hex() == "cbf43926"
    else:
        assert "x-amz-checksum-crc32" not in sent
        assert sent["X-Amz-Content-SHA256"] == hashlib.sha256(b"123456789").hexdigest()


@pytest.mark.slow
def test_a_large_body_is_offered_first_only_at_the_start_and_after_a_failure(s3_url, s3_proxy):
    with Store(s3_url) as store:
        for name in "abcd":
            s3_proxy.fail(500 if name == "c" else None, count=1)
            store._history.backend.write(f"packs/{name}", noise(2**20))
    offered = [(request.path[-1], request.asked_first) for request in s3_proxy.requests]
    assert offered == [("a", True), ("b", False), ("c", False), ("c", True), ("d", False)]


def test_a_chunk_of_low_priority_arrives(cloud_url):
    with Store(cloud_url, limits=Limits(chunk_size=512 * 1024)) as store:
        files = {"t/big": noise(1024 * 1024)}
        assert contents(save(store.writer("a"), files).snapshot) == files


@pytest.mark.slow
def test_requests_on_the_wire(s3_url, s3_proxy):
    with Store(s3_url) as store:
        writer = store.writer("a")
        s3_proxy.requests.clear()
        save(writer, {"t/a": b"a"})
        assert [request.method for request in s3_proxy.requests] == ["PUT", "GET", "PUT", "GET"]


@pytest.mark.slow
def test_a_hung_upload_does_not_block_exit(s3_url, s3_proxy):
    s3_proxy.fail("hang", only=lambda request: "packs" in request.path)
    program = """if True:
        import os, sys, threading, types
        from syncd.store import Limits, Store
        writer = Store(sys.argv[1], limits=Limits(timeout=9999)).writer("a")
        source = types.SimpleNamespace(size=2**24, read=lambda offset, size: os.urandom(size))
        threading.Thread(target=writer.upload, args=[source], daemon=True).start()
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", program, s3_url], stdin=subprocess.PIPE) as child:
        wait_for(lambda: any("packs" in request.path for request in s3_proxy.requests))
        child.stdin.close()
        assert child.wait(120) == 0


@pytest.mark.slow
def test_the_time_out_grows_until_a_chunk_gets_through_a_slow_line(s3_url, s3_proxy):
    with Store(
        s3_url, limits=Limits(timeout=0.5, slowest_rate=50_000, first_patience=120)
    ) as store:
        writer = store.writer("a")
        s3_proxy.latency = 2  # more than the 1.7 s that 60 kB may take at first
        store._history.backend.write("packs/slow", noise(60_000))
        s3_proxy.latency = 0
        assert sum("slow" in request.path for request in s3_proxy.requests) > 1
        assert save(writer, {"t/a": b"a"}).created


def test_a_local_object_is_durable_before_it_has_its_name(store, url, monkeypatch):
    backend, synced = store._history.backend, []
    backend.create("snapshots/1", b"")

    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (url / "snapshots/2").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    backend.create("snapshots/2", b"x")
    assert synced == [(False, False), (True, True)]


def test_a_full_disk_is_reported_and_leaves_nothing(writer, url, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        with pytest.raises(StoreError, match="No space left on device; free some space"):
            save(writer, {"t/a": b"a"})
    assert not [*url.glob("packs/*")]
    assert contents(save(writer, {"t/a": b"a"}).snapshot) == {"t/a": b"a"}
