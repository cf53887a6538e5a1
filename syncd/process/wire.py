"""What a supervisor and its daemon say to each other: one JSON object a line.

The supervisor sends `start`, then numbered orders. The daemon answers an order with `done` once
a successor need not hear it again, says `alive` each second, and sends its `status` once it is
hurried. Deadlines are monotonic times, which the processes of one host share.
"""

import json
import os
from typing import Any

Message = dict[str, Any]

HEARTBEAT_SECONDS = 1.0


def encode(message: Message) -> bytes:
    # The standard encoder, because it can write the names that are not UTF-8.
    return json.dumps(message, default=_as_text).encode() + b"\n"


def _as_text(option: object) -> str:
    return os.fspath(option) if isinstance(option, os.PathLike) else str(option)


def decode(line: bytes) -> Message | None:
    """None for a line that is cut short, or that something printed while Python started."""
    try:
        message = json.loads(line)
    except ValueError:
        return None
    return message if isinstance(message, dict) and "kind" in message else None
