"""A run's extras in MLflow's terms."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from syncd.metrics import Attempt, Extras, Gpu, Sample
from syncd_mlflow.api import Point
from syncd_mlflow.names import UNSET

ATTEMPTS = "syncd.attempt."
COUNTED = "system/cpu_utilization_percentage"
SOURCE, USER = "mlflow.source.name", "mlflow.user"

_ALERT = "syncd.alert"
_MEGABYTE = 1e6


def attempt_tags(extras: Extras) -> dict[str, str]:
    return {
        f"{ATTEMPTS}{datetime.fromtimestamp(attempt.started, UTC):%Y%m%d-%H%M%S}": json.dumps(
            dict(attempt.facts)
        )
        for attempt in extras.attempts
    }


def current_tags(extras: Extras, shown: Mapping[str, str]) -> dict[str, str]:
    """MLflow's pages show those that start with `mlflow.` in places of their own."""
    tags = {}
    if extras.alert or _ALERT in shown:
        tags[_ALERT] = extras.alert or UNSET
    for attempt in extras.attempts[-1:]:
        known = {
            USER: attempt.facts.get("user"),
            SOURCE: _program(attempt),
            "mlflow.source.type": "LOCAL",
            "mlflow.source.git.commit": attempt.facts.get("commit"),
        }
        tags |= {name: value for name, value in known.items() if value}
    return tags


def system_points(sample: Sample, step: int) -> list[Point]:
    """Named as by MLflow's own monitor, whose steps count the samples too."""
    values = {
        "cpu_utilization_percentage": sample.cpu_percent,
        "system_memory_usage_megabytes": sample.memory_used / _MEGABYTE,
        "system_memory_usage_percentage": _percent(sample.memory_used, sample.memory_total),
        "disk_usage_megabytes": sample.disk_used / _MEGABYTE,
        "disk_available_megabytes": (sample.disk_total - sample.disk_used) / _MEGABYTE,
        "disk_usage_percentage": _percent(sample.disk_used, sample.disk_total),
        "network_transmit_megabytes": sample.network_sent / _MEGABYTE,
        "network_receive_megabytes": sample.network_received / _MEGABYTE,
    }
    for gpu in sample.gpus:
        values |= {f"gpu_{gpu.index}_{name}": value for name, value in _of_gpu(gpu).items()}
    return [
        Point(f"system/{name}", float(value), int(sample.time * 1000), step)
        for name, value in values.items()
        if value is not None
    ]


def _of_gpu(gpu: Gpu) -> dict[str, float | None]:
    return {
        "utilization_percentage": gpu.percent,
        "memory_usage_megabytes": gpu.memory_used and gpu.memory_used / _MEGABYTE,
        "memory_usage_percentage": _percent(gpu.memory_used, gpu.memory_total),
        "power_usage_watts": gpu.watts,
        "power_usage_percentage": _percent(gpu.watts, gpu.most_watts),
    }


def _percent(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None


def _program(attempt: Attempt) -> str | None:
    words = attempt.facts.get("command", "").split()
    return next((word for word in words if word.endswith(".py")), words[0] if words else None)
