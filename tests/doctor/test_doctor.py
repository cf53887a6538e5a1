import os
import socket
import sys
from types import SimpleNamespace

import fsspec
import pytest

from syncd import Store
from syncd.config.settings import Settings
from syncd.doctor import examine
from syncd.store.backends.local import LocalBackend
from tests.support.command import picture, syncd
from tests.support.node import write


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Examines a sound job with some changes, and gives all that is not ok as one text."""
    write(tmp_path / "root/a/metrics.jsonl", "{}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1 << 40))

    def faults(*command, root="root", **options):
        settings = Settings.of(root, {"to": "new/store", "state": "state", **options})
        found = [finding for finding in examine(settings, command) if finding.level != "ok"]
        assert all(finding.remedy for finding in found)
        return "\n".join(f"{f.level} {f.check}: {f.text}; {f.remedy}" for f in found)

    return faults


def test_a_sound_job_has_no_fault_and_nothing_is_left(faults, tmp_path):
    before = picture(tmp_path)
    assert faults(sys.executable, experiment="guess") == ""
    assert faults(sys.executable, root="made/by/run") == ""
    assert picture(tmp_path) == before


def test_a_store_in_use_is_left_as_it_is(faults, tmp_path):
    with Store("used") as store:
        store.writer("node", experiment="first")
    before = picture(tmp_path)
    assert faults(to="used") == ""
    assert "holds the experiment 'first', not 'second'" in faults(to="used", experiment="second")
    assert picture(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"root": "typo"}, "failed root"),
        ({"root": "root/a/metrics.jsonl"}, "is not a directory"),
        ({"state": "root/a/metrics.jsonl/x"}, "failed state"),
        ({"to": "root/a/metrics.jsonl/x"}, "failed store"),
        ({"to": "s4://bucket"}, "did you mean s3://"),
        ({"to": None}, "nowhere to sync to"),
        ({"track": "mlfow://x"}, "did you mean mlflow://"),
    ],
)
def test_wrong_settings(faults, options, fault):
    assert fault in faults(**options)


@pytest.mark.parametrize(
    ("command", "script", "mode", "fault"),
    [
        (["no-such-trainer"], "", 0o644, "not found on the PATH"),
        (["./train"], "#!/bin/sh\n", 0o644, "chmod +x"),
        (["train"], "#!/bin/sh\n", 0o755, "write ./train"),
        (["./train"], "#!/usr/bin/env no-such-python\n", 0o755, "needs 'no-such-python'"),
        (["./train"], "#!/bin/sh\r\n", 0o755, "Unix line endings"),
        ([sys.executable, "train.py"], "", 0o644, "train.py is not in"),
    ],
)
def test_commands_that_would_not_start(faults, tmp_path, command, script, mode, fault):
    (tmp_path / "train").write_bytes(script.encode())
    (tmp_path / "train").chmod(mode)
    assert fault in faults(*command)


@pytest.mark.parametrize(
    ("target", "stand_in", "fault"),
    [
        ("syncd.base.linux.has_writer", lambda _: None, "warning writers"),
        (
            "syncd.base.linux.network_filesystem",
            lambda _: "nfs4",
            "root is on a network filesystem",
        ),
        ("syncd.base.linux.network_filesystem", lambda _: "nfs4", "failed state"),
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=1 << 30), "warning space"),
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=1 << 20), "failed space"),
        ("os.access", lambda path, _: not os.path.isfile(path), "a/metrics.jsonl; run syncd as"),
        ("syncd.doctor.root.MOST_WATCHES", SimpleNamespace(read_text=lambda: "3"), "2 of 3"),
    ],
)
def test_machines_that_fall_short(faults, monkeypatch, target, stand_in, fault):
    monkeypatch.setattr(target, stand_in)
    assert fault in faults()


def test_a_store_that_overwrites_takes_one_writer(faults, monkeypatch):
    monkeypatch.setattr(LocalBackend, "create", lambda *given: LocalBackend.write(*given) or True)
    assert "one writer at a time" in faults()


def test_a_port_in_use(faults):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "failed listen" in faults(listen=taken.getsockname()[1])


@pytest.mark.slow
def test_a_bucket(faults, s3_url, s3_proxy):
    (only,) = faults(to=s3_url, experiment="guess").splitlines()
    assert "expires or archives" in only
    assert not fsspec.filesystem("s3", skip_instance_cache=True).find(s3_url)

    s3_proxy.fail(403, only=lambda request: request.method == "PUT")
    assert "failed store: cannot create" in faults(to=s3_url)
    s3_proxy.fail(403, only=lambda request: request.method in ("DELETE", "POST"))
    assert f"then delete {s3_url}/doctor-" in faults(to=s3_url)


@pytest.mark.slow
def test_a_tracker_is_asked_and_gets_no_run(faults, wandb_project):
    assert faults(track=wandb_project.url) == ""
    assert wandb_project.runs() == []


def test_the_command_exits_with_1_on_a_failure(tmp_path):
    result = syncd(
        "doctor", ".", "--to", "store", "--", "nope", "--lr", "1", cwd=tmp_path, expect=1
    )
    assert "nope was not found" in result.stdout
    assert "not ready: 1 failure" in result.stdout
