"""TensorBoard event files. Each event with scalars is one row, and so is one with images or text.

Events of one step are not merged: no mark says that a step is complete, so the merged row would
depend on where the file was cut.
"""

import hashlib
import html
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec

from syncd.base.redaction import redact_setting
from syncd.capture.logs import reader_of
from syncd.capture.trial import Trial
from syncd.metrics.readers import limits, names, tfrecord
from syncd.metrics.readers.protobuf import Message
from syncd.metrics.readers.protocol import Attachment, Batch, ReadRequest, Record, Skipped, Value
from syncd.metrics.readers.values import BrokenRecordError, as_time, number, parse_object, text

_STEP_KEY = "step"
_TRAINER_ARGUMENTS = "args/text_summary"  # Hugging Face's only copy of them that is not a pickle.
_MODEL_CONFIG = "model_config/text_summary"
_IMAGE_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8\xff": ".jpg", b"GIF8": ".gif"}
_CONFIG_TAGS = re.compile(f"_hparams_/session_start_info|{_TRAINER_ARGUMENTS}".encode())

# Field numbers, from TensorBoard's event.proto, summary.proto, tensor.proto and plugin_data.proto.
_EVENT_TIME, _EVENT_STEP, _EVENT_SUMMARY, _EVENT_SESSION_LOG = 1, 2, 5, 7
_SESSION_STATUS, _SESSION_STARTED = 1, 1
_SUMMARY_VALUE = 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR, _VALUE_METADATA = 1, 2, 8, 9
_VALUE_IMAGE, _IMAGE_ENCODED = 4, 4
_METADATA_PLUGIN, _PLUGIN_NAME, _PLUGIN_CONTENT = 1, 1, 2
_TENSOR_TYPE, _TENSOR_SHAPE, _TENSOR_CONTENT, _TENSOR_STRING, _TENSOR_HALVES = 1, 2, 4, 8, 13
_SHAPE_DIMENSION, _DIMENSION_SIZE = 2, 1
_HPARAMS_SESSION_START, _SESSION_HPARAMS, _ENTRY_KEY, _ENTRY_VALUE = 3, 1, 1, 2
_HPARAM_NUMBER, _HPARAM_STRING, _HPARAM_BOOL = 2, 3, 4

# By data type: the `struct` code of the raw content, and the field that is used instead of it.
_TENSOR_TYPES = {1: ("f", 5), 2: ("d", 6), 3: ("i", 7), 9: ("q", 10), 19: ("e", _TENSOR_HALVES)}


class _Place(msgspec.Struct):
    events: int = 0
    has_rows: bool = False
    restarted: bool = False
    in_damage: bool = False


class TensorBoardReader:
    rank = 40

    def claims(self, path: str) -> bool:
        name = names.file_name(path)
        return reader_of(name) == "tensorboard" and not name.endswith(
            (".profile-empty", ".tmp", ".gz")
        )

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        return [path for path in paths if not names.is_in_checkpoint(path)]

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        offset = request.offset
        resumed = offset and request.memo
        place = msgspec.msgpack.decode(request.memo, type=_Place) if resumed else _Place()
        records, skipped = [], []
        for frame in tfrecord.frames(file, offset):
            offset = frame.end
            if not (frame.damaged and place.in_damage):
                place.events += 1
                try:
                    records += _records(frame, place)
                except BrokenRecordError as error:
                    skipped.append(Skipped(place.events, str(error)))
            place.in_damage = frame.damaged
        return Batch(records, offset, msgspec.msgpack.encode(place), skipped, _STEP_KEY)


def read_hparams(file: BinaryIO) -> dict[str, Any]:
    """The hyperparameters among the first events of a file, where writers put them."""
    found: dict[str, Any] = {}
    for frame in tfrecord.frames(file, 0):
        if frame.payload and _CONFIG_TAGS.search(frame.payload):
            with suppress(BrokenRecordError):
                found.update(_hparams(Message(frame.payload)))
    return found


