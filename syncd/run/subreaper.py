"""What a supervisor does as an init process would. Elsewhere than on Linux, it adopts no one."""

import contextlib
import os
import sys
from pathlib import Path


def ended_child() -> int | None:
    """A child that waits to be reaped. It is left so, since it may be for another to reap."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return ended.si_pid if ended else None
    return None


def children_in_our_session() -> set[int]:
    """The living ones. Those that have left the session meant to outlive their parents."""
    children = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # it has ended meanwhile
            state, parent, _, session = path.read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z" and (int(parent), int(session)) == (os.getpid(), os.getsid(0)):
                children.add(int(path.parent.name))
    return children
