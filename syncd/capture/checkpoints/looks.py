"""The looks of a save: its names without their numbers, and their sizes."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from syncd.capture.checkpoints import names
from syncd.capture.kind import COMPLETE_MARKER
from syncd.capture.logs import log_format

_HASH = re.compile(r"[0-9a-f]{16,}")
_LEAST_COMPARED_BYTES = 256
_NOISE_BYTES = 16
_LATE_NS = 60 * 10**9

COLLAPSED, SHRUNK = 0.5, 0.99
"""Shares of the predecessor's size. The second is for a file that a death may have cut."""


class Version(NamedTuple):
    size: int
    mtime_ns: int


Files = Mapping[str, Version]
"""By path in a checkpoint's directory, or by name for sibling files."""


def is_incidental(name: str) -> bool:
    """Logs and evaluations come and go in a checkpoint, and say nothing of the save."""
    is_sign = name == COMPLETE_MARKER or names.OF_A_SIGN.search(name)
    return bool(is_sign or log_format(name.rpartition("/")[2]) or names.OF_A_SIDE_FILE.search(name))


def sizes_by_pattern(files: Files) -> dict[str, list[int]]:
    sizes = defaultdict(list)
    for name, version in files.items():
        sizes[names.without_numbers(name)].append(version.size)
    return sizes


def essentials(files: Files, marker: str | None = None) -> Files:
    """What a successor should have too. A file added long after the marker is another's work."""
    end_ns = files[marker].mtime_ns + _LATE_NS if marker and marker in files else None
    return {
        name: version
        for name, version in files.items()
        if not ("/" in name or len(files) > 1) or not is_incidental(name)
        if end_ns is None or version.mtime_ns <= end_ns
    }


def missing(files: Files, model: Files) -> set[str]:
    """The patterns of which it has fewer files. Files named by hash vary in number."""
    own = sizes_by_pattern(files)
    hashed = {names.without_numbers(name) for name in model if _HASH.search(name)}
    return {
        pattern
        for pattern, sizes in sizes_by_pattern(model).items()
        if len(own.get(pattern, ())) < (1 if pattern in hashed else len(sizes))
    }


def emptied(files: Files, model: Files) -> list[str]:
    """The files that are empty where none of the model's is."""
    theirs = sizes_by_pattern(model)
    empty = (name for name, version in files.items() if not version.size)
    return sorted(name for name in empty if all(theirs.get(names.without_numbers(name), [0])))


def smaller(files: Files, model: Files, share: float, proven: Container[str] = ()) -> set[str]:
    """The patterns that have less than a share of their bytes, but for files `proven` whole."""
    own, theirs = sizes_by_pattern(files), sizes_by_pattern(model)
    unproven = {names.without_numbers(name) for name in files if name not in proven}
    return {
        pattern
        for pattern in unproven & theirs.keys()
        if (size := sum(theirs[pattern])) >= _LEAST_COMPARED_BYTES
        and sum(own[pattern]) + _NOISE_BYTES < share * size
    }


def differences(files: Files, model: Files, proven: Container[str] = ()) -> set[str]:
    return missing(files, model) | smaller(files, model, COLLAPSED, proven)
