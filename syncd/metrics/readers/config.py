"""Reads a trial's hyperparameters from JSON and YAML, constructing no object that they name."""

import json
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, BinaryIO

from syncd.base.redaction import MASK, is_secret_setting, redact, redact_setting
from syncd.base.text import decode
from syncd.metrics.readers import limits
from syncd.metrics.readers.protocol import Value
from syncd.metrics.readers.values import leaves, number, parse_object, text

Config = Mapping[str, Value | None]


def read_json(file: BinaryIO) -> Config | None:
    return flat_config(parse_object(_read_text(file)))


def read_yaml(file: BinaryIO) -> Config | None:
    from syncd.metrics.readers import plain_yaml  # importing PyYAML would slow every start

    tree = plain_yaml.parse(_read_text(file))
    return flat_config(tree) if isinstance(tree, dict) else None


def flat_config(tree: Mapping[Any, Any]) -> Config:
    """Keys joined by `/`, lists as JSON, secrets masked."""
    return {redact(key): _setting(key, value) for key, value in leaves(tree)}


def _read_text(file: BinaryIO) -> str:
    data = file.read(limits.CONFIG_BYTES + 1)
    if len(data) > limits.CONFIG_BYTES:
        raise ValueError(f"it is larger than {limits.CONFIG_BYTES // 2**20} MiB")
    return decode(data).rstrip("\0\x1a")


def _setting(key: str, value: object) -> Value | None:
    if value is None or isinstance(value, bool):
        return value
    if is_secret_setting(key, value) or any(map(is_secret_setting, key.split("/")[:-1])):
        return MASK
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        return number(value)
    if isinstance(value, str):
        return text(redact_setting(value[: 2 * limits.TEXT_LENGTH]))
    return text(json.dumps(_Abridger().copy(value), ensure_ascii=False))


class _Abridger:
    """Copies the start of a list, masked. YAML aliases can make one endless."""

    def __init__(self) -> None:
        self._items_left = 200

    def copy(self, value: object, key: str = "") -> object:
        self._items_left -= 1
        if not isinstance(value, dict | list | tuple | set):
            return _setting(key, value if isinstance(value, Value | None) else str(value))
        if is_secret_setting(key):
            return MASK
        if isinstance(value, dict):
            pairs = ((str(k)[: limits.KEY_LENGTH], v) for k, v in value.items())
            return {k: self.copy(v, k) for k, v in takewhile(self._has_room, pairs)}
        items = sorted(value, key=str) if isinstance(value, set) else value
        copies, flag = [], ""
        for item in takewhile(self._has_room, items):
            copies.append(self.copy(item, flag))
            # In a command line, the name of a value is the item before it.
            flag = item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else ""
        return copies

    def _has_room(self, _: object) -> bool:
        return self._items_left > 0
