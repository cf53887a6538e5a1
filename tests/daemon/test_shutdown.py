"""What a signal, or the end of the command, leads to under `watch` and under `run`."""

import contextlib
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from syncd import Daemon
from syncd.daemon import quiescence as quiescence
from tests.run import trainer
from tests.run.jobs import Job, descendants, is_alive, python, wait_for_line
from tests.support.command import in_background, syncd_in_background
from tests.support.nodes import write_rows
from tests.support.proxy import FaultProxy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ENDS_WELL = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
print("ready", flush=True)
signal.sigwait({signal.SIGTERM})
"""


@contextlib.contextmanager
def syncing(job, mode, *options):
    job.root.mkdir(exist_ok=True)
    if mode == "run":
        starting = job.running(*python(ENDS_WELL), options=options)
    else:
        starting = syncd_in_background("watch", job.root, *job.options, *options, log=job.new_log())
    with starting as process:
        wait_for_line(process, "ready" if mode == "run" else "found")
        yield process


@pytest.mark.parametrize("mode", ["watch", "run"])
def test_a_hung_store_and_tracker_keep_no_process(tmp_path, mode, s3_url, s3_proxy, mlflow_project):
    with FaultProxy(mlflow_project.server) as tracker:
        job = Job(tmp_path, "--track", mlflow_project.url_at(tracker.url), store=s3_url)
        with syncing(job, mode, "--grace", "4", "--interval", "0.2") as process:
            s3_proxy.fail("hang")
            tracker.fail("hang")
            trainer.save(job.root, 1)
            write_rows(job.root / "metrics.jsonl", [1, 2])
            below = descendants(process.process.pid)
            process.process.terminate()
            # Far beyond the grace, yet short of the time after which a request is given up.
            assert process.process.wait(25) == 1
            wait_for(lambda: not any(map(is_alive, below)), timeout=15)
    assert "not all is safe" in process.log


def test_what_came_while_a_pass_was_stuck_is_named_too(tmp_path, s3_url, s3_proxy):
    daemon = Daemon(tmp_path, to=s3_url, interval=0.1, settle=0)
    daemon.start()
    s3_proxy.fail("hang", only=lambda request: request.method == "PUT")
    before = len(s3_proxy.requests)
    (tmp_path / "first.txt").write_text("its commit hangs")
    wait_for(lambda: any(request.method == "PUT" for request in s3_proxy.requests[before:]))
    trainer.save(tmp_path, 1)
    left = {item.path for item in daemon.stop(grace=0.5).waiting}
    assert left == {"first.txt", "checkpoint-1"}


def test_what_was_left_is_named(tmp_path):
    job = Job(tmp_path)
    with syncing(job, "watch", "--grace", "300") as watch:
        trainer.save(job.root, 1)
        trainer.save(job.root, 2, files=trainer.FILES)
        assert watch.stop(signal.SIGINT) == 1
    left = [line.partition("not stored: ")[2] for line in watch.log.splitlines()]
    assert list(filter(None, left)) == ["checkpoint-2 has no trainer_state.json"]
    assert job.stored() == {"checkpoint-1"}


def test_a_sidecar_catches_what_its_trainer_saves_on_sigterm(tmp_path):
    job = Job(tmp_path)
    holding = {**os.environ, "HOLD_AT": "1"}
    with (
        syncing(job, "watch", "--grace", "300") as watch,
        in_background(*job.trainer("--save-on-term", "1"), log=job.new_log(), env=holding) as main,
    ):
        wait_for_line(main, "holding")
        main.process.terminate()
        assert watch.stop() == 0
    assert "checkpoint-2" in job.stored()


@pytest.mark.parametrize(
    ("busy", "seconds"), [("nothing", 5), ("saves at 3 s", 8), ("holds its log open", 20)]
)
def test_how_long_a_sidecar_waits(tmp_path, monkeypatch, busy, seconds):
    now = 0.0

    def sleep(pause):
        nonlocal now
        now += pause
        if busy == "saves at 3 s" and now >= 3 and not (root / "checkpoint-1").exists():
            trainer.save(root, 1)

    clock = SimpleNamespace(monotonic=lambda: now, sleep=sleep, time_ns=time.time_ns)
    monkeypatch.setattr(quiescence, "time", clock)
    root = tmp_path / "root"
    write_rows(root / "metrics.jsonl", [1])
    daemon = Daemon(root, to=tmp_path / "store", poll=True)
    with open(root / "metrics.jsonl", "a" if busy == "holds its log open" else "r"):
        daemon.wait_until_quiet(lambda: now >= 20)
    assert now == pytest.approx(seconds, abs=0.8)


def test_a_command_that_ignores_sigterm_is_killed_in_time_for_a_last_pass(tmp_path):
    job = Job(tmp_path)
    with job.running(
        "sh", "-c", "trap '' TERM; echo ready; exec sleep 600", options=["--grace", "2"]
    ) as run:
        wait_for_line(run, "ready")
        below = descendants(run.process.pid)
        assert run.stop() == 128 + signal.SIGKILL
        wait_for(lambda: not any(map(is_alive, below)))


def test_logs_and_the_newest_checkpoint_go_first(tmp_path, s3_url, s3_proxy):
    job = Job(tmp_path, store=s3_url)
    with syncing(job, "run", "--grace", "300") as run:
        s3_proxy.fail("hang", only=lambda request: request.size > 5_000_000)
        trainer.save(job.root, 1, size=8 << 20)
        trainer.save(job.root, 2, size=1_000_000)
        write_rows(job.root / "metrics.jsonl", [1, 2])
        run.process.terminate()
        wait_for(lambda: job.stored() == {"checkpoint-2", "metrics.jsonl"}, timeout=25)
        assert run.stop(signal.SIGINT) == 1


def test_a_final_model_slower_than_the_grace_arrives(tmp_path, s3_url, s3_proxy):
    job = Job(tmp_path, "--grace", "0.5", store=s3_url)
    s3_proxy.rate = 1_000_000
    job.run(
        sys.executable,
        "-c",
        f"import os; open('{job.root}/model.pt', 'wb').write(os.urandom(2_000_000))",
    )
    assert job.stored() == {"model.pt"}


def test_a_signal_ends_a_restore_that_hangs(tmp_path, s3_url, s3_proxy):
    s3_proxy.fail("hang")
    with Job(tmp_path, store=s3_url).running("echo", "training") as run:
        wait_for_line(run, f"waiting for {s3_url}")
        assert run.stop() == 128 + signal.SIGTERM
    assert "training" not in run.log
