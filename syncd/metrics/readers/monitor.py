"""Stable-Baselines3's `monitor.csv`: the reward, length and time of each episode."""

import re
from collections.abc import Iterator
from dataclasses import replace

from syncd.capture.trials import is_monitor
from syncd.metrics.readers import names
from syncd.metrics.readers.csv import CsvReader, Table
from syncd.metrics.readers.protocol import Record, Skipped
from syncd.metrics.readers.values import BrokenRecordError, as_step, as_time

COLUMNS = frozenset("rlt")
STEP_KEY = "timesteps"

_STARTED = re.compile(r'"t_start"+: *([0-9]{10}(\.[0-9]+)?)')


class _Episodes(Table):
    started: float = 0.0
    steps: int = 0


class MonitorReader(CsvReader):
    """An episode's step is the sum of the lengths so far, as in the library's own plots."""

    place_type = _Episodes

    def claims(self, path: str) -> bool:
        return is_monitor(names.file_name(path))

    def parse(self, line: str, place: Table, step_key: str | None) -> Iterator[Record | Skipped]:
        assert isinstance(place, _Episodes)
        if started := _STARTED.search(line):
            place.started = float(started[1])
            return
        # Below the header, "#" starts a spreadsheet's error, and that episode's length counts.
        for found in super().parse(f" {line}" if place.columns else line, place, None):
            if isinstance(found, Skipped):
                yield found
                continue
            length, elapsed = as_step(found.values.get("l")), found.values.get("t")
            if length is None or not 0 <= length < 2**40:
                raise BrokenRecordError("its length, under l, is not a whole number")
            place.steps += length
            time = as_time(place.started + elapsed) if isinstance(elapsed, int | float) else None
            values = {STEP_KEY: place.steps, **found.values}
            yield replace(found, values=values, step=place.steps, time=time, step_key=STEP_KEY)


def prefix(path: str) -> str:
    """Each environment counts its own steps, so all but the first get curves of their own."""
    environment = names.file_name(path).lower().removesuffix("monitor.csv").strip("._-")
    own = "" if environment in {"", "0"} else f"{'env' * environment.isdigit()}{environment}/"
    return names.prefix(path[: path.rfind("/") + 1]) + own
