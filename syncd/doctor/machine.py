"""Checks of this node: the command, the state directory and the disks."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from syncd.base import linux
from syncd.base.linux import nearest_existing
from syncd.config.units import format_size
from syncd.daemon.state import locked_since
from syncd.doctor.finding import Finding
from syncd.errors import SyncdError
from syncd.run.program import find_program

_TOO_LITTLE_BYTES = 64 << 20
_LITTLE_BYTES = 2 << 30
_LOCAL_STATE = "give --state a writable directory on a local disk"


def check_command(command: Sequence[str]) -> Finding:
    try:
        program = find_program(command)
    except SyncdError as error:
        return Finding.of("command", error)
    name, *arguments = command
    script = arguments[0] if arguments and arguments[0].endswith((".py", ".sh")) else None
    if script and not script.startswith("-") and not os.path.exists(script):
        remedy = "give its full path, or start the job in its directory"
        return Finding("command", "failed", f"{script} is not in {os.getcwd()}", remedy)
    return Finding("command", "ok", f"{name} is {os.path.abspath(program)}")


def check_state(state: Path) -> Finding:
    nearest = nearest_existing(state)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding("state", "failed", f"cannot keep state in {state}", _LOCAL_STATE)
    if kind := linux.network_filesystem(nearest):
        text = f"{state} is on a network filesystem ({kind}), where locks and SQLite fail"
        return Finding("state", "failed", text, _LOCAL_STATE)
    try:
        is_taken = locked_since(state) is not None
    except OSError as error:
        return Finding("state", "failed", f"cannot use {state}: {error.strerror}", _LOCAL_STATE)
    if is_taken:
        text = f"another syncd is running with the state in {state}"
        return Finding("state", "warning", text, "stop it before the job, or give another --state")
    return Finding("state", "ok", f"{state} is local and writable")


def check_space(places: Mapping[str, Path]) -> Iterator[Finding]:
    """One finding for each disk. `places` are by what they are."""
    disks: dict[int, list[str]] = defaultdict(list)
    for name, path in places.items():
        disks[nearest_existing(path).stat().st_dev].append(name)
    for names in disks.values():
        free = shutil.disk_usage(nearest_existing(places[names[0]])).free
        text = f"{format_size(free)} free for {', '.join(names)}"
        remedy = "free some space there, or choose another disk"
        if free < _TOO_LITTLE_BYTES:
            yield Finding("space", "failed", f"only {text}", remedy)
        elif free < _LITTLE_BYTES:
            text = (
                f"only {text}, so a checkpoint that is rotated away may not be held for its upload"
            )
            yield Finding("space", "warning", text, remedy)
        else:
            yield Finding("space", "ok", text)
