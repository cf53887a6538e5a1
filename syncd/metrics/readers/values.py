"""One spelling for each value, and the rules for finding a row's step and time."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from syncd.metrics.readers import limits
from syncd.metrics.readers.protocol import Record, Value

STEP_KEYS = (
    "step",
    "global_step",
    "_step",
    "training_iteration",
    "total_timesteps",
    "timesteps_total",
    "train_step",
    "steps",
    "iteration",
    "iter",
    "epoch",
    "epochs",
    "episode",
)
"""The best first. They match in any case, and as the last part of `time/total_timesteps`."""

_TIME_KEYS = ("timestamp", "_timestamp", "wall_time", "time")
_STEP_RANKS = {key: rank for rank, key in enumerate(STEP_KEYS)}
_STEP_FOLDERS = ("", "time", "train", "trainer")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"NaN|-?(Infinity|(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][+-][0-9]+)?)")
_DECODER = json.JSONDecoder(strict=False)
_TOO_DEEP = f"it is nested more than {limits.DEPTH} levels deep"


class BrokenRecordError(ValueError):
    """A record cannot be read. The message gives the cause."""


def number(value: int | float) -> int | float:
    """Whole numbers are ints, so that a row is the same whether its file says `1` or `1.0`."""
    if -(2**63) <= value < 2**63:
        return int(value) if value == int(value) else value
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def text(value: str) -> str:
    """Bounded, encodable as UTF-8, and without the NULs that databases refuse."""
    value = value[: limits.TEXT_LENGTH].replace("\0", "")
    return value if value.isascii() else _SURROGATE.sub("\ufffd", value)


def parse_json(source: str) -> Any:
    """With the bare `NaN` and `Infinity` that Python writes."""
    try:
        return _DECODER.decode(source)
    except RecursionError:
        raise BrokenRecordError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}" if "\n" in source else f"column {error.colno}"
        raise BrokenRecordError(
            f"it is not JSON at {where}: {error.msg.removesuffix(' at')}"
        ) from None
    except ValueError:
        raise BrokenRecordError("it holds a number with thousands of digits") from None


def parse_object(source: str) -> dict[str, Any]:
    if not isinstance(parsed := parse_json(source), dict):
        raise BrokenRecordError("it is not a JSON object")
    return parsed


def leaves(tree: Mapping[Any, Any], stop_at: str | None = None) -> Iterator[tuple[str, Any]]:
    """Whatever is not a mapping in nested mappings, with the keys joined by `/`.

    A mapping that has the key `stop_at` is a leaf too.
    """
    stack = [("", iter(tree.items()))]
    visited = 0
    while stack:
        prefix, items = stack[-1]
        for key, value in items:
            name = f"{prefix}{key}"
            visited += 1
            if visited > limits.VALUES:
                raise BrokenRecordError(f"it has more than {limits.VALUES} values")
            if len(name) > limits.KEY_LENGTH:
                raise BrokenRecordError(f"a key is longer than {limits.KEY_LENGTH} characters")
            if isinstance(value, dict) and not (stop_at and stop_at in value):
                if len(stack) == limits.DEPTH:
                    raise BrokenRecordError(_TOO_DEEP)
                stack.append((f"{name}/", iter(value.items())))
                break
            yield text(name), value
        else:
            stack.pop()


def flatten(tree: Mapping[Any, Any]) -> dict[str, Value]:
    """The values of a row. Nulls, empty strings and lists are left out; `"0.5"` is a number."""
    values: dict[str, Value] = {}
    for name, value in leaves(tree):
        if isinstance(value, bool):
            values[name] = value
        elif isinstance(value, int | float):
            values[name] = number(value)
        elif isinstance(value, str) and value:
            values[name] = number(json.loads(value)) if _NUMBER.fullmatch(value) else text(value)
    return values


def find_step_key(keys: Iterable[str]) -> str | None:
    """The key that is most likely the trainer's step."""
    ranked = []
    for key in keys:
        folder, _, name = key.lower().rpartition("/")
        rank = _STEP_RANKS.get(name.replace(" ", "_"))
        if rank is not None and folder in _STEP_FOLDERS:
            ranked.append((rank, len(key), key))
    return min(ranked)[2] if ranked else None


def as_step(value: object) -> int | None:
    return value if type(value) is int else None


def as_time(value: object) -> float | None:
    """Seconds since the epoch, from seconds or milliseconds. Durations are too small to pass."""
    if isinstance(value, int | float):
        for scale in (1, 1000):
            if 1e9 * scale <= value < 1e10 * scale:
                return value / scale
    return None


def make_record(
    values: Mapping[str, Value], step_key: str | None, *, restarted: bool = False
) -> Record:
    step = None if step_key is None else as_step(values.get(step_key))
    time = next(filter(None, (as_time(values.get(key)) for key in _TIME_KEYS)), None)
    return Record(values, step, time, restarted, step_key)
