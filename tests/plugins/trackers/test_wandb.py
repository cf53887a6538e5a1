import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import closing
from functools import partial

import psutil
import pytest

from syncd.base.timing import Timings
from syncd.errors import TrackerError
from syncd.metrics import Claim, Experiment, Row, check_tracker, run_key, trainer_environment
from syncd.metrics.trackers import create_trackers
from syncd_wandb import supervisor
from syncd_wandb.wire import Project
from tests.support.nodes import EXPERIMENT, keep_lines, write_rows
from tests.support.trackers import POST_INTERVAL
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def worker():
    children = psutil.Process().children()
    (only,) = (child for child in children if "syncd_wandb.worker" in child.cmdline())
    return only


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_workers_with(monkeypatch, **limits):
    script = f"import syncd_wandb.worker as w; vars(w).update({limits}); w.main()"
    start = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda given, **how: start([given[0], "-c", script], **how)
    )


def test_a_run_describes_the_trial_and_not_the_daemon(wandb_project, node, log, monkeypatch):
    for name in ("RUN_ID", "NAME", "SWEEP_ID", "SERVICE"):
        monkeypatch.setenv(f"WANDB_{name}", "the-trainers")
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb_project.control(stopped=True)
    log.write_text('{"training_iteration": 7, "loss": 1}\n')
    log.with_name("config.json").write_text('{"run_name": "big", "tags": ["x"]}')
    with node(f"{wandb_project.url}&group=g&job_type=train&tags=y,z&notes=a%20b") as first:
        first.announce("a", "finished")
        assert first.sync()
        assert not list(first._directory.glob("wandb-*/run-*"))
        processes = [worker(), *worker().children()]
    wait_for(lambda: all(map(has_ended, processes)))

    run = wandb_project.run().raw
    labels = [run[label] for label in ("name", "group", "job_type", "tags", "notes", "state")]
    assert labels == ["big", "g", "train", ["y", "z", "x"], "a b", "finished"]
    every_key, axis = sorted(run["internal"]["m"], key=lambda metric: "1" in metric)
    assert (every_key["2"], axis["1"]) == ("*", "training_iteration")
    assert run["summary"]["loss"] == 1
    assert (run["host"], run["program"], run["events"], run["console"]) == (None, "syncd", 0, 0)
    assert set(run["files"]) <= {"config.yaml", "wandb-summary.json"}
    assert f'"{socket.gethostname()}"' not in json.dumps(run)


def test_a_failed_worker_is_replaced(wandb_project, node, log, monkeypatch):
    points = write_rows(log, range(3))
    with node(wandb_project.url) as first:
        assert first.sync()
        for fault in ("worker dies", "worker hangs", "core dies"):
            failed = worker()
            if fault == "worker hangs":
                monkeypatch.setattr(supervisor, "HUNG_AFTER", 1)
                failed.suspend()
            else:
                (failed if fault == "worker dies" else failed.children()[0]).kill()
            points += write_rows(log, range(len(points), len(points) + 3))
            first.scan()
            first.drain(partial(has_ended, failed))
            monkeypatch.setattr(supervisor, "HUNG_AFTER", 120)
            assert first.sync()
            assert has_ended(failed), fault
            assert wandb_project.series("loss") == points, fault


def test_uploads_that_end_in_silence_are_noticed(wandb_project, node, log):
    wandb_project.control(stream_status=403)
    points = write_rows(log, range(3))
    with node(wandb_project.url, timings=Timings(rows_stalled=5)) as first:
        first.scan()
        assert not first.drain(lambda: "does not show rows" in str(first.problems()))
        wandb_project.control(stream_status=200, lose_acks=1)
        assert first.sync()
    assert wandb_project.series("loss") == points


def test_stale_reads_lead_to_no_overwriting(wandb_project, quick_handover, log):
    points = write_rows(log, range(5))
    with quick_handover(wandb_project.url) as first:
        assert first.sync()
    wandb_project.control(read_lag=2.5)
    keep_lines(log, 2)
    points += write_rows(log, range(2, 4), loss=9)
    with quick_handover(wandb_project.url, name="second") as second:
        assert second.sync()
    assert wandb_project.series("loss") == points


