"""Many runs on a server that limits queries."""

import itertools
import shutil
import time
from email.utils import formatdate

import pytest
from msgspec.structs import replace

from syncd.errors import TrackerError
from syncd.metrics import TrackerBusyError
from tests.support.memory_tracker import MemoryRun, MemoryTracker
from tests.support.nodes import write_rows
from tests.support.waiting import wait_for

QUERIES = {"open", "inspect", "claim", "update", "note", "survey"}


class Limited(MemoryTracker):
    query_interval = 0.01

    def __init__(self, location="memory://", asked=None):
        super().__init__(location, lag=0.01)
        self.queries, self.asked = 0, [] if asked is None else asked

    def request(self, name):
        if name in QUERIES:
            self.queries += 1
            self.asked.append(time.monotonic())
        super().request(name)


class Surveyed(Limited):
    def survey(self, run_ids):
        self.request("survey")
        self.listed = {run.id: self.list(run) for run in self.runs if run.id in run_ids}

    def list(self, run):
        return run.view()


@pytest.fixture(autouse=True)
def _limits(monkeypatch):
    monkeypatch.setattr("syncd.metrics.budget._BURST", 1)
    monkeypatch.setattr(MemoryRun, "recall", lambda run: run.tracker.listed.get(run.id), False)


def train(pipeline, log, trials, until):
    """Returns how many rows each trial has."""

    def step():
        for trial in range(trials):
            write_rows(log.parents[1] / f"t{trial}" / log.name, [len(steps)])
        steps.append(pipeline.scan())
        return until()

    steps = []
    wait_for(step)
    return len(steps)


def test_all_runs_of_a_kind_of_tracker_share_one_budget(node, log):
    asked = []
    trackers = [Limited("memory://1", asked), Limited("memory://2", asked)]
    with node(*trackers, timings={"lease": 0.02, "confirm": 0.02}) as first:
        rows = train(first, log, 4, until=lambda: len(asked) > 150)
        assert asked[150] - asked[0] > 100 * Limited.query_interval
        assert all(run.series() for tracker in trackers for run in tracker.runs)
        assert first.sync()
    assert [len(run.rows) for tracker in trackers for run in tracker.runs] == [rows] * 8


def test_a_survey_lets_many_runs_send_for_one_query(node, log):
    memory = Surveyed()
    with node(memory, timings={"lease": 0.3, "confirm": 0.1}) as first:
        train(first, log, 30, until=lambda: True)
        assert first.sync()
        first._router.deliveries[0]._budget.interval = 0.1  # a turn for each run would take 3 s
        memory.requests.clear()
        train(first, log, 30, until=lambda: memory.requests.count("send") > 150)
        assert 0 < sum(name in QUERIES for name in memory.requests) < 60
        assert first.sync()
    assert len({tuple(run.series()) for run in memory.runs}) == 1


@pytest.mark.parametrize("fault", ["fails", "is stale"])
def test_runs_do_without_a_survey_that(node, log, fault):
    memory = Surveyed()
    if fault == "fails":
        memory.fail(TrackerError("no such query"), only="survey")
    memory.list = lambda run: replace(run.view(), claim=None, length=0)
    memory.query_interval = 0.05
    with node(memory) as first:
        rows = train(first, log, 10, until=lambda: True)
        assert first.sync()
        assert first.sync()
        assert "survey" in memory.requests
    assert memory.requests.count("open") == 10
    assert [len(run.rows) for run in memory.runs] == [rows] * 10


def test_a_successor_that_waits_for_its_turn_keeps_its_run(node, log, tmp_path):
    memory = Limited()
    write_rows(log, range(3))
    moved = shutil.copytree(log.parents[1], tmp_path / "moved")
    with node(memory) as old, node(memory, name="second", root=moved) as new:
        assert old.sync()
        write_rows(moved / "a" / log.name, [3])
        assert new.sync()
        successor = memory.run.claimed
        old._router.deliveries[0]._budget.interval = 3600  # so long may the successor wait
        write_rows(log, [3, 4])
        old.scan()
        memory.requests.clear()
        assert not old.drain(lambda: memory.requests.count("read_back") > 30)
    assert memory.run.claimed == successor


@pytest.mark.parametrize("call", ["inspect", "claim", "update", "note"])
def test_a_busy_server_makes_no_run_start_again(node, log, call):
    memory, calls = MemoryTracker(lag=0.01), itertools.count()

    def limit(name):
        if name == call and next(calls) == 0:
            raise TrackerBusyError("too many", retry_after=0.01)

    memory.on_request, points = limit, write_rows(log, range(3))
    with node(memory) as first:
        first.note_checkpoint("a", "last.ckpt", "syncd://a/last.ckpt::store", None)
        assert first.sync()
    assert (memory.series(), memory.requests.count("open")) == (points, 1)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"ratelimit-reset": "8.5", "Retry-After": "1"}, 8.5),
        ({"Retry-After": formatdate(1_000_000_030, usegmt=True)}, 30),
        ({"Retry-After": "soon", "RateLimit-Reset": "-1"}, 2),
        ({}, 2),
    ],
)
def test_the_pause_comes_from_either_header(headers, seconds, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert TrackerBusyError.of("429", headers).retry_after == seconds
