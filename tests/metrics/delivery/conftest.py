import pytest

from syncd.metrics import delivery, ownership, pipeline, sender
from tests.support.memory_tracker import MemoryTracker
from tests.support.nodes import Node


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
    monkeypatch.setattr(sender, "LEASE", 0.05)
    monkeypatch.setattr(sender, "_CONFIRM_EVERY", 0.05)
    monkeypatch.setattr(sender, "_CONFIRM_EVERY_IN_A_HURRY", 0.01)
    monkeypatch.setattr(ownership, "ABANDONED_AFTER", 0.1)
    monkeypatch.setattr(delivery, "_FIRST_RETRY", 0.005)
    monkeypatch.setattr(delivery, "_LONGEST_RETRY", 0.05)

    def make(*trackers, name="first", root=tmp_path / "root", **options):
        return Node(trackers, root, tmp_path / f"state-{name}", **options)

    return make
