"""A PB2 script that loses its head: `python -m tests.plugins.ray.population SETTINGS_AS_JSON`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers.pb2 import PB2

import syncd_ray
from syncd_ray.private import Controller
from tests.plugins.ray.trainables import Counter, api

KEPT = 4
METRICS = {"toy": "score", "ppo": "env_runners/episode_return_mean"}


class Diary(tune.Callback):
    """Notes what Ray does and knows. After so many results it has the driver get a signal."""

    def __init__(self, path, metric, results, name_of_signal):
        self._path, self._metric = Path(path), metric
        self._results_left, self._signal = results, name_of_signal
        self._has_begun = False

    def on_step_begin(self, trials, **_):
        if not self._has_begun:
            self._has_begun = True
            self._note_the_sweep("begin", trials)

    def on_trial_result(self, trial, result, **_):
        score = float(tune.utils.flatten_dict(result)[self._metric])
        self._note("result", str(trial), result["training_iteration"], score)
        self._results_left -= 1

    def on_step_end(self, trials, **_):
        if self._signal and self._results_left <= 0 and not any(t.is_saving for t in trials):
            name, self._signal = self._signal, None
            self._note_the_sweep("end", trials)
            if name == "SIGKILL":
                time.sleep(3600)  # the test sends it, to the daemon too
            os.kill(os.getpid(), signal.Signals[name])

    def _note_the_sweep(self, event, trials):
        data = Controller.running().scheduler.data.to_numpy().tolist()
        self._note(event, data, {str(trial): _start_of(trial) for trial in trials})

    def _note(self, *line):
        with self._path.open("a") as file:
            print(json.dumps(line, default=float), file=file)


def _start_of(trial):
    """What it would go on from. Its own checkpoints, since an exploit may be lost with the head."""
    own = trial.run_metadata.checkpoint_manager.best_checkpoint_results
    paths = ["/".join(Path(result.checkpoint.path).parts[-2:]) for result in own]
    is_a_clone = trial.checkpoint and Path(trial.checkpoint.path).parent != Path(trial.path)
    return {"own": paths, "is_a_clone": bool(is_a_clone), "lr": trial.config["lr"]}


class Toy(Counter):
    def step(self):
        time.sleep(self.config["seconds"])
        self.score += self.config["lr"] * 1000
        return {"score": self.score}


def toy(seconds):
    # With an object in the space, Ray resolves every config anew at a restore.
    return Toy, {"lr": tune.uniform(1e-5, 1e-3), "seconds": seconds, "activation": abs}


def ppo(_):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    small = {"train_batch_size_per_learner": 256, "minibatch_size": 128, "num_epochs": 2}
    return "PPO", config.training(lr=tune.uniform(1e-5, 1e-3), **small)


def main(kind, size, synch, disk, store, is_local_first, track, diary):
    ray.init()
    trainable, space = {"toy": toy, "ppo": ppo}[kind](size["seconds"])
    callback = syncd_ray.SyncdCallback(store, track, interval=2, settle=0.2, grace=120)
    storage = {"storage_path": disk}
    if is_local_first:
        filesystem = syncd_ray.local_first(store, disk)
        storage = {"storage_path": "results", "storage_filesystem": filesystem}
    scheduler = PB2(
        "training_iteration",
        perturbation_interval=size["interval"],
        hyperparam_bounds={"lr": [1e-5, 1e-3]},
        quantile_fraction=0.5,
        synch=synch,
    )
    results = syncd_ray.restore_or_start(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            "max",
            METRICS[kind],
            scheduler=scheduler,
            num_samples=size["trials"],
            reuse_actors=kind == "toy",
        ),
        run_config=api.RunConfig(
            name="pb2",
            stop={"training_iteration": size["iterations"]},
            checkpoint_config=api.CheckpointConfig(
                KEPT, checkpoint_frequency=size["interval"] // 2
            ),
            callbacks=[callback, Diary(diary[0], METRICS[kind], *diary[1:])],
            verbose=0,
            **storage,
        ),
    ).fit()
    return 0 if callback.status.is_safe and not results.errors else 1


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
