"""Records the runs that a release begins, and how that release itself continues them.

python -m tests.compatibility.released_runs MLFLOW_URI STAND_IN_URL RELEASED_SYNCD > FILE
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.trackers import MlflowProject, WandbProject

BEGUN, CONTINUED = 4, 6


def write_logs(root, rows):
    """Logs whose source, step or names a later version might choose otherwise."""

    def lines(row):
        return "".join(json.dumps(row(n)) + "\n" for n in steps)

    steps = range(1, rows + 1)
    history = [{"step": 10 * n, "loss": 1 / n} for n in steps]
    logs = {
        "llama/trainer_log.jsonl": lines(
            lambda n: {"current_steps": 10 * n, "loss": 1 / n, "epoch": n / 2}
        ),
        "llama/trainer_state.json": json.dumps({"log_history": history}),
        "mmcv/20260101_100000.log.json": lines(
            lambda n: {"epoch": (n + 1) // 2, "iter": 100 - 50 * (n % 2), "loss": 1 / n}
        ),
        "names/train.csv": "step,acc@1\n" + "".join(f"{n},0.{n}\n" for n in steps),
        "names/eval.csv": "step,acc@1,Acc\n" + "".join(f"{n},0.0{n},1\n" for n in steps),
        "ray/result.json": lines(
            lambda n: {"training_iteration": n, "loss": 1 / n, "trial_id": "f00", "timestamp": 2e9}
        ),
        "same/metrics.jsonl": lines(lambda n: {"loss": 1}),
    }
    for path, text in logs.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def arguments(root, state, projects):
    urls = (f"--track={project.url}" for project in projects)
    return ["watch", root, "--once", "--experiment", "e", "--state", state, *urls]


def shown(project):
    """What a person sees of each run, and what the run is found by."""

    def view(run):
        if project.kind == "wandb":
            ours = run.raw["config"]["_syncd"]
            return [run.id, ours["claim"]["source"], ours["axes"], run.rows]
        tags = {tag["key"]: tag["value"] for tag in run.raw["data"]["tags"]}
        return [tags["syncd.id"], json.loads(tags["syncd.sender"])["source"], run.rows]

    return [[run.name, *view(run)] for run in project.runs()]


def main(mlflow, wandb, syncd):
    projects, record = [MlflowProject(mlflow), WandbProject(wandb)], {}
    projects[1].control(read_lag=0, samples=False, graphql_per_minute=0)
    environment = os.environ | {"WANDB_API_KEY": "0123456789" * 4}
    with tempfile.TemporaryDirectory() as directory:
        root, state = Path(directory, "root"), Path(directory, "state")
        for rows, part, look in (BEGUN, "begun", lambda p: p.export()), (CONTINUED, "shown", shown):
            write_logs(root, rows)
            subprocess.run([syncd, *arguments(root, state, projects)], env=environment, check=True)
            record[part] = {project.kind: look(project) for project in projects}
    print(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
