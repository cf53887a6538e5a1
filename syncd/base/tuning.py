"""Settings for a process that is syncd's own. A program that imports syncd keeps its own."""

import atexit
import gc
import resource
import sys
from contextlib import suppress

from syncd.base import linux

_MOST_DESCRIPTORS = 65_536
_OBJECTS_OF_A_START = 400_000


def tune_process() -> None:
    linux.reuse_freed_memory()
    # Imports and scans make many objects that stay, and each collection would walk them again.
    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(lambda *_: gc.set_threshold(20_000))
    atexit.register(gc.freeze)
    # A thread that reads small files asks for the GIL after each of its many system calls.
    sys.setswitchinterval(0.001)


def raise_descriptor_limit() -> None:
    """For a daemon, which opens all files of a checkpoint. A command must not inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