def test_rows_that_history_hides_are_not_sent_again(wandb_project, quick_handover, log):
    wandb_project.control(read_lag=3600, count_lags=False)
    points = write_rows(log, range(10))
    with quick_handover(wandb_project.url) as first:
        assert first.sync()

    wandb_project.control(read_lag=0, samples=False, hide=[3], hide_once=[5, 6, 9])
    points += write_rows(log, [10])
    timings = Timings(lease=0.2, rows_stalled=0.1, confirm=0.2)
    with quick_handover(wandb_project.url, name="second", timings=timings) as second:
        second.scan()
        wait_for(lambda: "counts 7 more than it shows" in str(second.problems()))
        assert wandb_project.series("loss") == points[:10]
    wandb_project.control(hide=[], hide_once=[3, 5, 6, 9])
    with quick_handover(wandb_project.url, name="second") as restarted:
        assert restarted.sync()
    assert wandb_project.series("loss") == points
    pages = {what for _, what in wandb_project.requests() if what.endswith("HistoryPage")}
    assert pages == {"query SampledHistoryPage"}  # the other kind downloads the whole history


def test_a_pause_that_the_server_asks_for_is_kept(wandb_project, node, log):
    wandb_project.control(graphql_per_minute=7, window=3)  # it strikes while the SDK opens the run
    points = write_rows(log, range(3))
    with node(wandb_project.url) as first:
        first.scan()
        wait_for(lambda: "asks for a pause" in str(first.problems()))
        before, seen = worker(), wandb_project.requests()
        wandb_project.control(graphql_per_minute=0)
        assert first.sync()
        assert worker() == before
    reset = seen[0][0] + 3
    assert wandb_project.requests()[len(seen)][0] >= reset
    assert wandb_project.series("loss") == points


def test_the_trouble_of_one_run_touches_no_other(wandb_project, node, log):
    other = log.parents[1] / "b" / log.name
    points, _ = write_rows(log, range(3)), write_rows(other, range(3))
    with node(wandb_project.url, timings=Timings(rows_stalled=2.5)) as first:
        assert first.sync()
        before, deleted = worker(), wandb_project.runs()[1]
        wandb_project.control(refused=["a"])
        wandb_project.delete(deleted)
        points += write_rows(log, [3])
        first.scan()
        assert not first.drain(lambda: "does not show rows" in str(first.problems()))
        wandb_project.control(refused=[])
        assert first.sync()
        assert worker() == before
    a, b = wandb_project.runs()
    assert (a.series("loss"), b.series("loss")) == (points, points[:3])


def test_an_abandoned_run_writes_nothing_more(wandb_project, tmp_path):
    def posts():
        return sum(what == f"post {dropped.id}" for _, what in wandb_project.requests())

    wandb_project.control(refused=["a", "b"])
    with closing(create_trackers([wandb_project.url], tmp_path)[0]) as tracker:
        dropped, kept = (tracker.open(name, name) for name in "ab")
        for run in (dropped, kept):
            run.inspect()
            run.send([Row(1, 0, 1, 0, "step", 1.7e9, True, {"loss": 1})])
        wait_for(posts)
        dropped.abandon()
        wandb_project.control(refused=[])
        wait_for(lambda: wandb_project.runs()[1].rows)  # its retries began later
    assert wandb_project.runs()[0].rows == []


def test_each_query_is_counted(wandb_project, node, log):
    write_rows(log, range(20))
    with node(wandb_project.url) as first:
        first.note_checkpoint("a", "last.ckpt", "syncd://a/last.ckpt::store", 19)
        assert first.sync()
        first.announce("a", "finished")
        assert first.sync()
        counted = first._trackers[0].queries
    made = sum("query" in what for _, what in wandb_project.requests())
    assert made <= counted <= 1.6 * made  # the stand-in lists no query that names no project


