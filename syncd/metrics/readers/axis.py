"""Checks a log's step against its first rows, and finds a better one where the name misleads."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from syncd.metrics.readers.protocol import Record
from syncd.metrics.readers.values import STEP_KEYS, as_step, find_step_key

_FOLDER = r"((time|train|trainer)/)?"
_UNIT = r"((time)?steps?|iters?|itr|iterations?|updates?|frames|interacts|interactions)"
_COUNTER = re.compile(
    rf"{_FOLDER}((total|num|n)?(current|cur|completed|global|train(ing)?|env(ironment)?|agent"
    rf"|optim(izer)?|grad(ient)?|update)+{_UNIT}|timesteps?|itr|batchidx"
    r"|(step|iter)(num|idx|count))"
)
# These name a setting as often as a counter, so they must be seen to grow.
_COUNTER_OR_SETTING = re.compile(rf"{_FOLDER}((total|num|n)?{_UNIT}|batch)")
_ROUND = re.compile(rf"{_FOLDER}(epochs?|episode)")
_ROWS_THAT_TELL = 3

ROW_NUMBER = "#"
"""In place of a key, for a log whose only counter is a fraction of an epoch."""

_Trend = Literal["grows", "unknown", "unfit"]


def counts_rounds(key: str) -> bool:
    """Whether a key counts epochs or episodes, each of which may hold many steps."""
    return bool(_ROUND.fullmatch(key.lower()))


def epoch_of(record: Record) -> int | None:
    return as_step(record.values.get("epoch", record.values.get("Epoch")))


def counters(records: Sequence[Record]) -> frozenset[str]:
    """The keys that are named like a step, and hold a whole number in some row."""
    values = [pair for record in records for pair in record.values.items()]
    keys = {key for key, value in values if as_step(value) is not None}
    fractions = {key for key, value in values if isinstance(value, float) and math.isfinite(value)}
    by_row = [ROW_NUMBER] if any(map(counts_rounds, fractions)) else []
    return frozenset([*by_row, *(key for key in keys if _rank(key) is not None)])


def better_step_key(records: Sequence[Record], by_name: str | None) -> str | None:
    """The key to use in place of the one that the reader took by its name; None if that will do."""
    found = counters(records)
    trends = {key: _trend(records, key) for key in found - {ROW_NUMBER}}
    is_sound = by_name is not None and trends.get(by_name, "unfit") != "unfit"
    if is_sound and not counts_rounds(by_name or ""):
        return None

    def rows_with(key: str | None) -> int:
        return sum(key in record.values for record in records)

    fit = [
        key
        for key, trend in trends.items()
        if (trend == "grows" or (trend == "unknown" and not _may_be_a_setting(key)))
        and 2 * rows_with(key) >= rows_with(by_name)
        and not (is_sound and counts_rounds(key))
    ]
    by_row = ROW_NUMBER in found and not is_sound and counts_rounds(by_name or "epoch")
    last_resort = ROW_NUMBER if by_row else None
    return min(fit, key=lambda key: (counts_rounds(key), _rank(key), key), default=last_resort)


def _squeezed(key: str) -> str:
    return re.sub(r"[_ -]", "", key.lower())


def _rank(key: str) -> int | None:
    if find_step_key([key]):
        return STEP_KEYS.index(key.lower().rpartition("/")[2].replace(" ", "_"))
    if _COUNTER.fullmatch(_squeezed(key)):
        return len(STEP_KEYS)
    return len(STEP_KEYS) + 1 if _COUNTER_OR_SETTING.fullmatch(_squeezed(key)) else None


def _may_be_a_setting(key: str) -> bool:
    return _rank(key) == len(STEP_KEYS) + 1 or key.lower() in {"steps", "epochs"}


def _trend(records: Sequence[Record], key: str) -> _Trend:
    # Only rows with the same keys are compared: evaluations may count in their own way.
    kinds: dict[frozenset[str], list[tuple[int, int]]] = {}
    for record in records:
        if (step := as_step(record.values.get(key))) is not None:
            kinds.setdefault(frozenset(record.values), []).append((epoch_of(record) or 0, step))
        elif isinstance(record.values.get(key), float) and counts_rounds(key):
            return "unfit"
    pairs = [pair for points in kinds.values() for pair in pairwise(points)]
    rises = sum(after[1] > before[1] for before, after in pairs)
    # One fall is a resumed run, and one at a new epoch is a count within the epoch.
    falls = sum(after[1] < before[1] and after[0] == before[0] for before, after in pairs)
    if falls > 1 and 2 * falls > rises:
        return "unfit"
    if rises:
        return "grows"
    return "unfit" if len(pairs) + 1 >= _ROWS_THAT_TELL else "unknown"
