"""Two trainers that run until they are told to end, and ways to read what they wrote.

"rotating" saves directories and logs JSON. "overwriting" saves one zip in place and logs CSV.
"""

import contextlib
import csv
import json
import os
import re
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

from tests.run import trainer
from tests.support.tensors import weights

SIZE = 700_000
SAVE_EVERY = 15
OWN_NAMES = re.compile(
    r"metrics\.\w+|checkpoint-\d+|last\.pt|\w+\.bin|trainer_state\.json|progress\.\w+|batch-\d+"
)


class Rotating:
    log = "metrics.jsonl"

    def append(self, root, step, loss):
        with open(root / self.log, "a") as log:
            log.write(json.dumps({"step": step, "loss": loss}) + "\n")

    def rows(self, root):
        return [(row["step"], row["loss"]) for row in map(json.loads, _lines(root / self.log))]

    def save(self, root, step):
        (checkpoint := root / f"checkpoint-{step}").mkdir(exist_ok=True)
        (checkpoint / "floats.bin").write_bytes(floats(step))
        trainer.save(root, step, SIZE, pause=0.1)
        for old in self.checkpoints(root)[:-2]:
            shutil.rmtree(old)

    def checkpoints(self, root):
        return sorted(root.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))

    def load(self, checkpoint):
        step = trainer.load(checkpoint)
        assert Path(checkpoint, "floats.bin").read_bytes() == floats(step)
        return step


class Overwriting:
    log = "metrics.csv"

    def append(self, root, step, loss):
        with open(root / self.log, "a") as log:
            log.write(("" if log.tell() else "step,loss\n") + f"{step},{loss}\n")

    def rows(self, root):
        return [(int(r["step"]), int(r["loss"])) for r in csv.DictReader(_lines(root / self.log))]

    def save(self, root, step):
        with zipfile.ZipFile(root / "last.pt", "w") as archive:
            archive.writestr("step", str(step))
            time.sleep(0.2)
            archive.writestr("weights", trainer.weights(step, "last.pt", SIZE))
            archive.writestr("floats", floats(step))

    def checkpoints(self, root):
        return list(root.glob("last.pt"))

    def load(self, checkpoint):
        with zipfile.ZipFile(checkpoint) as archive:
            step = int(archive.read("step"))
            assert archive.read("weights") == trainer.weights(step, "last.pt", SIZE)
            assert archive.read("floats") == floats(step)
        return step


STYLES = {"rotating": Rotating(), "overwriting": Overwriting()}


def floats(step):
    """They drift, so most saves are deltas, and now and then one is a new base."""
    return weights(200_000, step)


def _lines(path):
    with contextlib.suppress(FileNotFoundError):
        text = path.read_text()
        assert not text or text.endswith("\n"), f"{path} ends in half a record"
        return text.splitlines()
    return []


def _churn(root, step):
    """One file is replaced by a rename, and another lives for a step."""
    (root / "progress.new").write_text(json.dumps({"at": step}))
    (root / "progress.new").rename(root / "progress.json")
    for old in root.glob("batch-*"):
        old.unlink()
    (root / f"batch-{step}").write_bytes(bytes(100))


def train(style, root):
    """No two lives log the same loss, so each row can be told from its repetitions."""
    life, steps = int(os.environ["LIFE"]), int(os.environ.get("STEPS", "1000000"))
    asked_to_end = []
    signal.signal(signal.SIGTERM, lambda *_: asked_to_end.append(True))
    step = first = style.load(path) if (path := os.environ["SYNCD_RESUME_FROM"]) else 0
    print(f"training from {step}", flush=True)
    while not asked_to_end and step < first + steps:
        step += 1
        with open(os.environ["AUDIT"], "a") as audit:
            audit.write(f"{step} {life}\n")
        style.append(root, step, life)
        _churn(root, step)
        if step % SAVE_EVERY == 0:
            style.save(root, step)
        time.sleep(0.1)
    time.sleep(3 if asked_to_end else 0)
    if step % SAVE_EVERY and step > first:
        style.save(root, step)
    print(f"saved {step}", flush=True)


if __name__ == "__main__":
    train(STYLES[sys.argv[1]], Path(os.environ["OUT"]))
