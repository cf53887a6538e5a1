"""The two files through which the callback tells the daemon all that it knows of a trial.

They outlast both processes and travel with the snapshots, so any daemon delivers the same.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from syncd.metrics import State

RESULTS = "syncd-results.jsonl"
TRIAL = "syncd-trial.json"

_MOST_UNWRITTEN_BYTES = 4 << 20


class Exploit(msgspec.Struct, frozen=True):
    iteration: int
    """The last that the trial reached with its own weights."""

    donor: str
    donor_iteration: int

    key: str
    """Tells another exploit from another start with the same checkpoint."""


class Facts(msgspec.Struct):
    """The content of `syncd-trial.json`."""

    trial_id: str
    name: str
    state: State
    group: str | None = None
    notes: str | None = None
    config: dict[str, Any] = {}
    exploits: list[Exploit] = []

    mutated: list[str] = []
    """The values of the config that have changed since the trial's first start."""


def read_facts(directory: Path) -> Facts | None:
    try:
        return msgspec.convert(json.loads((directory / TRIAL).read_bytes()), Facts)
    except (OSError, ValueError):
        return None


def write_facts(directory: Path, facts: Facts) -> None:
    """In place and by one write. Ray's own sync fails on a temporary file that vanishes."""
    content = json.dumps(msgspec.to_builtins(facts)).encode()
    with open(directory / TRIAL, "r+b", buffering=0, opener=_creating) as file:
        file.write(content.ljust(os.fstat(file.fileno()).st_size))


class Results:
    """Appends to `syncd-results.jsonl`. What a full disk refuses is written with the next row."""

    def __init__(self, directory: Path) -> None:
        self.lost = 0
        self._path = directory / RESULTS
        self._unwritten = bytearray()
        self._is_mended = False

    @property
    def unwritten(self) -> int:
        return self._unwritten.count(b"\n")

    def append(self, row: Mapping[str, Any]) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += f"{json.dumps(row)}\n".encode()
        else:
            self.lost += 1
        self.flush()

    def flush(self) -> None:
        with open(self._path, "a+b", buffering=0) as file:
            if not self._is_mended:  # a killed driver may have left half a line
                size = file.seek(0, os.SEEK_END)
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.write(b"\n")
                self._is_mended = True
            while self._unwritten:
                del self._unwritten[: file.write(bytes(self._unwritten))]


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)