def _records(frame: tfrecord.Frame, place: _Place) -> list[Record]:
    if frame.damaged:
        raise BrokenRecordError("its checksum is wrong")
    if frame.payload is None:
        raise BrokenRecordError(f"it is longer than {limits.RECORD_BYTES // 2**20} MiB")
    event = Message(frame.payload)
    step = event.integer(_EVENT_STEP)
    if event.message(_EVENT_SESSION_LOG).integer(_SESSION_STATUS) == _SESSION_STARTED:
        place.restarted = place.has_rows or step > 0
    values: dict[str, Value] = {}
    hashes: dict[str, Value] = {}
    media: dict[str, list[Attachment]] = {}
    for value in event.message(_EVENT_SUMMARY).messages(_SUMMARY_VALUE):
        tag, scalar = value.string(_VALUE_TAG)[: limits.KEY_LENGTH], _scalar(value)
        # Lightning logs this placeholder so that TensorBoard shows the hyperparameters.
        if tag and scalar is not None and (tag, scalar) != ("hp_metric", -1):
            values[f"{tag}.1" if tag == _STEP_KEY else text(tag)] = number(scalar)
        elif tag not in {"", _TRAINER_ARGUMENTS, _MODEL_CONFIG} and (found := _attachments(value)):
            key = text(tag).removesuffix("/text_summary")
            key = f"{key}.1" if key == _STEP_KEY else key
            hashes[key], media[key] = _hash(value), found
    time, records = as_time(event.fixed(_EVENT_TIME, "d")), []
    # Media get a row of their own, so that rows of scalars have the ids that they always had.
    for row, attached in (values, {}), (hashes, media):
        if row:
            records.append(
                Record({_STEP_KEY: step, **row}, step, time, place.restarted, _STEP_KEY, attached)
            )
            place.has_rows, place.restarted = True, False
    return records


def _attachments(value: Message) -> list[Attachment]:
    strings = value.message(_VALUE_TENSOR).repeated(_TENSOR_STRING)
    plugin = _plugin(value).string(_PLUGIN_NAME)
    # Only a tag's first value need name its plugin.
    images = [
        Attachment("image", suffix, data)
        for data in (value.message(_VALUE_IMAGE).data(_IMAGE_ENCODED), *strings)
        for start, suffix in _IMAGE_SUFFIXES.items()
        if data.startswith(start) and plugin in {"", "images"}
    ]
    if images or not strings or plugin not in {"", "text"}:
        return images
    words = b"\n".join(strings)[: limits.SHOWN_TEXT_BYTES].decode(errors="replace")
    shown = html.escape(redact_setting(words), quote=False)
    page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{shown}</pre>'
    return [Attachment("html", ".html", page.encode())]


def _hash(value: Message) -> str:
    """Stands for media in a row's id, so it is of the file's bytes, before any masking."""
    return (
        f"media:{hashlib.sha256(value.data(_VALUE_IMAGE) + value.data(_VALUE_TENSOR)).hexdigest()}"
    )


def _scalar(value: Message) -> int | float | None:
    if _VALUE_SIMPLE in value:
        return value.fixed(_VALUE_SIMPLE, "f")
    # Only a tag's first value need name its plugin, so a nameless single number is a scalar too.
    if _plugin(value).string(_PLUGIN_NAME) not in {"", "scalars"}:
        return None
    tensor = value.message(_VALUE_TENSOR)
    dimensions = tensor.message(_TENSOR_SHAPE).messages(_SHAPE_DIMENSION)
    layout = _TENSOR_TYPES.get(tensor.integer(_TENSOR_TYPE))
    if layout is None or any(size.integer(_DIMENSION_SIZE) != 1 for size in dimensions):
        return None
    code, field = layout
    if _TENSOR_CONTENT in tensor:
        return tensor.fixed(_TENSOR_CONTENT, code)
    if field == _TENSOR_HALVES:
        return float(struct.unpack("<e", struct.pack("<H", tensor.integer(field) & 0xFFFF))[0])
    return tensor.fixed(field, code) if code in "fd" else tensor.integer(field)


def _plugin(value: Message) -> Message:
    return value.message(_VALUE_METADATA).message(_METADATA_PLUGIN)


def _hparams(event: Message) -> Iterator[tuple[str, Any]]:
    for value in event.message(_EVENT_SUMMARY).messages(_SUMMARY_VALUE):
        if value.string(_VALUE_TAG) == _TRAINER_ARGUMENTS:
            yield from parse_object(value.message(_VALUE_TENSOR).string(_TENSOR_STRING)).items()
        session = _plugin(value).message(_PLUGIN_CONTENT).message(_HPARAMS_SESSION_START)
        for entry in session.messages(_SESSION_HPARAMS):
            key, setting = entry.string(_ENTRY_KEY), entry.message(_ENTRY_VALUE)
            if (amount := setting.fixed(_HPARAM_NUMBER, "d")) is not None:
                yield key, number(amount)
            elif _HPARAM_STRING in setting:
                yield key, setting.string(_HPARAM_STRING)
            elif _HPARAM_BOOL in setting:
                yield key, bool(setting.integer(_HPARAM_BOOL))
