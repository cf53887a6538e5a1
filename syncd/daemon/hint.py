"""Tells a user whose run stays empty where rows could come from."""

import logging

from syncd.base.timing import Deadline
from syncd.config.settings import Settings
from syncd.metrics import MetricsPipeline

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 600.0


class RowsHint:
    """It looks once: ten minutes after the start, or at the end."""

    def __init__(self, settings: Settings, metrics: MetricsPipeline) -> None:
        self._settings, self._metrics = settings, metrics
        self._patience = Deadline(_PATIENCE_SECONDS)
        sends_rows = settings.track and not (settings.node_rank or settings.trainer_tracks)
        self._has_looked = not sends_rows

    def look(self, *, is_last: bool = False) -> None:
        if self._has_looked or not (is_last or self._patience.is_over()):
            return
        self._has_looked = True
        runs = (run for of_a_trial in self._metrics.status().values() for run in of_a_trial)
        has_rows = any(run.delivered or run.pending or run.refused for run in runs)
        if not (has_rows or self._metrics.problems()):
            log.info("no rows were found for the tracker; %s", self._advice())

    def _advice(self) -> str:
        if self._settings.parse:
            return (
                "`syncd watch ROOT --dry-run --parse ...` shows what --parse makes of a .log file"
            )
        where = "" if self._settings.has_command else " to a .log file in the root"
        return (
            f"if the trainer prints its metrics{where}, give --parse auto; "
            "if it writes them to a file, name that with --metrics"
        )
