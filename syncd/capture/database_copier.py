"""The program that copies a live SQLite database without locking it: `ORIGINAL COPY`.

It makes COPY, or prints why not. It imports only the standard library, to start quickly.

With a WAL, only checkpoints write to the database, and only pages that the WAL holds until its
salts change. So under the same salts, a WAL copied after the database mends whatever was torn.
Otherwise the database must stay unchanged while it is read, and a transaction that has changed
it in part must have the same journal before and after, with which the copy is rolled back.
"""

import errno
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

MAGIC = b"SQLite format 3\0"

_HEADER_SIZE, _WAL_HEADER_SIZE = 100, 32
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
_FIRST_JOURNAL_RECORD_ENDS_BY = 132 << 10
_EXCLUSIVE_LOCK_AT = 0x40000002
_CHUNK = 256 << 10
_PATIENCE_SECONDS = 2.0
_FEWEST_ATTEMPTS = 3
_READ = os.O_RDONLY | os.O_NONBLOCK


class _NoCopyError(Exception):
    """Its text is worded to follow the name of the database."""


class _Moment(NamedTuple):
    """What must be the same before and after the bytes are read."""

    inode: int
    wal_header: bytes = b""
    header: bytes = b""  # it has the change counter
    stamp: tuple[int, ...] = ()
    journal_start: bytes = b""  # it has a random number, new for each transaction


def main(original: str, copy: str) -> None:
    draft = f"{copy}.draft"
    try:
        _copy_one_moment(original, draft)
        _recover_and_check(draft)
        os.rename(draft, copy)
    except _NoCopyError as error:
        sys.stdout.write(str(error))
    except OSError as error:
        sys.stdout.write(f"could not be copied: {error.strerror}")
    except sqlite3.Error as error:
        sys.stdout.write(f"is refused by SQLite: {error}")


def _copy_one_moment(original: str, draft: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    attempts = 0
    while not _attempt(original, draft):
        attempts += 1
        if attempts >= _FEWEST_ATTEMPTS and time.monotonic() > deadline:
            raise _NoCopyError("changes faster than it can be copied")
        time.sleep(0.0002)


def _attempt(original: str, draft: str) -> bool:
    for ending in ("-wal", "-journal"):
        with suppress(FileNotFoundError):
            os.unlink(draft + ending)
    with _opened(original, _READ) as database:
        before = _moment(original, database)
        if before is None:
            return False
        _copy_bytes(database, draft)
        if before.wal_header or before.journal_start.startswith(_JOURNAL_MAGIC):
            ending = "-wal" if before.wal_header else "-journal"
            try:
                with _opened(original + ending, _READ) as side_file:
                    _copy_bytes(side_file, draft + ending)
            except FileNotFoundError:
                return False
        # A WAL can come and go within one tick of the clock, and it leaves the counter alone.
        elif before.header[18:19] == b"\2" and not _has_same_bytes(database, draft):
            return False
        return _moment(original, database) == before


def _moment(original: str, database: int) -> _Moment | None:
    """None while the database is being changed with nothing on the disk to undo that."""
    header = os.pread(database, _HEADER_SIZE, 0)
    if not header.startswith(MAGIC):
        raise _NoCopyError("is not a SQLite database")
    status = os.fstat(database)
    inode = os.stat(original).st_ino
    if inode != status.st_ino:
        return None
    wal_header = _start_of(f"{original}-wal", _WAL_HEADER_SIZE) or b""
    if len(wal_header) == _WAL_HEADER_SIZE:
        return _Moment(inode, wal_header)
    is_locked = header[18:19] != b"\2" and _is_locked_exclusively(database)
    journal = _start_of(f"{original}-journal", _FIRST_JOURNAL_RECORD_ENDS_BY)
    if journal is None and is_locked:
        return None
    # A writer that keeps its lock does not count its changes, so there even an idle journal counts.
    if journal is None or not (is_locked or journal.startswith(_JOURNAL_MAGIC)):
        journal = b""
    header_now = os.pread(database, _HEADER_SIZE, 0)
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _Moment(inode, b"", header, stamp, journal) if header_now == header else None


def _is_locked_exclusively(database: int) -> bool:
    """Asks the kernel, and takes no lock."""
    os.lseek(database, _EXCLUSIVE_LOCK_AT, os.SEEK_SET)
    try:
        os.lockf(database, os.F_TEST, 1)
    except OSError as error:
        return error.errno in {errno.EACCES, errno.EAGAIN}
    return False


def _recover_and_check(draft: str) -> None:
    with suppress(FileNotFoundError), _opened(f"{draft}-journal", _READ) as journal:
        # Such a journal names another file beside the original, which SQLite might delete.
        if os.pread(journal, 8, max(0, os.fstat(journal).st_size - 8)) == _JOURNAL_MAGIC:
            raise _NoCopyError("is in a transaction over several databases")
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # so it needs no shared memory
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA ignore_check_constraints = ON")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        try:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_ERROR:
                raise
            return  # it needs a collation or a function that only its writer has
    if verdict != "ok":
        raise _NoCopyError("fails SQLite's check of its structure")


def _copy_bytes(source: int, path: str) -> None:
    # Not truncated first: a later attempt is faster over pages that exist already.
    with _opened(path, os.O_WRONLY | os.O_CREAT) as target:
        at, size = 0, os.fstat(source).st_size
        while at < size and (chunk := os.pread(source, min(_CHUNK, size - at), at)):
            at += os.pwrite(target, chunk, at)
        os.ftruncate(target, at)


def _has_same_bytes(database: int, path: str) -> bool:
    with _opened(path, _READ) as copy:
        offsets = range(0, os.fstat(copy).st_size + 1, _CHUNK)
        return all(os.pread(database, _CHUNK, at) == os.pread(copy, _CHUNK, at) for at in offsets)


def _start_of(path: str, length: int) -> bytes | None:
    try:
        with _opened(path, _READ) as descriptor:
            return os.pread(descriptor, length, 0)
    except FileNotFoundError:
        return None


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    main(*sys.argv[1:])
