"""A history that is saved as one JSON value: a list of rows, lists by key, or Sacred's series."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import msgspec

from syncd.base.text import decode
from syncd.capture.logs import reader_of
from syncd.capture.trial import Trial
from syncd.errors import SyncdError
from syncd.metrics.readers import axis, limits, names
from syncd.metrics.readers.protocol import Batch, ReadRequest, Record, Skipped
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import (
    BrokenRecordError,
    as_step,
    find_step_key,
    flatten,
    make_record,
    parse_json,
)

_NAMED_AS_A_LOG = re.compile(
    r"(?<![a-z])(metrics?|history|progress|scalars|logs?|loss(es)?|rewards?|curves?)(?![a-z])"
)
_MAY_BE_A_LOG = re.compile(r"(?<![a-z])(results?|stats|train(ing)?)(?![a-z])")
_HOLDS_THE_ROWS = re.compile(r"((log|train(ing)?)_)?history|metrics|logs?|rows|records|results")
_INDEX = re.compile(r"[0-9]{1,18}")
_STEP_KEY = "step"
_ROWS_AT_ONCE = 5000
_ROWS_THAT_TELL = 200
_START_BYTES = 64 * 1024
_MOST_BATCHES = 4096


@dataclass(frozen=True)
class _Table:
    """Rows that count their steps together. Each is made only when it is asked for."""

    length: int
    row: Callable[[int], object]
    prefix: str = ""

    steps: Sequence[object] | None = None
    """For rows that name no step."""

    times: Sequence[object] = ()


class HistoryReader:
    # After all that is written as the training goes, since this often comes at its end.
    rank = 55

    def claims(self, path: str) -> bool:
        stem, _, extension = names.file_name(path).lower().rpartition(".")
        return extension == "json" and bool(
            _NAMED_AS_A_LOG.search(stem) or (_MAY_BE_A_LOG.search(stem) and "state" not in stem)
        )

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        own = (p for p in paths if not (names.is_in_checkpoint(p) or names.is_named_as_examples(p)))
        return [path for path in own if is_one(trial, path)]

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        done = msgspec.msgpack.decode(request.memo, type=int) if request.memo else 0
        try:
            data = _content(file)
            tables = _tables_in(data, _stem(request.path))
        except BrokenRecordError as error:
            if not request.closed:
                return Batch((), request.offset, request.memo)
            raise SyncdError(f"cannot read {request.path}: {error}", "save it again") from None
        records: list[Record] = []
        skipped, before, step_key = [], 0, None
        for table in tables:
            wanted = range(max(0, done - before), min(table.length, done + _ROWS_AT_ONCE - before))
            key = _step_key(table, request.step_key) if wanted else None
            for index in wanted:
                try:
                    records += filter(None, [_record(table, index, key)])
                except BrokenRecordError as error:
                    skipped.append(Skipped(before + index + 1, str(error)))
            before, step_key = before + table.length, step_key or key
        if done >= before:
            return Batch((), request.offset, request.memo)
        # A list that grows keeps its bytes up to its last row, so only new rows are read then.
        end = len(data.rstrip().removesuffix(b"]").rstrip())
        done = min(before, done + _ROWS_AT_ONCE)
        # Rows are not in the order of the bytes. With the offset near the end, a rewrite shows.
        offset = max(request.offset + 1, end if done == before else end - _MOST_BATCHES)
        return Batch(records, offset, msgspec.msgpack.encode(done), skipped, step_key)


def is_one(trial: Trial, path: str) -> bool:
    """Whether a file holds a history. Without a step, its name has to say so."""
    return bool(keys_of(trial, path))


def keys_of(trial: Trial, path: str) -> frozenset[str]:
    return _look(trial, path, None).keys


def step_key_of(trial: Trial, path: str, chosen: str | None) -> str | None:
    return _look(trial, path, chosen).step_key


class _Looks(NamedTuple):
    keys: frozenset[str] = frozenset()
    step_key: str | None = None


def _look(trial: Trial, path: str, step_key: str | None) -> _Looks:
    looker = _Looker(_stem(path), step_key)
    return cached_by_stat(trial.directory / path, trial.files[path], looker) or _Looks()


@dataclass(frozen=True)
class _Looker:
    """Equal for equal questions, so that `cached_by_stat` knows its answers again."""

    stem: str
    step_key: str | None = None

    def __call__(self, file: BinaryIO) -> _Looks | None:
        start = decode(file.read(_START_BYTES)).lstrip()
        if reader_of(f"{self.stem}.json") == "jsonl" and _is_a_first_line(start):
            return None
        if not start.startswith(("[", "{")) or re.search(r"\}\s*\n\s*\{", start):
            return None  # JSON Lines
        is_named = _NAMED_AS_A_LOG.search(self.stem)
        try:
            tables = _tables_in(_content(file), self.stem)
        except BrokenRecordError:
            if is_named and "[" in start:
                raise
            return None
        step_keys = [_step_key(table, self.step_key) for table in tables]
        keys = {t.prefix + key for t in tables for row in _first(t) for key in row.values}
        step_key = next(filter(None, step_keys), None)
        return (
            _Looks(frozenset(keys - {*step_keys}), step_key) if is_named or step_key else _Looks()
        )


def _is_a_first_line(start: str) -> bool:
    """Whether a file that may be JSON Lines starts with a whole row. `json.dump` ends no line."""
    line, end, _ = start.partition("\n")
    with suppress(BrokenRecordError):
        return bool(end) and _has_numbers(parse_json(line))
    return False


def _stem(path: str) -> str:
    return names.file_name(path).lower().removesuffix(".json")


def _content(file: BinaryIO) -> bytes:
    if file.seek(0, io.SEEK_END) > limits.RECORD_BYTES:
        raise BrokenRecordError(
            f"it is larger than {limits.RECORD_BYTES // 2**20} MiB, which only JSON Lines may be"
        )
    file.seek(0)
    return file.read(limits.RECORD_BYTES)


@lru_cache(1)  # a long history comes in many batches
def _tables_in(data: bytes, stem: str) -> list[_Table]:
    if not (source := decode(data).strip(" \t\r\n\0\x1a")):
        return []
    tree = parse_json(source)
    if _is_series(tree):
        tree = {stem: tree}
    columns: dict[tuple[str, object], dict[str, Sequence[object]]] = defaultdict(dict)
    tables = list(_walk(tree, "", columns))
    # Lists of other lengths were logged at another pace, and have no row in common.
    return tables + [_of_columns(*where, lists) for where, lists in columns.items()]


def _walk(
    node: object, path: str, columns: dict[tuple[str, object], dict[str, Sequence[object]]]
) -> Iterator[_Table]:
    """The tables of rows below a node. Lists of numbers go to `columns`."""
    if path.count("/") > limits.DEPTH:
        raise BrokenRecordError(f"it is nested more than {limits.DEPTH} levels deep")
    folder, _, name = path.removesuffix("/").rpartition("/")
    steps = None
    if isinstance(node, dict) and node and all(map(_INDEX.fullmatch, node)):
        node, steps = list(node.values()), tuple(map(int, node))  # as pandas writes, or by epoch
    if isinstance(node, dict):
        if _is_sacreds(node):
            yield _of_sacred(path.removesuffix("/"), node)
            return
        for key, value in node.items():
            is_wrapper = not path and _HOLDS_THE_ROWS.fullmatch(key) and not _is_series(value)
            if key not in {"config", "params", "args", "hparams"}:
                yield from _walk(value, "" if is_wrapper else f"{path}{key}/", columns)
    elif isinstance(node, list) and _is_series(node):
        columns[folder and f"{folder}/", steps or len(node)][name] = node
    elif isinstance(node, list) and any(map(_has_numbers, node[:_ROWS_THAT_TELL])):
        yield _Table(len(node), node.__getitem__, path, steps)


def _is_series(node: object) -> bool:
    if not isinstance(node, list):
        return False
    values = flatten(dict(enumerate(node[:_ROWS_THAT_TELL])))
    return any(key.isdigit() and not isinstance(value, str) for key, value in values.items())


def _has_numbers(row: object) -> bool:
    return isinstance(row, dict) and not all(isinstance(v, str) for v in flatten(row).values())


def _is_sacreds(node: Mapping[str, Any]) -> bool:
    steps, values = node.get("steps"), node.get("values")
    return isinstance(steps, list) and isinstance(values, list) and len(steps) == len(values)


def _of_sacred(name: str, series: Mapping[str, Any]) -> _Table:
    def row(index: int) -> dict[str, object]:
        value = series["values"][index]  # NumPy's numbers may be wrapped
        value = value.get("value") if isinstance(value, dict) else value
        key = f"{name}.1" if name == _STEP_KEY else name or "value"
        return {_STEP_KEY: series["steps"][index], key: value}

    times = series.get("timestamps")
    return _Table(len(series["steps"]), row, times=times if isinstance(times, list) else ())


def _of_columns(prefix: str, index: object, lists: Mapping[str, Sequence[object]]) -> _Table:
    length = len(next(iter(lists.values())))
    steps = index if isinstance(index, tuple) else range(length)
    return _Table(length, lambda at: {key: lists[key][at] for key in lists}, prefix, steps)


def _first(table: _Table) -> list[Record]:
    first = []
    for index in range(min(table.length, _ROWS_THAT_TELL)):
        with suppress(BrokenRecordError):
            first.append(Record(flatten(_row(table, index))))
    return first


def _step_key(table: _Table, chosen: str | None) -> str | None:
    first = _first(table)
    if chosen and any(chosen in record.values for record in first):
        return chosen
    by_name = find_step_key(axis.counters(first))
    key = axis.better_step_key(first, by_name) or by_name
    return None if key == axis.ROW_NUMBER else key


def _row(table: _Table, index: int) -> dict[str, Any]:
    if not isinstance(row := table.row(index), dict):
        raise BrokenRecordError("that item of the list is not a JSON object")
    return row


def _record(table: _Table, index: int, step_key: str | None) -> Record | None:
    if (values := flatten(_row(table, index))).keys() <= {step_key}:
        return None
    record = make_record(values, step_key)
    if step_key is None:
        record = replace(record, step=as_step(table.steps[index]) if table.steps else index)
    named = {(k if k == step_key else table.prefix + k): value for k, value in values.items()}
    time = _utc(table.times[index]) if index < len(table.times) else record.time
    return replace(record, values=named, time=time)


def _utc(timestamp: object) -> float | None:
    try:
        when = datetime.fromisoformat(str(timestamp))
    except ValueError:
        return None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
