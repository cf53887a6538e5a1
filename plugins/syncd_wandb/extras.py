"""A run's extras in W&B's terms. All go with the posts of rows, and so take no query."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from syncd.metrics import Extras, Gpu, Printed, Sample

_ALERT, _CHECKPOINT, _ATTEMPT = "syncd/alert", "syncd/checkpoint", "syncd/attempt/"
_CONSOLES = "_syncd_console"
_NO_ALERT = "-"
_MOST_CONSOLES = 50
_MIB, _GIB = 2**20, 2**30


class Summary:
    """syncd's keys in a run's summary: as the server had them, and then as they were written."""

    def __init__(self, shown: Mapping[str, Any]) -> None:
        self._values = {key: shown[key] for key in shown if key.startswith(("syncd/", "_syncd_"))}

    @property
    def printed(self) -> dict[str, int]:
        """By console, the one that was last printed to coming last."""
        try:
            return msgspec.convert(json.loads(self._values.get(_CONSOLES, "")), dict[str, int])
        except (ValueError, TypeError, msgspec.ValidationError):
            return {}

    def changes(self, extras: Extras) -> dict[str, str]:
        wanted = {}
        for attempt in extras.attempts:
            when = datetime.fromtimestamp(attempt.started, UTC)
            wanted[f"{_ATTEMPT}{when:%Y%m%d-%H%M%S}"] = json.dumps(dict(attempt.facts))
        if extras.checkpoint:
            wanted[_CHECKPOINT] = extras.checkpoint.url
        if extras.alert or _ALERT in self._values:
            wanted[_ALERT] = extras.alert or _NO_ALERT
        wanted = {key: _text(value) for key, value in wanted.items()}
        return {key: value for key, value in wanted.items() if self._values.get(key) != value}

    def write(self, target: Any, changes: Mapping[str, str]) -> None:
        if changes:
            target.summary.update(dict(changes))
            self._values |= changes

    def print(self, run: Any, printed: Printed) -> None:
        """W&B has one log for a run, so a heading tells its consoles apart."""
        ends = self.printed
        is_continued = [*ends][-1:] == [printed.console]
        run.write_logs(_text(("" if is_continued else f"=== {printed.console}\n") + printed.text))
        ends.pop(printed.console, None)
        newest = [*ends.items(), (printed.console, printed.end)][-_MOST_CONSOLES:]
        self.write(run, {_CONSOLES: json.dumps(dict(newest))})


def publish(run: Any, sample: Sample) -> None:
    """As the SDK's own monitor does. It has no public way to."""
    interface = run._interface
    stats = interface._make_stats(system_metrics(sample))
    stats.timestamp.FromMilliseconds(int(sample.time * 1000))
    interface._publish(interface._make_record(stats=stats))


def system_metrics(sample: Sample) -> dict[str, float]:
    disk = _text(sample.disk)
    values = {
        "cpu": sample.cpu_percent,
        "memory_percent": _percent(sample.memory_used, sample.memory_total),
        "proc.memory.availableMB": (sample.memory_total - sample.memory_used) / _MIB,
        f"disk.{disk}.usageGB": sample.disk_used / _GIB,
        f"disk.{disk}.usagePercent": _percent(sample.disk_used, sample.disk_total),
        "network.sent": sample.network_sent,
        "network.recv": sample.network_received,
    }
    for gpu in sample.gpus:
        values |= {f"gpu.{gpu.index}.{name}": value for name, value in _of_gpu(gpu).items()}
    return {name: value for name, value in values.items() if value is not None}


def _of_gpu(gpu: Gpu) -> dict[str, float | None]:
    return {
        "gpu": gpu.percent,
        "memoryAllocated": _percent(gpu.memory_used, gpu.memory_total),
        "memoryAllocatedBytes": gpu.memory_used,
        "powerWatts": gpu.watts,
        "powerPercent": _percent(gpu.watts, gpu.most_watts),
        "enforcedPowerLimitWatts": gpu.most_watts,
        "temp": gpu.celsius,
    }


def _percent(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
