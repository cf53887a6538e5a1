"""Says why a file that a user may well take for a log is not read."""

import re
from typing import BinaryIO

from syncd.base.text import decode
from syncd.capture.trial import Trial
from syncd.metrics.readers import limits, monitor, names
from syncd.metrics.readers.sampling import SAMPLE_BYTES, Start
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import BrokenRecordError, parse_json

_METRICS_WORD = re.compile(
    r"(?<![a-z])(metrics?|history|progress|scalars|monitor|logs?|loss(es)?|rewards?|curves?)"
    r"(?![a-z])"
)
_SERIES = re.compile(r"\[\s*(\{|-?[0-9]|NaN)")


def sounds_like_metrics(path: str) -> bool:
    return bool(_METRICS_WORD.search(names.file_name(path).lower()))


def why_not_lists(trial: Trial, path: str) -> str | None:
    """For a JSON file that is named like metrics, and has lists of rows or of numbers."""
    if not (path.lower().endswith(".json") and sounds_like_metrics(path)):
        return None
    return cached_by_stat(trial.directory / path, trial.files[path], _fault_of_lists)


def why_not(path: str, start: Start, *, is_missed: bool) -> str | None:
    """`is_missed` says that no better log makes up for a table that is broken or has no step."""
    if names.is_named_as_data(path):
        if start.keys and (start.has_steps or start.better_step_key):
            return "its name or folder suggests examples; if it is a log, give --metrics"
    elif is_missed or sounds_like_metrics(path):
        if (skip := start.first_skipped) and not start.keys:
            return f"it has no row that can be read; on line {skip.line}, {skip.reason}"
        if monitor.MonitorReader().claims(path) and start.keys & monitor.COLUMNS:
            return "its first rows lack a number under r, l or t"
        if start.keys and not (start.has_steps or start.better_step_key):
            return "its rows have no step; if it is a log, give --step-key or --metrics"
    return None


def _fault_of_lists(file: BinaryIO) -> str:
    if not _SERIES.search(decode(start := file.read(SAMPLE_BYTES))):
        return ""
    if len(data := start + file.read(limits.RECORD_BYTES)) > limits.RECORD_BYTES:
        return f"it is larger than {limits.RECORD_BYTES // 2**20} MiB; write one object a line"
    try:
        parse_json(decode(data))
    except BrokenRecordError as error:
        return str(error)
    return "its lists are neither rows nor series; write one object a line, or CSV"