def test_a_survey_shows_what_each_run_would(wandb_project, tmp_path):
    with closing(create_trackers([wandb_project.url], tmp_path)[0]) as tracker:
        runs = [tracker.open(name, name) for name in "abc"]
        runs[0].claim(Claim(1, "first"))
        wandb_project.delete(wandb_project.runs()[2])
        before = len(wandb_project.requests())
        tracker.survey([run.id for run in runs])
        recalled = [run.recall() for run in runs]
        assert len(wandb_project.requests()) == before + 1
        assert recalled == [runs[0].inspect(), runs[1].inspect(), None]
        assert recalled[0].claim == Claim(1, "first")


def test_a_run_posts_every_five_seconds_unless_told(monkeypatch, tmp_path):
    for given, seconds in [("", "5"), ("2", "2"), ("60", "10"), ("soon", "5")]:
        monkeypatch.setenv(POST_INTERVAL, given)
        assert supervisor._environment(tmp_path, None)[POST_INTERVAL] == seconds


def test_a_row_too_large_for_the_sdk_is_set_aside(wandb_project, node, log, monkeypatch):
    points = write_rows(log, [1])
    write_rows(log, [2], **{f"text{index}": "é" * 900 for index in range(1800)})
    points += write_rows(log, [3])
    with node(wandb_project.url) as first:
        assert not first.sync()
        assert "refused 1 row, last at step 2" in first.problems()[0]
    assert wandb_project.series("loss") == points


def test_rows_follow_those_that_a_trainer_logged_itself(wandb_project, node, log, tmp_path):
    variables = trainer_environment([wandb_project.url], run_key(EXPERIMENT, "a"), "a")
    script = "import wandb; run = wandb.init(settings={'x_disable_stats': True}); run.log({'x': 1})"
    environment = os.environ | variables
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    points = write_rows(log, range(3))
    with node(wandb_project.url) as first:
        assert first.sync()
    assert (wandb_project.series("x"), wandb_project.series("loss")) == ([(None, 1)], points)


def test_an_idle_run_is_closed_and_goes_on_later(wandb_project, node, log, monkeypatch, tmp_path):
    start_workers_with(monkeypatch, _IDLE_SECONDS=0.5, _HOUSEKEEPING_SECONDS=0.5)
    points = write_rows(log, range(3))
    with node(wandb_project.url) as first:
        assert first.sync()
        wait_for(lambda: not list(tmp_path.glob("state-first/metrics/wandb-*/run-*")))
        points += write_rows(log, range(3, 6))
        assert first.sync()
    run = wandb_project.run()
    assert (run.series("loss"), run.state, run.raw["overwritten"]) == (points, "running", 0)


def test_a_worker_that_has_grown_ends_itself(wandb_project, monkeypatch, tmp_path):
    start_workers_with(monkeypatch, _MOST_MEMORY=2**20, _HOUSEKEEPING_SECONDS=0.1)
    grown = supervisor.Worker(Project("tester", "project"), tmp_path / "wandb", None)
    wait_for(lambda: not grown.alive)
    with pytest.raises(TrackerError, match="it grew too large"):
        grown.call(None, "check")


def test_a_missing_key_is_named_and_not_asked_for(wandb_project, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(TrackerError, match="set WANDB_API_KEY"):
        check_tracker(wandb_project.url)


@pytest.mark.skipif(
    not os.getenv("SYNCD_TEST_WANDB"), reason="set SYNCD_TEST_WANDB=ENTITY/PROJECT to use a server"
)
def test_on_a_real_server(node, log):
    import wandb

    project, experiment = os.environ["SYNCD_TEST_WANDB"], Experiment(uuid.uuid4().hex, "test")
    points = write_rows(log, range(1, 101))
    with node(f"wandb://{project}", experiment=lambda: experiment) as first:
        assert first.sync()
    keep_lines(log, 60)
    points += write_rows(log, range(61, 121), loss=0.25)
    with node(f"wandb://{project}", experiment=lambda: experiment, name="second") as second:
        second.note_checkpoint("a", "last.ckpt", "syncd://a/last.ckpt::s3://bucket/exp", 120)
        second.announce("a", "finished")
        assert second.sync()

    run = wandb.Api().run(f"{project}/{run_key(experiment, 'a')}")
    assert [(row["step"], row["loss"]) for row in run.scan_history()] == points
    assert run.state == "finished"
