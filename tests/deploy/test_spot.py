"""The spot VM's script and SkyPilot's task. The notice comes from a stand-in on loopback."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.deploy.outcome import EVERY_STEP, steps_in, stored
from tests.deploy.recipes import CHECKOUT, read, tool
from tests.run.jobs import lose_node
from tests.support.clouds import Metadata, serving
from tests.support.command import in_background
from tests.support.waiting import wait_for

TASK = yaml.safe_load(read("skypilot/task.yaml"))
SCRIPTS = {"vm": read("spot-vm/startup.sh"), "skypilot": TASK["run"]}
TRAINER = """
import os, pathlib, sys, time
from examples import quickstart
quickstart.train(pathlib.Path(sys.argv[1]), 0.01, int(os.environ["STEPS"]))
time.sleep(int(os.environ["PAUSE"]))
"""


@pytest.mark.parametrize("part", ["setup", "run"])
def test_shellcheck_finds_nothing_in_the_task(part):
    command = [tool("shellcheck", "shellcheck"), "--shell", "bash", "-"]
    subprocess.run(command, input=TASK[part], text=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SCRIPTS)
def test_a_notice_pauses_the_job_and_a_new_machine_finishes_it(tmp_path, mlflow_project, recipe):
    store, tracker = tmp_path / "store", mlflow_project

    def machine(metadata, **variables):
        shutil.rmtree(home := tmp_path / "home", ignore_errors=True)
        home.mkdir()
        (home / "train.py").write_text(TRAINER)
        environment = os.environ | (TASK["envs"] if recipe == "skypilot" else {}) | variables | {
            "HOME": str(home), "RUNS": str(home), "SYNCD_STATE": str(home / "state"),
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "PYTHONPATH": str(CHECKOUT), "SYNCD_TO": str(store), "SYNCD_TRACK": tracker.url,
            "SYNCD_SPOT_ENDPOINT": f"http://{metadata.address}",
        }  # fmt: skip
        script = ["bash", "-c", SCRIPTS[recipe]]
        return in_background(*script, log=home / "log", env=environment, cwd=home)

    def waits_for_its_end(process):
        return [child.name() for child in psutil.Process(process.pid).children()] == ["sleep"]

    with serving(Metadata()) as metadata, machine(metadata, STEPS="15", PAUSE="600") as first:
        wait_for(lambda: stored(store, "main/checkpoint-10/model.json"), 120)
        metadata.give_notice(100)
        if recipe == "vm":
            assert first.process.wait(120) == 143, first.log
        else:
            wait_for(lambda: waits_for_its_end(first.process), 120)
            lose_node(first.process)
    assert tracker.run().state == "paused"
    with serving(Metadata()) as metadata, machine(metadata, STEPS="30", PAUSE="0") as second:
        assert second.process.wait(120) == 0, second.log
    assert "resuming from" in second.log
    assert stored(store, "main/checkpoint-30/model.json")
    assert sorted(set(steps_in(tracker.run()))) == EVERY_STEP
