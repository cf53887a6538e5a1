import http.client
import random
import socket
import threading
from contextlib import closing

import pytest

from syncd.base.timing import Timings
from syncd.daemon.reporting import health as health
from syncd.daemon.reporting.client import StatusClient
from syncd.errors import StoreError, UsageError
from syncd.store.backends.local import LocalBackend
from tests.support.node import append, write
from tests.support.waiting import free_port, wait_for


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def samples(port):
    lines = get(port, "/metrics")[1].splitlines()
    return {k: float(v) for k, v in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    """Gives the notices that have come since it was last called."""
    monkeypatch.chdir(tmp_path)  # a socket's path has to be short
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    monkeypatch.setenv("WATCHDOG_USEC", "300000")
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind("notify")
        server.setblocking(False)

        def notices():
            found = []
            while True:
                try:
                    found.append(server.recv(4096).decode())
                except BlockingIOError:
                    return found

        yield notices


def test_metrics_follow_the_daemon(root, start):
    start(listen=(port := free_port()))
    assert StatusClient(root, None).flush().is_safe
    assert [get(port, p)[0] for p in ("/healthz", "/livez", "/readyz", "/")] == [200, 200, 200, 404]
    wait_for(lambda: samples(port)["syncd_last_snapshot_timestamp_seconds"])
    assert samples(port)["syncd_safe"] == samples(port)['syncd_trials{state="safe"}'] == 1

    write(root / "a/notes.txt", "12345")
    wait_for(lambda: samples(port)["syncd_waiting_bytes"] == 5)
    assert (samples(port)["syncd_safe"], samples(port)["syncd_healthy"]) == (0, 1)


def test_a_port_in_use_is_refused_before_the_store_is_made(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match=rf"127.0.0.1:{port}.*another port"):
            start(listen=port)
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_a_hung_upload_turns_health_red_though_logs_arrive(root, start, monkeypatch):
    healed, write_object = threading.Event(), LocalBackend.write

    def hang_on_chunks(self, name, data):
        if len(data) > 1 << 20:
            healed.wait()
        write_object(self, name, data)

    monkeypatch.setattr(LocalBackend, "write", hang_on_chunks)
    (root / "a/data.bin").write_bytes(random.Random(0).randbytes(9 << 20))
    start(listen=(port := free_port()), interval=0.2, timings=Timings(least_stall=1))

    def health_under_a_trainer():
        append(root / "a/metrics.jsonl", '{"step": 2}\n')
        return get(port, "/healthz")

    try:
        wait_for(lambda: "the upload of a/data.bin is stuck" in health_under_a_trainer()[1])
        assert get(port, "/healthz")[0] == 503
        assert get(port, "/livez")[0] == 200
        assert "--timeout" in StatusClient(root, None).flush(timeout=0.3).problems[0]
    finally:
        healed.set()
    wait_for(lambda: get(port, "/healthz")[0] == 200)


@pytest.mark.slow
def test_the_watchdog_is_fed_while_the_store_is_down(start, systemd, monkeypatch):
    def down(*_, **__):
        raise StoreError("the store is down")

    monkeypatch.setattr("syncd.store.Store.writer", down)
    start(listen=(port := free_port()), interval=0.1, timings=Timings(stuck=0.5))
    assert "READY=1" in systemd()
    beats = []
    wait_for(lambda: beats.extend(systemd()) or beats.count("WATCHDOG=1") > 25)
    assert get(port, "/healthz")[0] == get(port, "/readyz")[0] == 503
    wait_for(lambda: get(port, "/livez")[0] == 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hung", ["syncd.capture.root.Root.stamp", "syncd.snapshotter.commit.Committer.commit"]
)
def test_the_watchdog_starves_while_the_daemon_is_stuck(root, start, systemd, monkeypatch, hung):
    start(listen=(port := free_port()), interval=0.1, timings=Timings(stuck=0.5))
    wait_for(lambda: "WATCHDOG=1" in systemd())
    healed = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(hung, lambda *_: healed.wait() and [])
        try:
            wait_for(lambda: get(port, "/livez")[0] == 503)
            wait_for(
                lambda: StatusClient(root, None, Timings(silent=2.5)).listen()[0].state == "stuck"
            )
            wait_for(lambda: not systemd() and _no_notice_comes(systemd))
        finally:
            patch.undo()
            healed.set()
    wait_for(lambda: "WATCHDOG=1" in systemd())


def _no_notice_comes(systemd):
    threading.Event().wait(0.5)  # five periods of the watchdog's notices
    return not systemd()
