import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from syncd import DaemonProcess, SyncdError
from syncd.base.timing import Timings
from syncd.errors import UsageError
from tests.run import trainer
from tests.run.jobs import daemon_of, is_alive, python, wait_for_line
from tests.support.command import in_background
from tests.support.nodes import write_rows
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def daemon_for(job, **options):
    job.root.mkdir(exist_ok=True)
    return DaemonProcess(job.root, to=job.store, state=job.state, settle=0.1, **options)


def test_it_is_light_to_import():
    heavy = "{'fsspec', 'watchdog', 'typer', 'syncd.store', 'syncd.metrics'}"
    code = f"import sys; from syncd import DaemonProcess; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_the_child_refuses_is_raised_by_start(tmp_path):
    daemon = DaemonProcess(tmp_path / "absent", to=tmp_path / "store")
    with pytest.raises(UsageError, match="does not exist"):
        daemon.start()
    assert daemon.stop().problems == ("the daemon is not running",)


def test_a_child_that_cannot_live_is_given_up(job, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(SyncdError, match="cannot start: it ended with the code 1"):
        daemon_for(job).start()


def test_a_new_child_hears_the_state_again_but_no_attempt_twice(job, mlflow_project):
    log = job.root / "a/metrics.jsonl"
    write_rows(log, [1])
    with daemon_for(job, track=mlflow_project.url) as daemon:
        assert mlflow_project.name.encode() not in Path(f"/proc/{daemon.pid}/cmdline").read_bytes()
        assert os.getsid(daemon.pid) != os.getsid(0)
        daemon.begin_attempt("a")
        daemon.wait_for_attempts(180)
        write_rows(log, [2])
        assert daemon.flush().is_safe

        os.kill(daemon.pid, signal.SIGSTOP)
        write_rows(log, [3])
        daemon.announce(job.root / "a", "paused")
        os.kill(daemon.pid, signal.SIGKILL)
        assert daemon.stop().is_safe
    run = mlflow_project.run()
    assert [(row["step"], row["attempt"]) for row in run.rows] == [(1, 1), (2, 2), (3, 2)]
    assert run.state == "paused"


def test_a_hung_child_blocks_no_order_and_is_replaced(job):
    with daemon_for(job, interval=3600, timings=Timings(missed_heartbeats=8)) as daemon:
        os.kill(hung := daemon.pid, signal.SIGSTOP)
        for _ in range(5000):  # more than a pipe holds
            daemon.request_pass()
        assert daemon.flush(0).problems == ("the daemon did not answer in time",)
        wait_for(lambda: not is_alive(hung))
        assert daemon.flush().is_safe

        (job.root / "early.txt").write_text("long before the interval is over")
        daemon.request_pass()
        wait_for(lambda: "early.txt" in job.stored())
        os.kill(last := daemon.pid, signal.SIGSTOP)
        assert not daemon.stop(grace=0.5).is_safe
    wait_for(lambda: not is_alive(last))


def test_what_was_left_is_named_though_the_last_word_never_comes(job):
    checkpoint = trainer.save(job.root, 1, files=trainer.FILES)
    with open(checkpoint / trainer.MARKER, "w"), daemon_for(job) as daemon:
        daemon.hurry(600)
        wait_for(lambda: (status := daemon._progress.status) and status.waiting)
        os.kill(daemon.pid, signal.SIGSTOP)
        status = daemon.stop(grace=0.1)
    assert status.problems == ("the daemon did not answer in time",)
    assert [item.path for item in status.waiting] == ["checkpoint-1"]


def test_a_killed_supervisor_gets_a_last_pass_and_its_successor_waits(job, s3_url, s3_proxy):
    job.store = s3_url
    job.root.mkdir()
    driver = f"""
import os, time, syncd
syncd.DaemonProcess({str(job.root)!r}, to={s3_url!r}, state={str(job.state)!r},
                    interval=3600, grace=600).start()
if os.fork():  # the fork keeps the pipe open
    print("started", flush=True)
time.sleep(600)
"""
    with in_background(*python(driver), log=job.new_log()) as supervisor:
        wait_for_line(supervisor, "started")
        orphan = daemon_of(supervisor.process.pid)
        s3_proxy.fail("hang")
        (job.root / "last.txt").write_text("written just before the end")
        supervisor.stop(signal.SIGKILL)
        wait_for(lambda: "the supervisor is gone" in supervisor.log)

        with job.running("true") as successor:
            wait_for_line(successor, "waiting for the syncd before this one")
            s3_proxy.fail(None)
            assert successor.process.wait(180) == 0, successor.log
        assert not is_alive(orphan)
        assert "all is safe" in supervisor.log
    assert "last.txt" in job.stored()
