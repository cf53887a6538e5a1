from functools import partial

import pytest

from syncd.base.timing import Timings
from tests.support.nodes import Node


@pytest.fixture
def log(tmp_path):
    """The metrics log of the trial "a"."""
    (tmp_path / "root/a").mkdir(parents=True)
    return tmp_path / "root/a/metrics.jsonl"


@pytest.fixture
def node(tmp_path, log):
    """Makes a pipeline over the root. Nodes of the same name share their state."""

    def make(*urls, name="first", root=tmp_path / "root", **options):
        return Node(urls, root, tmp_path / f"state-{name}", **options)

    return make


@pytest.fixture
def quick_handover(node, monkeypatch):
    """Makes pipelines for tests in which the previous sender is known to be gone."""
    monkeypatch.setattr("syncd_wandb.WandbTracker.lag", 0.1)
    return partial(node, timings=Timings(lease=0.2))
