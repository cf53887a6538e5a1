"""For trainers that log to a tracker by themselves: the variables that lead to one stable run."""

from syncd.config.settings import Settings
from syncd.errors import UsageError
from syncd.metrics import Experiment, run_key, trainer_environment


def require_tracker(settings: Settings) -> None:
    if not settings.track:
        raise UsageError(
            "no tracker is named", "give --track wandb://ENTITY/PROJECT or mlflow://EXPERIMENT"
        )


def run_variables(settings: Settings, experiment: str | None) -> dict[str, str]:
    """Finds or creates the run that syncd would feed if the root were the trial."""
    if not experiment:
        raise UsageError(
            "there is nothing to know the run by", "give --to STORE or --experiment NAME"
        )
    key = run_key(Experiment(experiment, experiment), settings.trial or "")
    return trainer_environment(settings.track, key, settings.trial or experiment)
