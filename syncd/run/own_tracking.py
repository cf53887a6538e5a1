"""What `syncd run` does for trackers: it describes attempts, and leads trainers to their runs."""

import shlex
from collections.abc import Sequence

from syncd.config.settings import Settings
from syncd.errors import UsageError
from syncd.metrics import Attempt, Experiment, run_key, trainer_environment
from syncd.metrics.origin import attempt_here


def require_tracker(settings: Settings) -> None:
    if not settings.track:
        raise UsageError(
            "no tracker is named", "give --track wandb://ENTITY/PROJECT or mlflow://EXPERIMENT"
        )


def attempt_of(number: int, arguments: Sequence[str], **facts: str | None) -> Attempt:
    """What the runs show of an attempt that begins now, with any further facts."""
    return attempt_here(attempt=str(number), command=shlex.join(arguments), **facts)


def run_variables(settings: Settings, experiment: str | None) -> dict[str, str]:
    """Finds or creates the run that syncd would feed if the root were the trial."""
    if not experiment:
        raise UsageError(
            "there is nothing to know the run by", "give --to STORE or --experiment NAME"
        )
    key = run_key(Experiment(experiment, experiment), settings.trial or "")
    return trainer_environment(settings.track, key, settings.trial or experiment)
