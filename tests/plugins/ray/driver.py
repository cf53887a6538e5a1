"""A user's script, which serves any node: `python -m tests.plugins.ray.driver SETTINGS_AS_JSON`."""

import json
import sys
from pathlib import Path

import ray
from ray import tune

import syncd_ray
from syncd_ray.private import Controller
from tests.plugins.ray.support import Witness
from tests.plugins.ray.trainables import api, load, report_with_checkpoint
from tests.support.waiting import wait_for

ITERATIONS = 9


def train(config):
    """Goes no further than the number in the file `limit` says."""
    start, score = load()
    limit = Path(config["limit"])
    for iteration in range(start + 1, ITERATIONS + 1):
        wait_for(lambda: iteration <= int(limit.read_text() or 0), timeout=600)  # noqa: B023
        score += config["rate"]
        with open("notes.txt", "a") as notes:
            print(iteration, file=notes)
        report_with_checkpoint(iteration, score)


def main(storage, to, track, witness, limit, saves_early):
    ray.init()
    if not saves_early:
        Controller.save = lambda *_, **__: None
    callback = syncd_ray.SyncdCallback(to, track, interval=1, settle=0.2, grace=120)
    results = syncd_ray.restore_or_start(
        train,
        param_space={"rate": tune.grid_search([1, 2]), "limit": limit},
        run_config=api.RunConfig(
            name="sweep", storage_path=storage, callbacks=[callback, Witness(witness)], verbose=0
        ),
    ).fit()
    return 0 if callback.status.is_safe and not results.errors else 1


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
