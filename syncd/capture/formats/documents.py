"""Whether bytes are whole JSON."""

import json

import msgspec

LARGEST_CHECKED_JSON = 32 << 20


def is_json(data: bytes) -> bool:
    if _is_strict_json(data):
        return True
    try:
        json.loads(data)  # it also takes NaN, and other encodings
    except (ValueError, RecursionError):
        return False
    return True


def is_json_or_json_lines(data: bytes) -> bool:
    if is_json(data):
        return True
    lines = data.strip().splitlines()
    return len(lines) > 1 and all(map(is_json, filter(bytes.strip, lines)))


def _is_strict_json(data: bytes) -> bool:
    """Builds no objects, which would take ten times the memory of the text."""
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True
