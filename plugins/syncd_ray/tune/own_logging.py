"""Warns of a trainable that opens a run by itself, beside the one that syncd gives its trial."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.tune.experiment import Trial

from syncd_ray import private
from syncd_ray.log import log

_CALLS = {"wandb": "setup_wandb or wandb.init", "mlflow": "setup_mlflow or mlflow.start_run"}


class OwnLogging:
    """Asks each trial's actor once, at its first result, and never waits for the answer."""

    def __init__(self, track: Sequence[str]) -> None:
        self._trackers = {url.partition("://")[0] for url in track} & _CALLS.keys()
        self._asked: set[str] = set()
        self._questions: dict[Any, str] = {}

    def ask(self, trial: Trial) -> None:
        if self._trackers and trial.trial_id not in self._asked:
            self._asked.add(trial.trial_id)
            if question := private.call_in_actor(trial, _probe()):
                self._questions[question] = str(trial)

    def listen(self) -> None:
        questions = [*self._questions]
        answered = (
            ray.wait(questions, num_returns=len(questions), timeout=0)[0] if questions else ()
        )
        for question in answered:
            trial = self._questions.pop(question)
            try:
                found = self._trackers.intersection(ray.get(question))
            except ray.exceptions.RayError:  # the actor has ended
                continue
            self._trackers -= found
            for tracker in sorted(found):
                log.warning(
                    "syncd: %s opens a run of its own with %s, so each trial has two runs; take "
                    "that call out and report the values to Tune, or do not track %s:// with syncd",
                    trial,
                    _CALLS[tracker],
                    tracker,
                )


def _probe() -> Callable[[Any], list[str]]:
    """An inner function is pickled whole, so the trial's node need not have syncd."""

    def trackers_in_use(_trainable: Any) -> list[str]:
        import sys

        fluent = sys.modules.get("mlflow.tracking.fluent")
        # MLflow's public functions see only the caller's thread, and a trainable has another.
        kept = (
            getattr(fluent, name, None) for name in ("_active_run_stack", "_last_active_run_id")
        )
        own = getattr(sys.modules.get("wandb"), "run", None)
        runs = {
            "wandb": own and not own.disabled,
            "mlflow": any(any(v.get_all_thread_values().values()) for v in kept if v is not None),
        }
        return [tracker for tracker, run in runs.items() if run]

    return trackers_in_use
