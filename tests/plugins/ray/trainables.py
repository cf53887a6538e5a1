"""Tiny trainables. Each worker imports this module, so it imports little."""

import json
import tempfile
from pathlib import Path

import numpy as np
from ray import train, tune

from tests.support.waiting import wait_for

api = tune if hasattr(tune, "RunConfig") else train  # which had these names before Ray 2.43


class Counter(tune.Trainable):
    """Adds its rate to its score."""

    def setup(self, config):
        self.score = 0.0

    def step(self):
        self.score += self.config["rate"]
        return {"score": self.score, "rate": self.config["rate"], "noise": {"a": 1}}

    def save_checkpoint(self, directory):
        Path(directory, "score").write_text(str(self.score))

    def load_checkpoint(self, directory):
        self.score = float(Path(directory, "score").read_text())

    def reset_config(self, config):
        self.setup(config)
        return True


class SlowSaver(Counter):
    """The worse trial is in its second save until the better one's second result has been seen."""

    def step(self):
        if (self.config["rate"], self.iteration) == (1, 1):
            wait_for(Path(self.config["meeting"], "saving").exists)
        return super().step()

    def save_checkpoint(self, directory):
        if (self.config["rate"], self.iteration) == (0.01, 2):
            Path(self.config["meeting"], "saving").touch()
            wait_for(Path(self.config["meeting"], "seen").exists)
        super().save_checkpoint(directory)


def load():
    """The iteration and score that a function starts from."""
    if checkpoint := api.get_checkpoint():
        with checkpoint.as_directory() as directory:
            return tuple(json.loads(Path(directory, part).read_text()) for part in ("at", "score"))
    return 0, 0.0


def report_with_checkpoint(iteration, score, **more):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "at").write_text(str(iteration))
        Path(directory, "score").write_text(str(score))
        api.report({"score": score, **more}, checkpoint=api.Checkpoint.from_directory(directory))


def hare_or_tortoise(config):
    """The worse trial runs ahead to iteration 7, so that cloning the better one rewinds it."""
    start, score = load()
    meeting = Path(config["meeting"])
    is_hare = config["rate"] < 0.5
    if start and not is_hare and config["rate"] != 1:
        (meeting / "cloned").touch()
    for iteration in range(start + 1, 11):
        (meeting / f"{'hare' if is_hare else 'tortoise'}-{iteration}").touch()
        awaited = {(True, 7): "tortoise-3", (False, 1): "hare-7", (False, 3): "cloned"}
        if name := awaited.get((is_hare, iteration)):
            wait_for((meeting / name).exists, timeout=600)
        score += config["rate"]
        with open("progress.txt", "a") as file:
            print(iteration, file=file)
        report_with_checkpoint(iteration, score, rate=config["rate"])


def fated(config):
    start, _ = load()
    fate = config["fate"]
    if fate == "never starts":
        raise RuntimeError(fate)
    for iteration in range(start + 1, 7):
        if iteration == 4 and (fate == "fails" or (fate == "recovers" and not start)):
            raise RuntimeError(fate)
        score = -1 if fate == "loses" else 1
        if iteration == 2:
            report_with_checkpoint(iteration, score)
        elif fate == "draws" and iteration == 6:
            api.report({"score": score, **pictures()})
        else:
            api.report({"score": score})


def pictures():
    import wandb

    return {
        "array": np.zeros((8, 6, 3), np.uint8),
        "film": np.random.default_rng(0).random((1, 3, 3, 8, 8)),
        "eval": {"drawn": [wandb.Image(np.full((5, 5, 3), v, np.uint8)) for v in (9, 99)]},
        "spread": wandb.Histogram([1, 2, 2, 3], num_bins=3),
    }


def must_not_train(config):
    Path(config["sign"]).touch()
