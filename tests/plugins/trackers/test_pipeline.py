"""What the pipeline promises, on each real tracker."""

import json
import math
import os

import pytest

from syncd.base.timing import Timings
from tests.support.nodes import write_rows
from tests.support.proxy import FaultProxy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_trial_from_its_first_row_to_its_end(tracker, node, log, caplog):
    config = log.with_name("config.json")
    config.write_text(json.dumps({"lr": 0.1, "layers": 2, "api_key": "hunter2"}))
    points = write_rows(log, range(1, 6), spread=math.nan, phase="train")
    with node(tracker.url) as first:
        first.scan()
        first.announce("a", "paused")
        assert first.sync()
        assert tracker.run().state == "paused"

        config.write_text(json.dumps({"lr": 0.2, "layers": 2, "api_key": "hunter2"}))
        points += write_rows(log, range(4, 8), loss=0.25, spread=math.nan, phase="train")
        for _ in range(2):
            first.note_checkpoint("a", "step-7", "syncd://a/step-7::s3://bucket/exp", 7)
        first.scan()
        first.announce("a", "failed")
        assert first.sync()
        assert first.problems() == []
        status = first.run_status()

    run = tracker.run()
    assert (run.name, run.state, run.series("loss")) == ("a", "failed", points)
    assert [row["attempt"] for row in run.rows] == [1] * 5 + [2] * 4
    assert all(math.isnan(row["spread"]) for row in run.rows)
    assert run.config == {"lr": "0.2", "layers": "2", "api_key": "***"}
    assert run.checkpoints == ["syncd://a/step-7::s3://bucket/exp"]
    assert (status.delivered, status.pending, status.first_step, status.last_step) == (9, 0, 4, 7)
    assert run.id in status.url
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_run_deleted_while_idle_gets_a_successor(tracker, node, log, caplog):
    points = write_rows(log, range(5))
    timings = Timings(idle_run_check=0.2, between_idle_run_checks=0.2)
    with node(tracker.url, timings=timings) as first:
        assert first.sync()
        deleted = tracker.run()
        tracker.delete(deleted)
        wait_for(lambda: tracker.series("loss") == points)
    assert tracker.run().id != deleted.id
    assert caplog.text.count("was deleted") == 1


def test_rate_limits_and_lost_replies_cost_no_row(tracker, node, log):
    points = []
    with FaultProxy(tracker.server) as proxy, node(tracker.url_at(proxy.url)) as first:
        for start, fault in enumerate(["lose reply", 429]):
            proxy.fail(fault, count=2, only=lambda request: request.method == "POST")
            points += write_rows(log, range(start * 5, start * 5 + 5))
            assert first.sync()
            assert proxy.fault_count == 0
    assert tracker.series("loss") == points


def test_refused_credentials_are_named_and_end_the_wait(tracker, node, log):
    write_rows(log, range(3))
    with FaultProxy(tracker.server) as proxy, node(tracker.url_at(proxy.url)) as first:
        proxy.fail(401)
        assert not first.sync()
        (problem,) = first.problems()
    assert "refused the credentials" in problem
    assert f"set {tracker.kind.upper()}_" in problem


def test_odd_names_and_values_get_through(tracker, node, log):
    directory = log.parent.rename(log.parent.with_name(os.fsdecode(b"caf\xe9 '\n" + b"x" * 240)))
    (directory / "config.json").write_text('{"a@b": null, "_wandb": 1, "x": NaN, "": "\\ud800"}')
    (directory / log.name).write_text(
        '{"step": 1, "loss": 1, "_step": 9, "big": 1e999, "huge": 1e30, "\\ud800": "\\ud800"}\n'
        '{"step": -1, "loss": 2, "ok": true, "a*": 1}\n'
    )
    with node(tracker.url) as first:
        first.note_checkpoint(directory.name, "a b/é@1", "syncd://a b/é@1::/store", None)
        assert first.sync()
    run = tracker.run()
    assert run.series("loss") == [(1, 1), (-1, 2)]
    assert run.series("huge") == [(1, 1e30)]
    assert run.series("big")[0][1] > 1e308
    assert len(run.checkpoints) == 1
