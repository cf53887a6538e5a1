"""What the marker of a whole checkpoint says. Ray has that only in a state that it saves later."""

import json
import time
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import msgspec
from pyarrow import fs

from syncd.capture import COMPLETE_MARKER, CheckpointKind
from syncd.store import TEMPORARY_PREFIX


class Marker(msgspec.Struct, frozen=True):
    result: dict[str, Any]
    """The one that the checkpoint was saved with, without its config."""

    mutated: dict[str, Any] = {}
    """The hyperparameters that a scheduler has changed. Others may be secrets, and stay out."""

    time: float = msgspec.field(default_factory=time.time)


def encode(marker: Marker | None) -> bytes:
    return json.dumps(msgspec.to_builtins(marker)).encode() if marker else b""


def write(filesystem: Any, checkpoint: str, marker: Marker | None) -> None:
    if isinstance(filesystem, fs.LocalFileSystem):
        directory = Path(checkpoint)
        partial = directory.with_name(f"{TEMPORARY_PREFIX}{directory.name}")
        partial.write_bytes(encode(marker))
        partial.replace(directory / COMPLETE_MARKER)
    else:
        with filesystem.open_output_stream(f"{checkpoint}/{COMPLETE_MARKER}") as file:
            file.write(encode(marker))


def read(filesystem: Any, checkpoint: str) -> Marker | None:
    """None too for a marker that is empty."""
    try:
        with filesystem.open_input_stream(f"{checkpoint}/{COMPLETE_MARKER}") as file:
            return msgspec.convert(json.loads(file.read()), Marker)
    except (FileNotFoundError, ValueError):
        return None


def ray_kind() -> CheckpointKind:
    """It tells which checkpoints a state of Ray's names."""
    (entry_point,) = entry_points(group="syncd.checkpoints", name="ray")
    kind: CheckpointKind = entry_point.load()()
    return kind
