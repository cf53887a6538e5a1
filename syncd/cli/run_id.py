"""syncd run-id"""

import logging
import shlex

from syncd.base.redaction import redact
from syncd.cli._options import SYNCING, JsonOption, with_settings
from syncd.cli._terminal import print_json, say
from syncd.config.settings import Settings

PANEL = SYNCING
EXAMPLE = "syncd run-id --to s3://bucket/bert --track wandb://team/bert > run.env"

log = logging.getLogger(__name__)


@with_settings("run-id", "to", "track", "experiment", "trial")
def command(options: dict[str, object], as_json: JsonOption = False) -> None:
    """Print the variables that lead a trainer's own logging to one stable run."""
    from syncd.run.own_tracking import require_tracker, run_variables
    from syncd.snapshotter.pipeline import writer_name
    from syncd.store import Store

    settings = Settings.of(".", options)
    require_tracker(settings)
    experiment = settings.experiment
    if settings.to:
        with Store(settings.to) as store:
            writer = store.writer(writer_name(settings.root), experiment=experiment)
            experiment = writer.experiment.name
    variables = run_variables(settings, experiment)
    for name in [name for name, value in variables.items() if redact(value) != value]:
        log.warning("%s holds a secret and is not printed; set it for the trainer yourself", name)
        del variables[name]
    if as_json:
        print_json(variables)
        return
    for name, value in variables.items():
        say(f"{name}={shlex.quote(value)}")
