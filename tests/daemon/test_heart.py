"""What real daemons and jobs tell the store, as `syncd status STORE` then shows it."""

import json
import os
import signal
import sys
import time

import pytest

from syncd import Daemon
from syncd.base.timing import Timings
from syncd.store.backends.local import LocalBackend
from tests.browsing.test_fleet import look, only
from tests.support.command import syncd, syncd_in_background
from tests.support.node import append
from tests.support.waiting import wait_for

EVERY = 0.2
ROW = '{"step": 1, "loss": 0.5}\n'
TRAINER = """
import pathlib, sys, time
pathlib.Path("root/t").mkdir(exist_ok=True)
pathlib.Path("root/t/metrics.jsonl").write_text('{"step": 1, "loss": 0.5}\\n')
time.sleep(600) if sys.argv[1] == "wait" else sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(tmp_path, store):
    daemons = []

    def start(root="root", every=EVERY, **options):
        (tmp_path / root / "t").mkdir(parents=True, exist_ok=True)
        options = {"to": store, "settle": 0, "timings": Timings(heartbeat=every), **options}
        daemons.append(Daemon(tmp_path / root, **options))
        daemons[-1].start()
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def requests(monkeypatch):
    """The verb and time of each that concerns heartbeats."""
    made = []

    def spy(verb, method):
        def call(self, name, *arguments):
            if name.startswith("heartbeats"):
                made.append((verb, time.monotonic()))
            return method(self, name, *arguments)

        return call

    for verb in ("read", "write", "list", "delete"):
        monkeypatch.setattr(LocalBackend, verb, spy(verb, getattr(LocalBackend, verb)))
    return made


def conditions(store):
    return {trial.name: trial.condition for trial in look(store).trials}


def test_a_running_job_spends_one_request_a_period(start, requests):
    start().begin_attempt("t")
    wait_for(lambda: len(requests) >= 5)
    verbs, times = zip(*requests[:5], strict=True)
    assert verbs == ("list", "write", "write", "write", "write")
    assert times[4] - times[1] >= 3 * EVERY


def test_an_idle_daemon_spends_none(start, tmp_path, requests):
    append(tmp_path / "root/t/metrics.jsonl", ROW)
    os.utime(tmp_path / "root/t/metrics.jsonl", (1e9, 1e9))
    daemon = start(every=0.01)
    assert daemon.flush().is_safe
    time.sleep(0.3)
    assert daemon.stop().is_safe
    assert requests == []


def test_a_sidecar_sees_a_trainer_hang_and_leave_and_then_rests(start, tmp_path, store, requests):
    daemon = start()
    with open(tmp_path / "root/t/metrics.jsonl", "a", buffering=1) as log:
        log.write(ROW)
        daemon.flush()
        wait_for(lambda: conditions(store) == {"t": "hung"})
    wait_for(lambda: conditions(store) == {"t": "unknown"})
    requests.clear()
    time.sleep(3 * EVERY)
    assert requests == []


def test_a_daemon_that_dies_falls_silent(start, tmp_path, store):
    append(tmp_path / "root/t/metrics.jsonl", ROW)
    (daemon := start()).begin_attempt("t")
    daemon.flush()
    wait_for(lambda: only(store).state == "running")
    daemon.close()
    wait_for(lambda: only(store).state == "silent")


def test_a_final_flush_finishes_a_trial_and_a_restart_remembers_it(start, tmp_path, store):
    daemon = start(every=300)
    append(tmp_path / "root/t/metrics.jsonl", ROW)
    daemon.flush(final=True)
    assert conditions(store) == {"t": "finished"}
    daemon.stop()
    assert only(store).at_risk.is_all
    daemon = start(every=300)
    append(tmp_path / "root/u/metrics.jsonl", ROW)
    daemon.stop(crashed=True)
    assert conditions(store) == {"t": "finished", "u": "failed"}


def test_the_trials_of_a_sweep_end_in_their_own_time(start, tmp_path, store):
    (daemon := start()).announce_job("running", time.time() - 1)
    for trial, state in (("a", "failed"), ("b", "running")):
        told = {"trial_id": trial, "name": trial, "state": state}
        append(tmp_path / f"root/{trial}/syncd-trial.json", json.dumps(told))
        append(tmp_path / f"root/{trial}/metrics.jsonl", ROW)
    daemon.flush()
    wait_for(lambda: conditions(store) == {"a": "failed", "b": "hung"})
    daemon.stop(crashed=True)  # as when `syncd run` is killed
    assert conditions(store) == {"a": "failed", "b": "paused"}


def test_what_the_last_pass_left_is_told(start, tmp_path, store):
    daemon = start()
    append(tmp_path / "root/t/metrics.jsonl", ROW)
    with open(tmp_path / "root/t/step_1.pt", "wb", buffering=0) as save:
        save.write(bytes(100))
        daemon.flush(0.1)
        daemon.announce("t", "finished")
        assert not daemon.stop(0.5).is_safe
    assert (only(store).at_risk.waiting_size, only(store).at_risk.is_all) == (100, False)


def test_a_job_that_moves_from_node_to_node_leaves_no_pile(start, tmp_path, store):
    for node in range(4):
        append(tmp_path / f"node{node}/t/metrics.jsonl", ROW * (node + 1))
        daemon = start(f"node{node}", trial="job")
        daemon.begin_attempt("")
        daemon.flush()
        daemon.announce("", "paused")
        daemon.stop()
        (left,) = (store / "heartbeats").iterdir()
        assert conditions(store) == {"job": "paused"}
        os.utime(left, (1e9, 1e9))


@pytest.mark.slow
@pytest.mark.parametrize(("end", "state"), [("0", "finished"), ("3", "failed"), ("wait", "paused")])
def test_a_job_tells_how_it_ended(tmp_path, store, end, state):
    command = ("run", "root", "--to", store, "--", sys.executable, "-c", TRAINER, end)
    with syncd_in_background(*command, log=tmp_path / "log", cwd=tmp_path) as job:
        if end == "wait":
            wait_for(lambda: any(store.glob("heartbeats/*")) and any(tmp_path.glob("root/t/*")))
            assert set(conditions(store).values()) == {"running"}
            job.stop(signal.SIGTERM)
        job.process.wait(60)
    result = syncd("status", store, "--json", expect=int(state == "failed"))
    (trial,) = json.loads(result.stdout)["trials"]
    assert (trial["name"], trial["state"], trial["step"]) == ("t", state, 1)
    assert trial["at_risk"]["is_all"]
