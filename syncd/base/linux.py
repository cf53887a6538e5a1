"""Every Linux-only call, each with an answer for systems that lack it."""

import ctypes
import errno
import fcntl
import mmap
import operator
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

O_NOATIME: int = getattr(os, "O_NOATIME", 0)
"""Without it, the first read of each file is a write to the disk."""

_PR_SET_CHILD_SUBREAPER = 36
_NICER = 10  # a tenth of a busy core. At 19 an upload could starve, and the GIL with it.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273}
_LAST_OF_BEST_EFFORT = 2 << 13 | 7
_SYNC_FILE_RANGE_WRITE = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))
_NETWORK_FILESYSTEMS = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "glusterfs", "gpfs", "lustre", "nfs",
     "nfs4", "ocfs2", "panfs", "smb3", "virtiofs", "wekafs"}
)  # fmt: skip


def has_writer(descriptor: int) -> bool | None:
    """Whether a process on this host has the file open for writing; None if we cannot tell.

    The kernel grants a read lease only while there is no writer, stalled and mmap ones included.
    """
    if sys.platform != "linux":
        return None
    try:
        # A writer that arrives during the lease raises a signal here. SIGIO, the default, kills.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        _take_and_release_lease(descriptor)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    return False


def _take_and_release_lease(descriptor: int) -> None:
    # The trainer's open() blocks while we hold the lease. The fcntl module would give up the GIL
    # between the two calls and queue behind threads of low priority to get it back. PyDLL keeps
    # it, and `map` runs no bytecode in between, at which another thread could claim it.
    take = partial(_libc_with_gil.fcntl, descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    release = partial(_libc_keeping_errno.fcntl, descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    refused, _ = map(operator.call, (take, release))
    if refused:
        raise OSError(ctypes.get_errno(), "no lease")


def files_open_for_writing(under: Path) -> set[tuple[int, int]]:
    """Device and inode of the files that visible processes write to. Proves no absence."""
    found = set()
    for process in filter(str.isdigit, _names_in("/proc")):
        for descriptor in _names_in(f"/proc/{process}/fd"):
            link = f"/proc/{process}/fd/{descriptor}"
            try:
                # The link's own mode tells how the file was opened.
                if os.lstat(link).st_mode & 0o200 and os.readlink(link).startswith(str(under)):
                    target = os.stat(link)
                    found.add((target.st_dev, target.st_ino))
            except OSError:
                continue  # closed meanwhile
    return found


def nearest_existing(path: Path) -> Path:
    """The absolute path itself, or the first above it that exists."""
    return next(found for found in (path, *path.parents) if os.path.exists(found))


def network_filesystem(path: Path) -> str | None:
    """The type of the filesystem under `path`, if other hosts can write to it."""
    try:
        mounts = os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()
    except OSError:
        return None
    types = {_unescape(point): kind for _, point, kind, *_ in (m.split(" ") for m in mounts)}
    path = path.resolve()
    kind = next((types[str(p)] for p in (path, *path.parents) if str(p) in types), "")
    return kind if kind.partition(".")[0] in _NETWORK_FILESYSTEMS else None


def adopt_orphans() -> None:
    """Have the descendants whose parents end become our children."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def lower_priority() -> None:
    """Put this thread, and those that it starts, behind others for the CPU and the disk."""
    if sys.platform == "linux":  # elsewhere it would be the whole process
        with suppress(OSError):
            os.nice(_NICER)
        if number := _IOPRIO_SET.get(os.uname().machine):
            _libc_with_gil.syscall(number, 1, 0, _LAST_OF_BEST_EFFORT)


def read_no_further_than_asked(descriptor: int) -> None:
    """What the kernel reads ahead would look to `sparing_the_cache` like someone else's."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


@contextmanager
def sparing_the_cache(descriptor: int, offset: int, length: int) -> Iterator[None]:
    """After the block, the page cache holds only those of these bytes that it held before."""
    start = offset - offset % mmap.PAGESIZE
    cached = _cached_pages(descriptor, start, offset + length - start)
    try:
        yield
    finally:
        for run in re.finditer(b"\0+", cached):
            first, end = (page * mmap.PAGESIZE for page in run.span())
            drop_from_cache(descriptor, start + first, end - first)


def drop_from_cache(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """By default the whole file. Pages that are not on the disk yet stay."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def start_writing_out(descriptor: int, offset: int, length: int) -> None:
    """Have the disk begin on these bytes now, so that a later fsync has little to wait for."""
    if sys.platform == "linux":
        span = ctypes.c_int64(offset), ctypes.c_int64(length)
        _libc.sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def reuse_freed_memory() -> None:
    """For a process of our own. By default glibc keeps freed chunks apart for each thread."""
    if sys.platform == "linux" and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _cached_pages(descriptor: int, start: int, length: int) -> bytes:
    """A 1 or a 0 for each page; nothing if we cannot tell."""
    if sys.platform != "linux":
        return b""
    size, where = ctypes.c_size_t(length), ctypes.c_int64(start)
    # Never touched, so a file that shrinks meanwhile raises no SIGBUS.
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, where)
    if address == ctypes.c_void_p(-1).value:
        return b""
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    failed = _libc.mincore(ctypes.c_void_p(address), size, pages)
    _libc.munmap(ctypes.c_void_p(address), size)
    return b"" if failed else pages.raw.translate(_LOWEST_BIT)


def _names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _unescape(mount_point: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount_point)


_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc_with_gil = ctypes.PyDLL(None, use_errno=True)
_libc_keeping_errno = ctypes.PyDLL(None)
