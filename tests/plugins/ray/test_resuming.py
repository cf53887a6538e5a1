"""Drivers that are interrupted and killed, and the same script on the next node."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest
from pyarrow import fs
from ray.train.constants import _get_ray_train_session_dir

import syncd
from tests.plugins.ray.driver import ITERATIONS
from tests.plugins.ray.support import Witness, points_in, states_in
from tests.support.command import in_background
from tests.support.ray import REPOSITORY
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("ray_address")]


class Nodes:
    """Runs the driver, each time with local directories that no other has seen."""

    def __init__(self, directory, projects, monkeypatch, to=None, storage=None):
        self.witness = Witness(directory / "witness")
        self._directory, self._monkeypatch, self._storage = directory, monkeypatch, storage
        self._limit = directory / "limit"
        self._settings = {
            "to": to,
            "track": [project.url for project in projects],
            "witness": str(self.witness.path),
            "limit": str(self._limit),
        }
        monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0.5")

    def run(self, name, until, saves_early=True):
        for earlier in self._directory.glob("node-*"):
            shutil.rmtree(earlier)
        shutil.rmtree(_get_ray_train_session_dir(), ignore_errors=True)  # where Ray stages files
        disk = self._directory / f"node-{name}"
        self._monkeypatch.setenv("XDG_STATE_HOME", str(disk / "state"))
        self.let_train(until)
        storage = self._storage or str(disk / "results")
        settings = json.dumps({**self._settings, "storage": storage, "saves_early": saves_early})
        command = sys.executable, "-m", "tests.plugins.ray.driver", settings
        return in_background(*command, log=self._directory / f"{name}.log", cwd=REPOSITORY)

    def let_train(self, until):
        self._limit.write_text(str(until))

    def wait_until_at(self, iteration, driver):
        def have_arrived():
            assert driver.process.poll() is None, driver.log
            return [p[-1][0] for p in self.witness.points().values()] == [iteration, iteration]

        wait_for(have_arrived, timeout=400)


def kill(driver):
    """With SIGKILL. Returns when its daemon has ended too."""
    children = psutil.Process(driver.process.pid).children()
    (daemon,) = (child for child in children if "syncd.daemon.child" in " ".join(child.cmdline()))
    driver.stop(signal.SIGKILL)

    def has_ended():
        try:
            return daemon.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, timeout=200)


def assert_runs(projects, nodes, state):
    for project in projects:
        assert points_in(project) == nodes.witness.points()
        assert list(states_in(project).values()) == [state, state]


@pytest.mark.skipif(os.getenv("SYNCD_TEST_FULL") != "1", reason="needs SYNCD_TEST_FULL=1")
def test_a_sweep_outlives_ctrl_c_and_sigkill_in_the_same_runs(tmp_path, projects, monkeypatch):
    store = str(tmp_path / "store")
    nodes = Nodes(tmp_path, projects, monkeypatch, to=store)

    with nodes.run("first", until=3) as driver:
        nodes.wait_until_at(3, driver)
        assert driver.stop(signal.SIGINT) == 0, driver.log
    assert_runs(projects, nodes, "paused")

    with nodes.run("second", until=6) as driver:
        nodes.wait_until_at(6, driver)
        kill(driver)
    assert_runs(projects, nodes, "paused")

    with nodes.run("third", until=ITERATIONS) as driver:
        assert driver.process.wait() == 0, driver.log
    assert_runs(projects, nodes, "finished")
    for rate, points in enumerate((p for _, p in sorted(nodes.witness.points().items())), 1):
        assert set(points) == {(step, rate * step) for step in range(1, ITERATIONS + 1)}
        assert points.count((1, rate)) == 1, "it began again"
    syncd.restore(store, tmp_path / "last")
    notes = [
        set(path.read_text().split()) for path in tmp_path.glob("last/*/working_dir/notes.txt")
    ]
    assert notes == [set("123456789")] * 2


def test_trials_that_ray_had_not_saved_go_on_in_their_runs(tmp_path, mlflow_project, monkeypatch):
    nodes = Nodes(tmp_path, [mlflow_project], monkeypatch, to=str(tmp_path / "store"))
    # So that Ray saves its state once, when it has made only the first trial.
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "3600")
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")

    with nodes.run("first", until=2, saves_early=False) as driver:
        nodes.wait_until_at(2, driver)
        kill(driver)
    (state,) = tmp_path.glob("node-first/results/sweep/experiment_state-*.json")
    assert len(json.loads(state.read_text())["trial_data"]) == 1

    with nodes.run("second", until=ITERATIONS) as driver:
        assert driver.process.wait() == 0, driver.log
    assert_runs([mlflow_project], nodes, "finished")


def test_a_cloud_storage_path_is_tracked_across_nodes(
    tmp_path, projects, monkeypatch, s3_url, s3_endpoint
):
    # In the URI, since Ray's workers were started without this test's environment.
    place = s3_url.replace("s3://", "s3://labuser:labsecret123@")
    query = f"scheme=http&region=us-east-1&endpoint_override={s3_endpoint.removeprefix('http://')}"
    cloud, path = fs.FileSystem.from_uri(f"{place}?{query}")
    nodes = Nodes(tmp_path, projects, monkeypatch, storage=f"{place}?{query}")

    with nodes.run("first", until=3) as driver:
        nodes.wait_until_at(3, driver)
        assert driver.stop(signal.SIGINT) == 0, driver.log

    with nodes.run("second", until=ITERATIONS) as driver:
        assert driver.process.wait() == 0, driver.log
    assert_runs(projects, nodes, "finished")
    found = cloud.get_file_info(fs.FileSelector(path, recursive=True))
    logs = sorted(each.path for each in found if each.base_name == "syncd-results.jsonl")
    lengths = [len(points) for _, points in sorted(nodes.witness.points().items())]
    assert [cloud.open_input_stream(log).read().count(b"\n") for log in logs] == lengths
