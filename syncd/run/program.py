"""Tells beforehand why a command would not start."""

import os
import shutil
from collections.abc import Sequence

from syncd.errors import UsageError


def find_program(arguments: Sequence[str]) -> str:
    """The path of the program that a command line starts."""
    if not arguments:
        raise UsageError("there is no command to run", "give it after --, as in -- python train.py")
    if (program := shutil.which(arguments[0])) is None:
        raise _why_not_found(arguments[0])
    if (interpreter := _interpreter_of(program)) and not shutil.which(interpreter):
        is_windows = interpreter.endswith("\r")
        remedy = "save it with Unix line endings" if is_windows else "mend its #! line"
        raise UsageError(f"{program} needs {interpreter!r}, which is not found", remedy)
    return program


def _why_not_found(name: str) -> UsageError:
    if os.path.isfile(name) and os.access(name, os.X_OK):
        return UsageError(f"{name} is not on the PATH", f"write ./{name}")
    if os.path.isfile(name):
        remedy = f"put its interpreter in front, or run chmod +x {name} and give its path"
        return UsageError(f"cannot run {name}, which is not executable", remedy)
    if " " in name:
        remedy = "give each word as an argument, or the whole line to sh -c"
        return UsageError(f"the command {name.split(' ')[0]} ... is one argument", remedy)
    remedy = "check its spelling, give its full path, or activate its environment first"
    return UsageError(f"the command {name} was not found on the PATH", remedy)


def _interpreter_of(program: str) -> str | None:
    try:
        with open(program, "rb") as file:
            line = os.fsdecode(file.readline(256)).removesuffix("\n")
    except OSError:
        return None
    words = [word for word in line[2:].replace("\t", " ").split(" ") if word]
    if not line.startswith("#!") or not words:
        return None
    is_looked_up = os.path.basename(words[0]) == "env" and len(words) == 2
    return words[1] if is_looked_up else words[0]
