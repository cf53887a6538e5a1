"""Small JSON files in the state directory."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

Record = TypeVar("Record")


def write_record(path: Path, record: Any) -> None:
    """Readers see the old file or the new one."""
    temporary = path.with_name(f"{path.name}.tmp")
    # The standard codec, because it can carry the names that are not UTF-8.
    temporary.write_text(json.dumps(msgspec.to_builtins(record)))
    os.replace(temporary, path)


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """None if it is absent or, as after a loss of power, damaged."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None
