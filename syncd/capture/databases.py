"""Consistent copies of SQLite databases that are in use.

Closing any descriptor of a file drops all of the process's POSIX locks on it, and the writer may
be in this process. So a child makes every copy, and this module never opens the original.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from syncd.capture import database_copier
from syncd.capture.readiness import NotReadyError

SIDE_ENDINGS = ("-wal", "-shm", "-journal")
_LONGEST_COPY_SECONDS = 600


def is_sqlite(descriptor: int) -> bool:
    return os.pread(descriptor, len(database_copier.MAGIC), 0) == database_copier.MAGIC


def is_side_file(name: str) -> str | None:
    """The name of the database that a file of this name would belong to."""
    for ending in SIDE_ENDINGS:
        if name.endswith(ending) and os.path.basename(name) != ending:
            return name.removesuffix(ending)
    return None


def is_open_in_this_process(path: Path) -> bool:
    """Whether opening and closing this file could drop locks of ours. It is not opened."""
    status = path.stat()
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # closed meanwhile
            if os.path.samestat(status, os.fstat(int(descriptor))):
                return True
    return False


def copy_database(path: Path, scratch: Path) -> int:
    """A descriptor of an unlinked, self-contained copy with every committed transaction.

    It takes no lock and writes only in `scratch`. NotReadyError says why this try got no copy.
    """
    with tempfile.TemporaryDirectory(prefix="database-", dir=scratch) as folder:
        copy = os.path.join(os.path.abspath(folder), "copy")
        command = [sys.executable, "-I", "-S", database_copier.__file__, str(path.resolve()), copy]
        try:
            child = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LONGEST_COPY_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise NotReadyError("took too long to copy", ready_in=0) from None
        if not os.path.exists(copy):
            reason = os.fsdecode(child.stdout).strip()
            ended = f"could not be copied: the copier ended with status {child.returncode}"
            raise NotReadyError(reason or ended, ready_in=0)
        return os.open(copy, os.O_RDONLY)
