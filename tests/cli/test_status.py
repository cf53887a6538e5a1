import json
import os
import signal

import pytest

from syncd.cli._status_view import render
from syncd.cli._terminal import width_of
from syncd.daemon.reporting.client import Heartbeat, StatusView
from syncd.daemon.reporting.report import REPORT_FILE, SafeCheckpoint, TrialReport
from syncd.metrics import RunStatus
from syncd.status import Waiting
from tests.support.command import syncd, syncd_in_background
from tests.support.node import write
from tests.support.waiting import wait_for

LINK = "http://tracker/runs/0123456789abcdef0123456789abcdef"


def outlook_of(*names):
    trials = [
        TrialReport(
            name=name,
            state="waiting",
            snapshot=3,
            snapshot_time=0,
            checkpoint=SafeCheckpoint(f"{name}/checkpoint-100", 100, 2),
            waiting=(Waiting(name, f"{name}/last.ckpt", "is open for writing"),),
            waiting_count=1,
            runs=(RunStatus("mlflow://x", LINK, pending=42),),
        )
        for name in names
    ]
    heartbeat = Heartbeat("running", 0, 1, "node")
    return StatusView(safe=False, daemon=heartbeat, root="/r", state_dir="/s", trials=tuple(trials))


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_every_width_shows_everything_and_only_links_overflow(width):
    lines = render(outlook_of("lr=0.1", "\u8a66\u884c"), width)
    text = " ".join(" ".join(lines).split())
    for fact in ("waiting", "(#3)", "checkpoint-100", "42", LINK, "last.ckpt is open for writing"):
        assert fact in text
    assert all(width_of(line) <= width for line in lines if line.strip() != LINK)


def test_the_live_view_fits_the_screen_and_keeps_the_verdict():
    lines = render(outlook_of(*map(str, range(100))), 200, 12)
    assert len(lines) <= 12
    assert lines[-1] == "not all is safe: 100 trials waiting"


@pytest.mark.parametrize("width", [None, 30])
def test_names_are_shown_as_text(width):
    text = "\n".join(render(outlook_of("\x1b[2J[red]\udcff\n"), width))
    assert r"\x1b[2J[red]\udcff\n" in text
    assert "\x1b" not in text


@pytest.mark.slow
def test_status_and_flush_through_the_life_of_a_daemon(tmp_path):
    root, state = tmp_path / "root", ("--state", tmp_path / "state")
    write(root / "a/metrics.jsonl", '{"loss": 1}\n')
    assert "not running" in syncd("status", root, *state, expect=1).stdout
    syncd("status", tmp_path / "typo", expect=2)

    def status():
        result = syncd("status", root, *state, "--json", expect=None)
        found = json.loads(result.stdout)
        assert result.returncode == (0 if found["safe"] else 1)
        return found["daemon"]["state"], found["safe"]

    options = ("--to", tmp_path / "store", "--interval", "1h", "--log-format", "json", *state)
    with syncd_in_background("watch", root, *options, log=tmp_path / "log") as daemon:
        wait_for((tmp_path / "state" / REPORT_FILE).exists)
        write(root / os.fsdecode(b"a/\xff.txt"))
        assert json.loads(syncd("flush", root, *state, "--json").stdout)["safe"]
        wait_for(lambda: status() == ("running", True))

        daemon.process.send_signal(signal.SIGSTOP)
        os.waitpid(daemon.process.pid, os.WUNTRACED)
        for name in ("lock", REPORT_FILE):
            os.utime(tmp_path / "state" / name, (1, 1))
        assert status() == ("stuck", False)
        assert "not all is safe" in syncd("flush", root, *state, "--timeout", "0s", expect=1).stdout

        daemon.stop(signal.SIGKILL)
        assert status() == ("dead", False)
        assert "died" in syncd("flush", root, *state, expect=1).stdout
    assert any("snapshot 1" in json.loads(line)["message"] for line in daemon.log.splitlines())


@pytest.mark.slow
def test_status_links_to_the_run(tmp_path, mlflow_project):
    write(tmp_path / "root/a/metrics.jsonl", '{"step": 1, "loss": 1}\n')
    syncd("watch", tmp_path / "root", "--once", "--settle", "0", "--track", mlflow_project.url)
    assert mlflow_project.run().id in syncd("status", tmp_path / "root").stdout
