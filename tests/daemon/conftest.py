import contextlib

import pytest

from syncd import Daemon
from tests.run.jobs import Job


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/a").mkdir(parents=True)
    (tmp_path / "root/a/metrics.jsonl").write_text('{"step": 1, "loss": 0.5}\n')
    return tmp_path / "root"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def start(root, tmp_path):
    """Starts a daemon that makes no pass of its own after the first."""
    daemons = []

    def start(**options):
        defaults = {"to": tmp_path / "store", "interval": "1h", "settle": 0}
        daemons.append(daemon := Daemon(root, **defaults | options))
        daemon.start()
        return daemon

    yield start
    for daemon in daemons:
        with contextlib.suppress(Exception):  # it may have been stopped, or never have started
            daemon.stop(grace=0)
