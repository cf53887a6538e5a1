"""SQLite files in the state directory. A damaged one is started afresh."""

import logging
import sqlite3
from pathlib import Path

from syncd.errors import SyncdError

log = logging.getLogger(__name__)

_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


def open_database(path: Path, schema: str, version: int) -> sqlite3.Connection:
    """Open or create one with this schema. Threads that share it must hold their own lock."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _connect(path, schema, version)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            log.warning("the state file %s is unusable (%s) and will be rebuilt", path, error)
            discard_database(path)
            return _connect(path, schema, version)
    except (OSError, sqlite3.Error) as error:
        raise SyncdError(
            f"cannot open the state file {path}: {error}",
            "give --state a writable directory on a local disk with free space",
        ) from error


def is_damage(error: BaseException) -> bool:
    """Whether an error shows a broken file, as opposed to a full disk or a busy lock."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, _UnusableError) or code in _DAMAGE


def discard_database(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


class _UnusableError(sqlite3.DatabaseError):
    pass


def _connect(path: Path, schema: str, version: int) -> sqlite3.Connection:
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise _UnusableError(verdict)
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found == 0:
            database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT")
        elif found != version:
            # It may hold rows that no log has any more.
            raise SyncdError(
                f"the state file {path} has format {found}, and this syncd knows {version}",
                "upgrade syncd, or give --state another directory",
            )
    except BaseException:
        database.close()
        raise
    return database
