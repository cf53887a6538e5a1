"""The log that W&B's SDK writes in offline mode: its rows, with their images, and its summary."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import msgspec

from syncd.capture import leveldb_log
from syncd.capture.offline_runs import is_slice
from syncd.capture.trial import Trial
from syncd.metrics.readers import limits, names
from syncd.metrics.readers import offline_records as wire
from syncd.metrics.readers.protobuf import Message
from syncd.metrics.readers.protocol import Attachment, Batch, ReadRequest, Record, Skipped
from syncd.metrics.readers.values import BrokenRecordError, as_step, as_time, flatten, leaves

COUNTED = "_step"
"""A batch's `step_key` when the SDK has numbered the rows, from 0 in each slice."""

_STEP_KEY = "step"
_TRAINERS_STEPS = ("trainer/global_step", "train/global_step", "global_step", "step", "train/step")
_MOST_KEYS = 2000


class _Place(msgspec.Struct):
    records: int = 0
    is_told_steps: bool = False
    declared: str | None = None
    step_key: str | None = None

    keys: set[str] = set()
    """Those that have a curve."""


class OfflineReader:
    # Before tables and event files, since the trainer chose what a tracker should show.
    rank = 15

    def claims(self, path: str) -> bool:
        return names.is_offline_log(path)

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        return [
            path
            for path in paths
            if is_slice((trial.directory / path).parent.name)
            and wire.run_of(trial.directory / path, trial.files[path])
        ]

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        offset = request.offset
        resumed = offset and request.memo
        place = msgspec.msgpack.decode(request.memo, type=_Place) if resumed else _Place()
        records: list[Record] = []
        skipped = []
        for offset, payload in leveldb_log.records(
            file, request.offset, limits.RECORD_BYTES, is_closed=request.closed
        ):
            place.records += 1
            try:
                if isinstance(payload, str):
                    raise BrokenRecordError(payload)
                records += _records(Message(payload), place, request)
            except BrokenRecordError as error:
                skipped.append(Skipped(place.records, str(error)))
            if offset - request.offset >= limits.BATCH_BYTES:
                break
        step_key = place.step_key or (_STEP_KEY if place.is_told_steps else COUNTED)
        return Batch(
            records, offset, msgspec.msgpack.encode(place, order="sorted"), skipped, step_key
        )


def _records(record: Message, place: _Place, request: ReadRequest) -> Iterator[Record]:
    if wire.HISTORY in record:
        tree = wire.tree(record.message(wire.HISTORY))
        values, media = _values(tree, request.path)
        if len(place.keys) < _MOST_KEYS:
            place.keys.update(values)
        if place.step_key is None:
            named = (request.step_key, place.declared, *_TRAINERS_STEPS)
            place.step_key = next(
                (k for k in named if k and as_step(values.get(k)) is not None), None
            )
        key = place.step_key or _STEP_KEY
        if values and not place.step_key:
            if _STEP_KEY in values:  # it is no whole number
                values[f"{_STEP_KEY}.1"] = values[_STEP_KEY]
            values[key] = wire.step_of(record.message(wire.HISTORY))
        if values:
            time = as_time(tree.get("_timestamp"))
            yield Record(values, as_step(values.get(key)), time, False, key, media)
    elif wire.SUMMARY in record and wire.is_from_the_script(record):
        # Under the name of a curve, it would be a further point of it.
        tree = wire.tree(record.message(wire.SUMMARY))
        curves = {key.partition("/")[0] for key in place.keys} | place.keys
        renamed = {(f"summary/{k}" if k in curves else k): value for k, value in tree.items()}
        values, media = _values(renamed, request.path)
        if values:
            yield Record(values, media=media)
    else:
        place.is_told_steps |= wire.says_that_steps_are_given(record)
        place.declared = wire.axis_of_all(record) or place.declared


def _values(
    tree: Mapping[str, Any], log: str
) -> tuple[dict[str, Any], dict[str, Sequence[Attachment]]]:
    """Without the SDK's own keys. The value of an image names its files, which hold its hash."""
    plain: dict[str, Any] = {}
    media: dict[str, Sequence[Attachment]] = {}
    for key, value in sorted(leaves(tree, stop_at="_type"), key=lambda pair: pair[0]):
        if key.startswith("_"):
            continue
        if not isinstance(value, dict):
            plain[key] = value
        elif found := _attachments(value, posixpath.join(posixpath.dirname(log), "files")):
            plain[key], media[key] = (
                ":".join(["media", *(names.file_name(str(f.content)) for f in found)]),
                found,
            )
    return flatten(plain), media


def _attachments(value: Mapping[str, Any], folder: str) -> list[Attachment]:
    is_one = value["_type"] == "image-file"
    paths = [value.get("path")] if is_one else value.get("filenames")
    captions = [value.get("caption")] if is_one else value.get("captions")
    if not isinstance(paths, list) or not (is_one or value["_type"] == "images/separated"):
        return []
    captions = captions if isinstance(captions, list) else []
    return [
        Attachment(
            "image",
            posixpath.splitext(path)[1],
            posixpath.join(folder, path),
            str(captions[n]) if n < len(captions) and captions[n] else None,
        )
        for n, path in enumerate(paths)
        if isinstance(path, str) and posixpath.normpath(path).startswith("media/")
    ]
