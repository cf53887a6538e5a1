import dataclasses
import re
import shutil

import pytest

from syncd.config.units import parse_duration
from tests.deploy import trainer
from tests.deploy.machine import Machine, new_file, new_volume
from tests.deploy.outcome import (
    EVERY_STEP,
    assert_whole_training_is_stored,
    paths_in,
    steps_in,
    stored,
)
from tests.deploy.recipes import IS_FULL, read
from tests.deploy.slurm import running_slurm
from tests.support.waiting import wait_for


def test_the_grace_fits_the_warning():
    script = read("slurm/array.sbatch")
    warning = int(re.search(r"--signal=B:USR1@(\d+)", script)[1])
    assert parse_duration(re.search(r"--grace (\w+)", script)[1]) < warning


@pytest.fixture
def node(scratch, store, train_py, mlflow_project):
    blanks = {
        "s3://BUCKET": "/store",
        "http://MLFLOW_HOST:5000": mlflow_project.server,
        "line-fit": mlflow_project.name,
    }
    home = new_volume(scratch)
    shutil.copy(train_py, home / "train.py")
    for name in ("array.sbatch", "relay.sh"):
        shutil.copy(new_file(scratch, read(f"slurm/{name}", blanks)), home / name)
    writable = {"/home/trainer": home, "/store": store, "/tmp": new_volume(scratch, mode=0o1777)}
    return Machine(scratch, writable=writable, directory="/home/trainer")


@pytest.mark.slow
def test_tasks_go_on_after_a_warning_or_a_requeue_but_not_after_scancel(
    node, store, mlflow_project
):
    name = mlflow_project.name

    def output(task):
        path = node.writable["/home/trainer"] / f"{name}-{task}.out"
        return path.read_text() if path.exists() else ""

    with running_slurm(node) as login:

        def queue():
            return login.run("squeue", "--array", "--noheader", "--format=%K:%T").split()

        job = login.run("sbatch", "--parsable", "array.sbatch").strip()
        wait_for(lambda: all(trainer.WAITING in output(task) for task in range(3)), timeout=180)
        # The last task gets the warning, since its job id also names the whole array.
        if IS_FULL:  # SLURM looks at time limits only twice a minute
            login.run("scontrol", "update", f"JobId={job}_2", "TimeLimit=2")
        else:
            login.run("scancel", "--batch", "--signal=USR1", f"{job}_2")
        login.run("scontrol", "requeue", f"{job}_1")  # as preemption does
        login.run("scancel", f"{job}_0")
        wait_for(lambda: sorted(queue()) == ["1:PENDING", "2:PENDING"], timeout=180)

        roots = list(node.writable["/tmp"].glob("syncd-job-*"))
        assert len(roots) == 3
        for root in roots:  # as if they went on on other nodes
            shutil.rmtree(root)
        admin = dataclasses.replace(login, user=0, group=0)
        for task in (1, 2):  # or SLURM would let minutes pass
            admin.run("scontrol", "update", f"Job={job}_{task}", "TimeLimit=60", "StartTime=now+1")
        wait_for(lambda: not queue(), timeout=180)
        assert login.run("scontrol", "show", "job", job).count("JobState=COMPLETED") == 2

    for task in (1, 2):
        assert re.search(r"resuming from .*/checkpoint-15", output(task))
        assert_whole_training_is_stored(store / name, f"lr-1e-{task}")
    assert stored(store / name, "lr-1e-0/checkpoint-15/model.json")
    assert [(run.state, steps_in(run)) for run in mlflow_project.runs()] == [
        ("paused", EVERY_STEP[: trainer.STOP]),
        ("finished", EVERY_STEP),
        ("finished", EVERY_STEP),
    ]


@pytest.mark.slow
def test_the_relay_forwards_what_an_offline_job_writes(node, scratch, store, mlflow_project):
    name, home = mlflow_project.name, node.writable["/home/trainer"]
    offline = Machine(
        scratch,
        writable={"/home/trainer": home, "/tmp": new_volume(scratch)},
        directory="/home/trainer",
        environment={
            "RUNS": f"/home/trainer/{name}",
            "SYNCD_TO": f"/home/trainer/{name}.store",
            "SYNCD_TRACK": "",
            "SLURM_JOB_NAME": name,
            "SLURM_JOB_ID": 7,
            "SLURM_ARRAY_TASK_ID": 1,
        },
    )
    sooner = ["--interval", "1s", "--settle", "1s"]
    with node.start("./relay.sh", f"/home/trainer/{name}", *sooner, is_init=False) as relay:
        with offline.start("./array.sbatch", is_init=False) as job:
            job.wait_for_line(trainer.WAITING)
            relay.wait_until(lambda: len(mlflow_project.series("loss")) == trainer.STOP)
            assert job.stop() == 143
        # What a failed save leaves. The next attempt moves it aside, where the relay leaves it.
        torn = f"{name}/lr-1e-1/checkpoint-17"
        offline.run("sh", "-c", f"mkdir {torn} && echo torn > {torn}/model.json")
        assert "moving aside checkpoint-17" in offline.run("./array.sbatch")
        assert relay.stop() == 0
    assert_whole_training_is_stored(store / name, "lr-1e-1")
    assert not [path for path in paths_in(store / name) if "checkpoint-17" in path]
    assert steps_in(mlflow_project.run()) == EVERY_STEP
