"""From logs to rows to trackers. These names are all that a tracker plugin needs."""

from syncd.metrics.identity import Experiment, run_key
from syncd.metrics.pipeline import MetricsPipeline
from syncd.metrics.protocol import (
    Checkpoint,
    Claim,
    Details,
    Media,
    Receipt,
    Row,
    RowRefusedError,
    Run,
    RunLostError,
    RunView,
    Tracker,
    TrackerBusyError,
    TrackerDeniedError,
    TrackerUrl,
)
from syncd.metrics.status import RunPlan
from syncd.metrics.trackers import check_tracker, trainer_environment
from syncd.status import RunStatus, State

__all__ = [
    "Checkpoint",
    "Claim",
    "Details",
    "Experiment",
    "Media",
    "MetricsPipeline",
    "Receipt",
    "Row",
    "RowRefusedError",
    "Run",
    "RunLostError",
    "RunPlan",
    "RunStatus",
    "RunView",
    "State",
    "Tracker",
    "TrackerBusyError",
    "TrackerDeniedError",
    "TrackerUrl",
    "check_tracker",
    "run_key",
    "trainer_environment",
]
