from dataclasses import replace

import pytest

from syncd.base.timing import Backoff, Timings
from syncd.metrics import pipeline
from tests.support.memory_tracker import MemoryTracker
from tests.support.nodes import Node

QUICK = Timings(
    lease=0.05,
    confirm=0.05,
    confirm_in_a_hurry=0.01,
    claim_abandoned=0.1,
    journal_prune=0,
    tracker_retry=Backoff(0.01, 0.05, jitter=0.5),
)


@pytest.fixture(params=[0.0, 0.01], ids=["acknowledged", "unacknowledged"])
def memory(request):
    return MemoryTracker(lag=request.param)


@pytest.fixture
def log(tmp_path):
    """The metrics log of the trial "a"."""
    (tmp_path / "root/a").mkdir(parents=True)
    return tmp_path / "root/a/metrics.jsonl"


@pytest.fixture
def node(tmp_path, log, monkeypatch):
    """Makes a pipeline to trackers in memory. Nodes of the same name share their state."""
    monkeypatch.setattr(pipeline, "create_trackers", lambda trackers, _: list(trackers))

    def make(*trackers, name="first", root=tmp_path / "root", timings=None, **options):
        timings = replace(QUICK, **timings or {})
        return Node(trackers, root, tmp_path / f"state-{name}", timings=timings, **options)

    return make
