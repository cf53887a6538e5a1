"""The records of an offline W&B log, and what they say of the run apart from its rows."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from syncd.capture import leveldb_log
from syncd.capture.offline_runs import OfflineRun
from syncd.capture.trial import Stamp
from syncd.metrics.readers import limits
from syncd.metrics.readers.config import flat_config
from syncd.metrics.readers.protobuf import Message
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import BrokenRecordError, parse_json, text

# Field numbers, from the SDK's wandb_internal.proto and wandb_telemetry.proto.
HISTORY, SUMMARY, _CONFIG, _TELEMETRY, _METRIC, _RUN, _EXIT, _SENDER = 2, 3, 5, 11, 12, 17, 18, 200
_ITEM, _ITEM_KEY, _ITEM_NESTED_KEY, _ITEM_JSON = 1, 1, 2, 16
_HISTORY_STEP, _STEP_NUMBER = 2, 1
_RUN_ID, _RUN_CONFIG, _RUN_GROUP, _RUN_NAME, _RUN_NOTES, _RUN_TAGS = 1, 4, 6, 8, 9, 10
_METRIC_GLOB, _METRIC_STEP = 2, 4
_TELEMETRY_FEATURE, _FEATURE_STEPS_GIVEN = 3, 61
_EXIT_CODE = 1

_BYTES_BEFORE_A_ROW = 4 * 1024 * 1024


def tree(items: Message) -> dict[str, Any]:
    """The keys and values of a row, a summary or a config."""
    found: dict[str, Any] = {}
    for item in items.messages(_ITEM):
        *folders, name = item.strings(_ITEM_NESTED_KEY) or [item.string(_ITEM_KEY)]
        node = found
        for folder in folders:
            if not isinstance(node.get(folder), dict):
                node[folder] = {}
            node = node[folder]
        node[name] = parse_json(item.string(_ITEM_JSON) or "null")
    return found


def step_of(history: Message) -> int:
    return history.message(_HISTORY_STEP).integer(_STEP_NUMBER)


def is_from_the_script(record: Message) -> bool:
    """The SDK also writes a summary of its own after each row."""
    return _SENDER in record


def says_that_steps_are_given(record: Message) -> bool:
    features = record.message(_TELEMETRY).message(_TELEMETRY_FEATURE)
    return bool(features.integer(_FEATURE_STEPS_GIVEN))


def axis_of_all(record: Message) -> str | None:
    """The key of `define_metric("*", step_metric=KEY)`."""
    metric = record.message(_METRIC)
    return metric.string(_METRIC_STEP) if metric.string(_METRIC_GLOB) == "*" else None


def run_of(path: Path, stamp: Stamp) -> OfflineRun | None:
    """The run as it was at its first row. None until there is one, or the run has ended."""
    return cached_by_stat(path, stamp, _read_start)


def latest(path: Path, stamp: Stamp) -> OfflineRun | None:
    """The run as it is now. Only records that are new since the last call are read."""
    return cached_by_stat(path, stamp, _follower(path))


def _read_start(file: BinaryIO) -> OfflineRun | None:
    if len(start := file.read(7)) == 7 and not leveldb_log.is_wandb_log(start):
        raise ValueError("it is in no format of W&B that syncd knows; send it with `wandb sync`")
    run = OfflineRun()
    for end, payload in leveldb_log.records(file, 0, limits.RECORD_BYTES):
        run, has_begun = _after(run, payload)
        if has_begun or run.exit_code is not None or end > _BYTES_BEFORE_A_ROW:
            return run
    return None


@dataclass(eq=False)
class _Follower:
    inode: int = 0
    offset: int = 0
    run: OfflineRun = field(default_factory=OfflineRun)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, file: BinaryIO) -> OfflineRun:
        status = os.fstat(file.fileno())
        with self.lock:
            if status.st_ino != self.inode or status.st_size < self.offset:
                self.inode, self.offset, self.run = status.st_ino, 0, OfflineRun()
            for end, payload in leveldb_log.records(file, self.offset, limits.RECORD_BYTES):
                self.offset, self.run = end, _after(self.run, payload)[0]
            return self.run


@lru_cache(4096)
def _follower(path: Path) -> _Follower:
    return _Follower()


def _after(run: OfflineRun, payload: bytes | str) -> tuple[OfflineRun, bool]:
    """The run after a record, and whether that is a row. The reader reports a broken one."""
    with suppress(BrokenRecordError):
        record = Message(payload if isinstance(payload, bytes) else b"")
        if _RUN in record:
            said = record.message(_RUN)
            run = replace(
                _configured(run, said.message(_RUN_CONFIG)),
                id=said.string(_RUN_ID) or run.id,
                name=text(said.string(_RUN_NAME)) or run.name,
                group=text(said.string(_RUN_GROUP)) or run.group,
                notes=text(said.string(_RUN_NOTES)) or run.notes,
                tags=tuple(map(text, said.strings(_RUN_TAGS))) or run.tags,
            )
        elif _CONFIG in record:
            run = _configured(run, record.message(_CONFIG))
        elif _EXIT in record:
            run = replace(run, exit_code=record.message(_EXIT).integer(_EXIT_CODE))
        return run, HISTORY in record
    return run, False


def _configured(run: OfflineRun, update: Message) -> OfflineRun:
    settings = {key: value for key, value in tree(update).items() if key != "_wandb"}
    return replace(run, config={**run.config, **flat_config(settings)})
