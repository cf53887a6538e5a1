"""The encoding of messages. An empty line is a heartbeat."""

import json
import os
from typing import Any

import msgspec

HEARTBEAT_SECONDS = 1.0


def encode(message: object) -> bytes:
    # The standard library's JSON keeps NaN, and names that are not UTF-8.
    return json.dumps(msgspec.to_builtins(message, enc_hook=_as_text)).encode() + b"\n"


def decode(line: bytes | bytearray, kind: Any) -> Any:
    """None for a heartbeat, a line that is cut short, or one printed while Python started."""
    try:
        return msgspec.convert(json.loads(line), kind)
    except (ValueError, msgspec.ValidationError):
        return None


def _as_text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
