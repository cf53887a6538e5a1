"""Runs that are deleted while their trials are idle."""

import shutil
from functools import partial

import pytest

from syncd.errors import TrackerError
from tests.support.nodes import write_rows
from tests.support.waiting import wait_for


@pytest.fixture
def node(node):
    return partial(node, timings={"idle_run_check": 0.02, "between_idle_run_checks": 0.01})


def wait_for_looks(memory):
    memory.requests.clear()
    wait_for(lambda: memory.requests.count("inspect") > 8)


@pytest.mark.parametrize("state", ["running", "finished"])
def test_a_successor_comes_without_a_new_row(node, memory, log, caplog, state):
    points = write_rows(log, range(3))
    with node(memory) as first:
        first.announce("a", state)
        assert first.sync()
        memory.run.deleted = True
        wait_for(lambda: memory.series() == points and memory.run.details.state == state)
        wait_for_looks(memory)
    assert caplog.text.count("was deleted") == 1


def test_an_outage_is_no_problem_for_an_idle_run(node, memory, log, caplog):
    write_rows(log, range(3))
    with node(memory) as first:
        assert first.sync()
        memory.fail(TrackerError("down"))
        wait_for_looks(memory)
        assert first.problems() == []
    assert caplog.text == ""


def test_the_run_of_a_removed_trial_may_be_deleted(node, memory, log):
    write_rows(log, range(3))
    write_rows(log.parents[1] / "b/metrics.jsonl", range(3))
    with node(memory) as first:
        assert first.sync()
        shutil.rmtree(log.parent)
        first.forget("a")
        wait_for(lambda: "a" not in first.status())
        wait_for_looks(memory)
        next(run for run in memory.runs if run.details.name == "a").deleted = True
        wait_for_looks(memory)
        assert memory.run.details.name == "b"


def test_an_idle_node_leaves_a_run_to_its_successor(node, memory, log, tmp_path):
    points = write_rows(log, range(3))
    moved = shutil.copytree(log.parents[1], tmp_path / "moved")
    with node(memory) as old, node(memory, name="second", root=moved) as new:
        assert old.sync()
        points += write_rows(moved / "a/metrics.jsonl", range(3, 6))
        assert new.sync()
        wait_for(lambda: not old._router.deliveries[0]._idle_routes())
        sender = memory.run.claimed.sender
        memory.run.deleted = True
        wait_for(lambda: memory.series() == points)
        assert memory.run.claimed.sender == sender
