"""What capture knows of a trial, in the form that the metrics pipeline takes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_MODES: dict[int, int] = {}


class Stamp(NamedTuple):
    """The parts of a file's status that change when the file does."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        mode, mtime_ns, ctime_ns = status.st_mode, status.st_mtime_ns, status.st_ctime_ns
        # Kept for every file in the root, so equal numbers share one object.
        ctime_ns = mtime_ns if ctime_ns == mtime_ns else ctime_ns
        fields = _MODES.setdefault(mode, mode), status.st_size, mtime_ns, ctime_ns, status.st_ino
        return tuple.__new__(cls, fields)


@dataclass(frozen=True, slots=True)
class Trial:
    """A trial as one scan saw it."""

    name: str
    """Its path in the store: the `--trial` name, else its path under the root ("" for the root)."""

    directory: Path

    files: Mapping[str, Stamp]
    """Its regular files by path under `directory`, without those of trials nested in it.

    Files of checkpoints are listed whether or not the checkpoint is complete.
    """

    named: bool = False
    """The user gave `name`, so it identifies the trial whatever its files say."""

    is_kept_above: Callable[[str], bool] = field(default=lambda _: True, compare=False, repr=False)
    """Whether the user's patterns keep a file of this name in the directory above."""
