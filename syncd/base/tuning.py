"""Settings for a process that is syncd's own. A program that imports syncd keeps its own."""

import atexit
import gc
import sys

from syncd.base import linux


def tune_process() -> None:
    linux.reuse_freed_memory()
    # Imports and scans make many objects that stay, and each collection would walk them again.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # A thread that reads small files asks for the GIL after each of its many system calls.
    sys.setswitchinterval(0.001)
