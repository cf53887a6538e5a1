"""What the runs of a job show beside its rows, in both real trackers at once."""

import getpass
import socket
import subprocess
import sys

import pytest

from syncd import Store, local_path
from tests.support.command import syncd

pytestmark = pytest.mark.slow

TRAINER = """
import json, os, pathlib, sys, time
root, attempt = pathlib.Path(sys.argv[1]), int(os.environ["SYNCD_ATTEMPT"])
print("attempt", attempt, flush=True)
with (root / "metrics.jsonl").open("a") as log:
    log.write(json.dumps({"step": attempt, "loss": attempt}) + "\\n")
(root / f"checkpoint-{attempt}").mkdir()
(root / f"checkpoint-{attempt}/weights.bin").write_text(f"weights {attempt}")
time.sleep(0.5)
sys.exit("out of memory" if attempt == 1 else 0)
"""

OWN_LOGGER = """
import os, pathlib, sys, time, getpass, requests
pathlib.Path(sys.argv[1], "wandb/run-20260101_000000-abc").mkdir(parents=True)
tags = {"mlflow.user": getpass.getuser(), "mlflow.source.name": sys.argv[0]}
run = {"experiment_id": "0", "start_time": int(time.time() * 1000)}
run["tags"] = [{"key": key, "value": value} for key, value in tags.items()]
requests.post(os.environ["MLFLOW_TRACKING_URI"] + "/api/2.0/mlflow/runs/create", json=run)
"""


@pytest.fixture
def projects(mlflow_project, wandb_project):
    return mlflow_project, wandb_project


def train(job, projects, script, *options, **how):
    (job.place / "train.py").write_text(script)
    options = [*(f"--track={project.url}" for project in projects), *options]
    return job.run(sys.executable, "train.py", job.root, options=options, cwd=job.place, **how)


def test_a_job_that_fails_once_and_is_registered(job, projects, monkeypatch, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments]
        return subprocess.check_output(command, cwd=job.place, text=True).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Begin")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    result = train(job, projects, TRAINER, "--max-restarts", "1")
    assert "by itself" not in result.stderr
    origin = {"host": socket.gethostname(), "user": getpass.getuser(), "job": "77"}
    for project, cpu in zip(projects, ("cpu_utilization_percentage", "cpu"), strict=True):
        run = project.run()
        assert (run.state, run.alert, run.series("loss")) == ("finished", None, [(1, 1), (2, 2)])
        assert project.console(run) == ["attempt 1", "out of memory", "attempt 2"]
        assert [facts["attempt"] for facts in run.attempts] == ["1", "2"]
        assert run.attempts[0].items() >= (origin | {"commit": git("rev-parse", "HEAD")}).items()
        assert project.samples(run)[cpu]
        assert run.newest in run.checkpoints

    with Store(job.store) as store:
        store.forget("checkpoint-2")  # as rotation would
    assert (local_path(run.newest) / "weights.bin").read_text() == "weights 2"
    mlflow, wandb = projects
    names = [
        syncd("register", run.newest, "--track", project.url, "--name", mlflow.name).stdout.strip()
        for project in projects
    ]
    assert names == [f"models:/{mlflow.name}/1", f"tester/{wandb.name}/{mlflow.name}:latest"]
    with Store(job.store) as store:
        (pinned,) = (info.id for info in store.snapshots() if info.pinned)
    assert run.newest.startswith(f"syncd://@{pinned}/checkpoint-2::")

    version = mlflow.call("GET", "model-versions/get", name=mlflow.name, version="1")
    assert version["model_version"]["run_id"] == mlflow.run().id
    ours = wandb.run().raw["artifacts"][-1]
    assert ours["artifactCollectionName"] == mlflow.name
    (by_the_sdk,) = (a for a in wandb.run().raw["artifacts"][:-1] if a["digest"] == ours["digest"])
    assert ours.keys() <= by_the_sdk.keys()
    assert ours["manifest"]["contents"]["checkpoint-2"]["ref"] == run.newest
    assert wandb.run().state == "finished"

    from mlflow.artifacts import download_artifacts

    for number, uri in enumerate([names[0], run.newest, f"{names[0]}/weights.bin"]):
        place = tmp_path / download_artifacts(uri, dst_path=str(tmp_path / f"model-{number}"))
        assert (place if place.is_file() else place / "weights.bin").read_text() == "weights 2"


def test_a_run_that_the_trainer_writes_gets_references_and_nothing_else(job, projects):
    train(job, projects, TRAINER.replace("attempt == 1", "False"), "--trainer-tracks")
    for project in projects:
        run = project.run()
        assert [url.partition("::")[0][-13:] for url in run.checkpoints] == ["/checkpoint-1"]
        assert (run.state, run.rows, run.attempts, project.console(run)) == ("running", [], [], [])
        assert run.id in str(job.notes())
    assert not [what for _, what in projects[1].requests() if what.startswith("post")]


def test_a_trainer_that_logs_by_itself_is_warned_of(job, projects):
    warnings = [
        line for line in train(job, projects, OWN_LOGGER).stderr.splitlines() if "by itself" in line
    ]
    assert sorted("wandb/run-" in line for line in warnings) == [False, True]
    assert all("give --trainer-tracks" in line for line in warnings)
