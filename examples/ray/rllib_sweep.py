"""RLlib's PPO on CartPole under PB2, with snapshots and one run for each trial.

    python rllib_sweep.py --to gs://BUCKET/sweeps --track wandb://ENTITY/PROJECT

Kill it at any time and run it again, here or on another machine: it goes on in the same runs.
Needs `pip install 'syncd[ray,gcs,wandb]' 'ray[rllib]' torch scikit-learn`.
"""

import argparse
import sys

from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.schedulers.pb2 import PB2

import syncd_ray

METRIC = "env_runners/episode_return_mean"
BOUNDS = {"lr": [1e-5, 1e-3], "clip_param": [0.1, 0.5]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--to", required=True, help="each sweep gets a store under this URL")
    parser.add_argument("--track", action="append", default=[])
    parser.add_argument("--name", default="ppo-cartpole")
    parser.add_argument("--storage-path", default="~/ray_results")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2000, help="steps of CartPole an iteration")
    arguments = parser.parse_args()

    callback = syncd_ray.SyncdCallback(to=f"{arguments.to}/{arguments.name}", track=arguments.track)
    space = {name: tune.uniform(*bounds) for name, bounds in BOUNDS.items()}
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=arguments.batch, num_epochs=6, **space)
    )
    interval = max(1, arguments.iterations // 10)
    results = syncd_ray.restore_or_start(
        "PPO",
        param_space=config,
        tune_config=tune.TuneConfig(
            metric=METRIC,
            mode="max",
            scheduler=PB2(
                "training_iteration", perturbation_interval=interval, hyperparam_bounds=BOUNDS
            ),
            num_samples=arguments.trials,
        ),
        run_config=tune.RunConfig(
            name=arguments.name,
            storage_path=arguments.storage_path,
            stop={"training_iteration": arguments.iterations},
            checkpoint_config=tune.CheckpointConfig(num_to_keep=5, checkpoint_frequency=interval),
            callbacks=[callback],
        ),
    ).fit()
    print(f"To find the best checkpoint: syncd checkpoints {callback.to} --sort {METRIC}")
    return 0 if callback.status.is_safe and not results.errors else 1


if __name__ == "__main__":
    sys.exit(main())
