"""A Hugging Face Trainer with no logger under syncd, beside one with its own MLflow callback.

    python -m benchmarks.own_logger PYTHON MLFLOW_URI

PYTHON needs torch, transformers, accelerate, mlflow-skinny and psutil. Each trainer is killed once.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.trackers import MlflowProject
from tests.support.waiting import installed

_TRAINER = """
import json, os, signal, sys, time
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

out, logger = sys.argv[1:]
last = get_last_checkpoint(out) if os.path.isdir(out) else None

class Pace(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 28 and not last:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        with open(f"{logger}.times", "a") as times:
            print(json.dumps([state.global_step, time.time()]), file=times)

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
data = [dict.fromkeys(("input_ids", "labels"), torch.arange(n, n + 16) % 64) for n in range(64)]
arguments = TrainingArguments(
    out, max_steps=50, learning_rate=3e-3, logging_steps=2, save_steps=10, save_total_limit=2,
    eval_strategy="steps", eval_steps=10, report_to=logger,
)
trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Pace]
)
trainer.train(resume_from_checkpoint=last)
"""


def measure(project, python, home, logger):
    command = [python, "train.py", home / logger, logger]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": project.server,
        "MLFLOW_EXPERIMENT_NAME": project.name,
        "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "true",
    }
    if logger == "none":
        where = [home / logger, "--to", home / "store", "--state", home / "state"]
        options = ["--track", project.url, "--parse", "auto"]
        command = [installed("syncd"), "run", *where, *options, "--", *command]
    delays, seen = [], set()
    for _ in range(2):
        with subprocess.Popen(command, cwd=home, env=environment, stdout=sys.stderr) as job:
            while job.poll() is None:
                time.sleep(0.25)
                for run, step in _newest_steps(project) - seen:
                    seen.add((run, step))
                    logged = dict(map(json.loads, (home / f"{logger}.times").open()))
                    delays += [time.time() - logged[step]] if step in logged else []
    runs = project.runs()
    return {
        "runs": [run.state for run in runs],
        "steps of loss": [[step for step, _ in run.series("loss")] for run in runs],
        "median delay": round(statistics.median(delays), 2),
        "keys": {key for run in runs for row in run.rows for key in row},
        "params": {param for run in runs for param in run.config.items()},
        "system metrics": {key for run in runs for key in project.samples(run)},
        "tags": {tag["key"] for run in runs for tag in run.raw["data"]["tags"]},
    }


def _newest_steps(project):
    found = project.call("GET", "experiments/get-by-name", experiment_name=project.name)
    ids = [found["experiment"]["experiment_id"]] if "experiment" in found else []
    runs = project.call("POST", "runs/search", experiment_ids=ids).get("runs", []) if ids else []
    points = ((run["info"]["run_id"], p) for run in runs for p in run["data"].get("metrics", []))
    return {(run, point["step"]) for run, point in points if point["key"] == "loss"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("server")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "train.py").write_text(_TRAINER)
        ours, theirs = (
            measure(MlflowProject(given.server), given.python, Path(directory), logger)
            for logger in ("none", "mlflow")
        )
    for name, value in ours.items():
        if isinstance(value, set):
            print(f"{name}: {len(value & theirs[name])} in both")
            print("  only with syncd:", sorted(value - theirs[name]))
            print("  only with the callback:", sorted(theirs[name] - value))
        else:
            print(f"{name}: {value} with syncd, {theirs[name]} with the callback")


if __name__ == "__main__":
    main()
