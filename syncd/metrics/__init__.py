"""From logs to rows to trackers. These names are all that a tracker plugin needs."""

from syncd.metrics.identity import Experiment, run_key
from syncd.metrics.pipeline import MetricsPipeline
from syncd.metrics.protocol import (
    Attempt,
    Checkpoint,
    Claim,
    Details,
    Extras,
    Gpu,
    Media,
    Printed,
    Receipt,
    Registration,
    Row,
    RowRefusedError,
    Run,
    RunLostError,
    RunView,
    Sample,
    Tracker,
    TrackerBusyError,
    TrackerDeniedError,
    TrackerUrl,
)
from syncd.metrics.status import RunPlan
from syncd.metrics.trackers import check_tracker, trainer_environment
from syncd.status import RunStatus, State

__all__ = [
    "Attempt",
    "Checkpoint",
    "Claim",
    "Details",
    "Experiment",
    "Extras",
    "Gpu",
    "Media",
    "MetricsPipeline",
    "Printed",
    "Receipt",
    "Registration",
    "Row",
    "RowRefusedError",
    "Run",
    "RunLostError",
    "RunPlan",
    "RunStatus",
    "RunView",
    "Sample",
    "State",
    "Tracker",
    "TrackerBusyError",
    "TrackerDeniedError",
    "TrackerUrl",
    "check_tracker",
    "run_key",
    "trainer_environment",
]
