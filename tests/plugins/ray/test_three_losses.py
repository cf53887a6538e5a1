"""A PB2 sweep loses its head three times, each time onto an empty disk."""

import json
import os
import shutil
import signal
import sys
from collections import defaultdict
from importlib.util import find_spec

import psutil
import pytest
from ray.train.constants import _get_ray_train_session_dir

import syncd
from syncd_ray.files import RESULTS
from tests.plugins.ray.population import KEPT, METRICS
from tests.plugins.ray.support import states_in
from tests.support.command import in_background
from tests.support.ray import REPOSITORY
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.usefixtures("ray_address")]

IS_FULL = os.getenv("SYNCD_TEST_FULL") == "1"
FULL = pytest.mark.skipif(not IS_FULL, reason="needs SYNCD_TEST_FULL=1")
RLLIB = pytest.mark.skipif(
    not (IS_FULL and find_spec("gymnasium") and find_spec("torch")),
    reason="needs SYNCD_TEST_FULL=1, ray[rllib] and torch",
)
SMALL = {"trials": 2, "iterations": 14, "interval": 2, "seconds": 0}
LARGE = {"trials": 4, "iterations": 60, "interval": 4, "seconds": 0.2}


def read_diary(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    events = defaultdict(list)
    for event, *details in map(json.loads, lines):
        events[event].append(details)
    return events


def reported(diary):
    points = defaultdict(list)
    for name, iteration, score in read_diary(diary)["result"]:
        points[name].append((iteration, score))
    return points


def delivered(project, metric):
    runs = project.runs()
    assert len({run.name for run in runs}) == len(runs), runs
    return {run.name: points for run in runs if (points := run.series(metric))}


def stored(url):
    """The checkpoints of the newest snapshot by trial, and the number of rows in its logs."""
    with syncd.Store(url) as store:
        snapshot = store.snapshot()
        logs = (snapshot.open(path) for path, _ in snapshot.walk() if path.endswith(RESULTS))
        trials = (trial for name, trial in snapshot.trials().items() if name)
        return [[*trial.checkpoints] for trial in trials], sum(len(log.readlines()) for log in logs)


def kill_the_head(driver, diary, store, project, metric):
    """With its daemon, once the newest checkpoints and all rows are safe. Ray's state is older."""

    def is_all_safe():
        assert driver.process.poll() is None, driver.log
        if (
            len((events := read_diary(diary))["end"]) < len(events["begin"])
            or not events["end"][1:]
        ):
            return False
        checkpoints, rows = stored(store)
        newest = {trial["own"][-1] for trial in events["end"][-1][1].values()}
        is_stored = newest <= set().union(*checkpoints) and rows == len(events["result"])
        return is_stored and delivered(project, metric) == reported(diary)

    wait_for(is_all_safe, timeout=1200)
    head = psutil.Process(driver.process.pid)
    head.suspend()  # or it would replace its daemon
    for child in head.children(recursive=True):
        child.kill()
    driver.stop(signal.SIGKILL)


@pytest.mark.parametrize(
    ("kind", "size", "synch", "is_local_first"),
    [
        pytest.param("toy", SMALL, True, True, id="small-local_first"),
        pytest.param("toy", SMALL, True, False, id="small-to", marks=FULL),
        pytest.param("toy", LARGE, False, True, id="large-local_first", marks=FULL),
        pytest.param("toy", LARGE, False, False, id="large-to", marks=FULL),
        pytest.param("ppo", SMALL, True, False, id="ppo-to", marks=RLLIB),
    ],
)
def test_pb2_outlives_sigterm_sigkill_and_ctrl_c(
    tmp_path, mlflow_project, monkeypatch, kind, size, synch, is_local_first
):
    store, diary, metric = str(tmp_path / "store"), tmp_path / "diary", METRICS[kind]
    results_in_a_life = size["trials"] * size["iterations"] // 4
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "3600")

    for loss, code in ("SIGTERM", 1), ("SIGKILL", None), ("SIGINT", 0), (None, 0):
        shutil.rmtree(disk := tmp_path / "disk", ignore_errors=True)
        shutil.rmtree(_get_ray_train_session_dir(), ignore_errors=True)  # where Ray stages files
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"state-{loss}"))
        settings = {"kind": kind, "size": size, "synch": synch, "is_local_first": is_local_first}
        settings |= {"disk": str(disk), "store": store, "track": mlflow_project.url}
        settings["diary"] = str(diary), results_in_a_life, loss
        command = sys.executable, "-m", "tests.plugins.ray.population", json.dumps(settings)
        with in_background(*command, log=tmp_path / f"{loss}.log", cwd=REPOSITORY) as driver:
            if loss == "SIGKILL":
                kill_the_head(driver, diary, store, mlflow_project, metric)
                continue
            assert bool(driver.process.wait()) == code, driver.log
            assert "syncd: all is safe" in driver.log, driver.log
            assert "syncd: cannot" not in driver.log, driver.log
        states = set(states_in(mlflow_project).values())
        assert states - {"finished"} == ({"paused"} if loss else set())

    events = read_diary(diary)
    assert len(events["end"]) == 3
    for (data, trials), (data_after, after) in zip(events["end"], events["begin"][1:], strict=True):
        assert data
        assert [point for point in data if point not in data_after] == []
        for name, trial in trials.items():
            assert after[name]["own"][-1] == trial["own"][-1]
            if after[name]["is_a_clone"] == trial["is_a_clone"]:
                assert after[name]["lr"] == trial["lr"]
    assert delivered(mlflow_project, metric) == reported(diary)
    assert [p[-1][0] for p in reported(diary).values()] == [size["iterations"]] * size["trials"]
    assert any(run.series("exploit/donor_iteration") for run in mlflow_project.runs())
    checkpoints, rows = stored(store)
    assert [*map(len, checkpoints)] == [KEPT] * size["trials"]
    assert rows == len(events["result"])
