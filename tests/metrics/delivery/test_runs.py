"""A run's state, its attempts and its sender."""

import math
import shutil

import pytest

from syncd.capture.trial import Trial
from syncd.errors import UsageError
from syncd.metrics import MetricsPipeline, run_key
from syncd.metrics.readers import Catalog
from tests.support.memory_tracker import MemoryTracker
from tests.support.nodes import EXPERIMENT, trial_at, write_rows
from tests.support.waiting import wait_for

WRITES = {"claim", "send", "update", "note"}


def test_a_run_ends_after_its_rows_and_only_when_told(node, memory, log):
    write_rows(log, range(3))
    with node(memory) as first:
        assert first.sync()
        assert memory.run.details.state == "running"
        write_rows(log, range(3, 1500))
        first.announce("a", "finished")
        assert first.drain(lambda: False)
    assert memory.run.rows_at_end == 1500


@pytest.mark.parametrize("second", ["first", "second"], ids=["same state", "no state"])
def test_an_ended_run_is_left_alone_until_it_has_new_rows(node, memory, log, second):
    write_rows(log, range(3))
    with node(memory) as first:
        first.announce("a", "finished")
        assert first.sync()
    memory.requests.clear()
    with node(memory, name=second) as later:
        assert later.sync()
        assert WRITES.isdisjoint(memory.requests)
        write_rows(log, [3])
        assert later.sync()
    assert memory.run.details.state == "running"


def test_a_command_that_fails_before_its_first_row_still_has_a_run(node, memory, log):
    with node(memory, single_run=True) as first:
        first.observe(Trial("job-7", log.parent, {}, named=True))
        first.announce("job-7", "failed")
        assert first.drain(lambda: False)
    assert (memory.run.details.name, memory.run.details.state) == ("job-7", "failed")


def test_a_restart_is_an_attempt_even_if_the_steps_go_on(node, memory, log):
    with node(memory) as first:
        for steps in ([1, 2], [3, 4]):
            first.scan()
            first.begin_attempt("a")
            wait_for(lambda: first.has_heard("a"))
            write_rows(log, steps)
        assert first.sync()
        assert (first.run_status().first_step, first.run_status().last_step) == (3, 4)
    assert memory.run.attempts() == [1, 1, 2, 2]


def test_a_state_that_is_taken_back_while_on_its_way_does_not_stick(node, log):
    memory, on_their_way = MemoryTracker(lag=0.01), []
    write_rows(log, [0])
    with node(memory) as first:
        assert first.sync()
        memory.run.update = on_their_way.append
        first.announce("a", "paused")
        wait_for(lambda: on_their_way)
        first.announce("a", "running")
        assert first.sync()
    assert [details.state for details in on_their_way] == ["paused", "running"]


def test_a_busy_trial_causes_no_requests_for_an_idle_one(node, memory, log):
    write_rows(log, range(3))
    busy = log.parents[1] / "b/metrics.jsonl"
    with node(memory, timings={"idle_run_check": math.inf}) as first:
        assert first.sync()
        idle = memory.run
        idle.inspect = idle.read_back = idle.update = None
        for step in range(5):
            write_rows(busy, [step])
            first.scan()
            wait_for(lambda: (b := first.run_status("b")) and b.delivered > step)  # noqa: B023
        assert first.run_status().error is None
    assert memory.requests.count("open") == 2


def test_a_displaced_node_stops_says_so_and_gains_nothing_by_restarting(
    node, memory, log, tmp_path, caplog
):
    points = write_rows(log, range(3))
    moved = shutil.copytree(log.parents[1], tmp_path / "moved")
    with node(memory) as old, node(memory, name="second", root=moved) as new:
        assert old.sync()
        points += write_rows(moved / "a/metrics.jsonl", range(3, 6), loss=9)
        assert new.sync()
        write_rows(log, range(3, 9))
        assert not old.sync()
        assert old.run_status().displaced
        assert old.problems()[0].endswith("lacks 6 rows: another node sends to it now")
    assert caplog.text.count("another node now sends") == 1

    with node(memory) as restarted:
        assert not restarted.sync()
        assert memory.series() == points
        restarted.begin_attempt("a")
        assert restarted.sync()
    assert len(memory.series()) == 12


def test_a_node_that_is_given_the_trial_again_raises_no_alarm(node, memory, log, caplog):
    points = []
    for step, name in enumerate(["first", "second", "first"]):
        points += write_rows(log, [step])
        with node(memory, name=name) as each:
            each.begin_attempt("a")
            assert each.sync()
    assert memory.series() == points
    assert caplog.messages == []


def test_a_trial_that_moves_back_takes_its_run_along(node, memory, log):
    points = []
    for step, name in enumerate(["first", "second", "first"]):
        points += write_rows(log, [step])
        with node(memory, name=name) as each:
            assert each.sync()
    assert memory.series() == points


def test_rows_that_a_stalled_predecessor_wrote_over_are_sent_again(node, log):
    memory, points = MemoryTracker(lag=0.01), write_rows(log, range(2))
    with node(memory) as old:
        assert old.sync()
    points += write_rows(log, range(2, 5))
    with node(memory, name="second") as new:
        assert new.sync()
        del memory.run.rows[3]
        assert new.sync()
    assert sorted(memory.series()) == points


def test_a_plan_writes_nothing_and_asks_no_one(node, memory, log, tmp_path):
    write_rows(log, range(3))
    (plan,) = node(memory).plan(trial_at(log.parent))
    assert (plan.name, plan.key, plan.files) == ("a", run_key(EXPERIMENT, "a"), (log.name,))
    assert memory.requests == []
    assert not (tmp_path / "state-first").exists()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("wanbd://me/project", "did you mean wandb://me/project"),
        ("s3://bucket", "start it with mlflow:// or wandb://"),
        ("wandb://project", "wandb://ENTITY/PROJECT"),
        ("wandb://me/project?grop=a", "no option 'grop'"),
        ("wandb://me/project?uri=https://me:hunter2@host", "WANDB_API_KEY"),
        ("mlflow://", "mlflow://EXPERIMENT"),
        ("mlflow://name", "set MLFLOW_TRACKING_URI"),
        ("mlflow://name?uri=host:5000", "not the URI of an MLflow server"),
        ("mlflow://name?uri=http://me:hunter2@[", "not a URI"),
    ],
)
def test_a_wrong_url_is_refused_at_once(url, message, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(UsageError) as refusal:
        MetricsPipeline(
            [url], state_dir=tmp_path, root=tmp_path, experiment=None, catalog=Catalog()
        )
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
