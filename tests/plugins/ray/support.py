"""An independent record of what trials reported, and ways to look at runs and snapshots."""

import json
from collections import defaultdict
from pathlib import Path

from ray import tune
from ray.tune.experiment import Trial

import syncd


class Witness(tune.Callback):
    """Notes each result in a file, after our callback has had it."""

    def __init__(self, path):
        self.path = Path(path)

    def on_trial_result(self, iteration, trials, trial, result, **_):
        with self.path.open("a") as file:
            print(
                json.dumps([str(trial), result["training_iteration"], result["score"]]), file=file
            )

    def points(self):
        """By the name of the trial."""
        points = defaultdict(list)
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        for name, iteration, score in map(json.loads, lines):
            points[name].append((iteration, score))
        return dict(points)


def points_in(project):
    runs = project.runs()
    assert len({run.name for run in runs}) == len(runs), runs
    return {run.name: run.series("score") for run in runs}


def states_in(project):
    return {run.name: run.state for run in project.runs()}


def checkpoints_named_by(state_file):
    """As Ray itself reads them, by unpickling."""
    for trial_state, run_metadata in json.loads(state_file.read_text())["trial_data"]:
        trial = Trial.from_json_state(trial_state, stub=True)
        trial.restore_run_metadata(run_metadata)
        kept = trial.run_metadata.checkpoint_manager.best_checkpoint_results
        for checkpoint in filter(None, [trial.checkpoint, *(each.checkpoint for each in kept)]):
            yield "/".join(Path(checkpoint.path).parts[-2:])


def restore_every_snapshot(store, directory, trainable, files):
    """Check that Ray accepts each, and that it has all `files` of each checkpoint that it names."""
    with syncd.Store(store) as opened:
        numbers = [snapshot.id for snapshot in opened.snapshots()]
    for number in numbers:
        syncd.restore(store, root := directory / str(number), snapshot=number)
        tune.Tuner.restore(str(root), trainable)
        for name in checkpoints_named_by(max(root.glob("experiment_state-*.json"))):
            assert all((root / name / file).read_text() for file in files), (number, name)
    return [directory / str(number) for number in numbers]
