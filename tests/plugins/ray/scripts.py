"""A small sweep that runs in the test's own process, and that a callback interrupts."""

import os
import signal

import pytest
from ray import tune

import syncd_ray
from tests.plugins.ray.trainables import Counter, api


class Tally(tune.Callback):
    """Has a state, and may send the driver a signal."""

    def __init__(self, signal_at=None, number=signal.SIGUSR1):
        self.trained, self.earlier = [], []
        self._signal_at, self._number = signal_at, number

    def on_trial_result(self, result, **_):
        self.trained.append(result["training_iteration"])
        assert len(self.trained) < 30, "nothing stops it"
        if result["training_iteration"] == self._signal_at:
            os.kill(os.getpid(), self._number)

    def get_state(self):
        return {"trained": self.earlier + self.trained}

    def set_state(self, state):
        self.earlier = state["trained"]


@pytest.fixture(autouse=True)
def handlers():
    """Tune leaves its own behind."""
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


def snapshots_to(store):
    return syncd_ray.SyncdCallback(store, settle=0.2)


def tuner(disk, *callbacks, start=syncd_ray.restore_or_start, name="ppo", rate=1, **more):
    keeping = api.CheckpointConfig(checkpoint_frequency=2, num_to_keep=more.pop("keep", 2))
    tuning = more.pop("tuning", None)
    config = api.RunConfig(
        name=name,
        storage_path=str(disk),
        callbacks=list(callbacks),
        checkpoint_config=keeping,
        verbose=0,
        **more,
    )
    return start(Counter, param_space={"rate": rate}, tune_config=tuning, run_config=config)


def until(iteration):
    return {"training_iteration": iteration}
