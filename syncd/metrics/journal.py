"""The rows that have been read, and what each run has of them, in one SQLite file."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from syncd.base.sqlite import is_damage, open_database
from syncd.errors import SyncdError
from syncd.metrics.protocol import Checkpoint, Receipt
from syncd.metrics.records import Bookmark, Cursor, StoredRow, TrialState

_T = TypeVar("_T")

_SCHEMA = """
CREATE TABLE trials (trial INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT);
CREATE TABLE bookmarks (trial INT, path TEXT, bookmark TEXT, PRIMARY KEY (trial, path));
CREATE TABLE occurrences (
    trial INT, path TEXT, content INT, count INT, PRIMARY KEY (trial, path, content)) WITHOUT ROWID;
CREATE TABLE rows (
    trial INT, number INT, id INT, begins INT, entry TEXT,
    PRIMARY KEY (trial, number), UNIQUE (trial, id));
CREATE TABLE checkpoints (trial INT, number INT, checkpoint TEXT, UNIQUE (trial, checkpoint));
CREATE TABLE cursors (
    run INTEGER PRIMARY KEY, trial INT, address TEXT, cursor TEXT, UNIQUE (trial, address));
CREATE TABLE shown (run INT, id INT, position INT, PRIMARY KEY (run, id)) WITHOUT ROWID
"""
_REFUSED = -1  # in place of a position
_UNSHOWN = """FROM rows WHERE trial = ? AND number > ? AND entry IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM shown WHERE run = ? AND shown.id = rows.id) ORDER BY number"""


class JournalError(SyncdError):
    """The journal could not be read or written. What it held before is intact, or is reread."""


class PendingRow(NamedTuple):
    """A row that a run does not show."""

    number: int
    id: int
    begins_attempt: bool
    entry: StoredRow


class Journal:
    """Safe to share between threads. Each call is atomic, and so is a `transaction` of several."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = False
        self._database = open_database(path, _SCHEMA, version=1)
        self._lock = threading.RLock()
        self._nested = False

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._nested:
                yield self._database
                return
            self._nested = True
            try:
                with self._database:
                    yield self._database
            except sqlite3.Error as error:
                self.damaged |= is_damage(error)
                raise JournalError(
                    f"cannot use the journal {self.path}: {error}",
                    "free some space on its disk, or give --state another directory",
                ) from error
            finally:
                self._nested = False

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def size(self) -> int:
        """The bytes in use. Freed pages are used again, so the file stops growing with this."""
        pragmas = ("page_count", "freelist_count", "page_size")
        pages, free, page_size = (self._run(f"PRAGMA {name}")[0][0] for name in pragmas)
        return int((pages - free) * page_size)

    # Trials

    def trials(self) -> dict[int, TrialState]:
        found = self._run("SELECT trial, record FROM trials ORDER BY trial")
        return {trial: self._decode(record, TrialState) for trial, record in found}

    def add_trial(self, record: TrialState) -> int:
        with self.transaction() as database:
            added = database.execute("INSERT INTO trials (record) VALUES (?)", [_encode(record)])
            return added.lastrowid or 0

    def save_trial(self, trial: int, record: TrialState) -> None:
        self._run("UPDATE trials SET record = ? WHERE trial = ?", _encode(record), trial)

    def clear_rows(self, trial: int) -> None:
        """Forget what was read, but not what the runs show or who sends to them."""
        with self.transaction():
            self.rewind(trial)
            self._run("DELETE FROM rows WHERE trial = ?", trial)

    def prune(self, trial: int, after: int, through: int) -> None:
        """Drop the values of rows, and keep their ids."""
        # An UPDATE would leave each page nearly empty, and free none.
        self._run(
            """REPLACE INTO rows SELECT trial, number, id, begins, NULL FROM rows
            WHERE trial = ? AND number > ? AND number <= ?""",
            trial, after, through,
        )  # fmt: skip

    # Logs

    def bookmarks(self, trial: int) -> dict[str, Bookmark]:
        found = self._run("SELECT path, bookmark FROM bookmarks WHERE trial = ?", trial)
        return {self._decode(path, str): self._decode(mark, Bookmark) for path, mark in found}

    def save_bookmark(self, trial: int, path: str, bookmark: Bookmark) -> None:
        self._run("REPLACE INTO bookmarks VALUES (?, ?, ?)", trial, *map(_encode, (path, bookmark)))

    def rewind(self, trial: int, path: str | None = None) -> None:
        """Have one log, or all of them, read again from the start. The rows stay."""
        where, values = ("", []) if path is None else ("AND path = ?", [_encode(path)])
        with self.transaction():
            for table in ("bookmarks", "occurrences"):
                self._run(f"DELETE FROM {table} WHERE trial = ? {where}", trial, *values)

    def occurrences(self, trial: int, path: str, contents: Iterable[int]) -> dict[int, int]:
        """How often each content has appeared in a log before its bookmark, if at all."""
        return dict(self._run(
            """SELECT content, count FROM occurrences WHERE trial = ? AND path = ?
            AND content IN (SELECT value FROM json_each(?))""",
            trial, _encode(path), json.dumps(list(contents)),
        ))  # fmt: skip

    def save_occurrences(self, trial: int, path: str, counts: dict[int, int]) -> None:
        log = (trial, _encode(path))
        with self.transaction() as database:
            database.executemany(
                "REPLACE INTO occurrences VALUES (?, ?, ?, ?)", (log + c for c in counts.items())
            )

    # Rows and checkpoints

    def known(self, trial: int, ids: Iterable[int]) -> dict[int, bool]:
        """Those of the ids that the journal has, and whether it still has their values."""
        return dict(self._run(
            """SELECT id, entry IS NOT NULL FROM rows
            WHERE trial = ? AND id IN (SELECT value FROM json_each(?))""",
            trial, json.dumps(list(ids)),
        ))  # fmt: skip

    def rows(self, trial: int, ids: Iterable[int]) -> list[PendingRow]:
        """Those of the rows whose values the journal still has."""
        found = self._run(
            """SELECT number, id, begins, entry FROM rows WHERE trial = ? AND entry IS NOT NULL
            AND id IN (SELECT value FROM json_each(?))""",
            trial, json.dumps(list(ids)),
        )  # fmt: skip
        return [self._row(*row) for row in found]

    def add_rows(self, trial: int, rows: Iterable[PendingRow]) -> None:
        """A row that is there already keeps its number, and gets back its values."""
        with self.transaction() as database:
            database.executemany(
                """INSERT INTO rows VALUES (?, ?, ?, ?, ?)
                ON CONFLICT (trial, id) DO UPDATE SET entry = excluded.entry""",
                ((trial, *row[:3], _encode(row.entry)) for row in rows),
            )

    def add_checkpoint(self, trial: int, number: int, checkpoint: Checkpoint) -> bool:
        """Whether it is new."""
        with self.transaction() as database:
            values = (trial, number, _encode(checkpoint))
            added = database.execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?, ?)", values)
            return added.rowcount > 0

    def checkpoint(self, trial: int, number: int) -> Checkpoint:
        query = "SELECT checkpoint FROM checkpoints WHERE trial = ? AND number = ?"
        return self._decode(self._run(query, trial, number)[0][0], Checkpoint)

    # Runs

    def cursor(self, trial: int, address: str) -> tuple[int, Cursor]:
        """The journal's number for a trial's run at this address, and the run's cursor."""
        query = "SELECT run, cursor FROM cursors WHERE trial = ? AND address = ?"
        with self.transaction():
            if not self._run(query, trial, address):
                self._run("INSERT INTO cursors VALUES (NULL, ?, ?, '{}')", trial, address)
            ((run, cursor),) = self._run(query, trial, address)
            return run, self._decode(cursor, Cursor)

    def save_cursor(self, run: int, cursor: Cursor) -> None:
        self._run("UPDATE cursors SET cursor = ? WHERE run = ?", _encode(cursor), run)

    def mark_shown(self, run: int, receipts: Iterable[Receipt]) -> None:
        with self.transaction() as database:
            database.executemany(
                "REPLACE INTO shown VALUES (?, ?, ?)",
                ((run, each.id, each.position) for each in receipts if each.id is not None),
            )

    def mark_refused(self, run: int, row_id: int) -> None:
        self._run("REPLACE INTO shown VALUES (?, ?, ?)", run, row_id, _REFUSED)

    def unmark_refused(self, run: int) -> list[int]:
        """Returns their ids."""
        where = "FROM shown WHERE run = ? AND position = ?"
        with self.transaction():
            found = self._run(f"SELECT id {where}", run, _REFUSED)
            self._run(f"DELETE {where}", run, _REFUSED)
        return [row_id for (row_id,) in found]

    def unmark_shown(self, run: int, start: int) -> None:
        self._run("DELETE FROM shown WHERE run = ? AND position >= ?", run, start)

    def first_unshown(self, trial: int, run: int, after: int) -> int | None:
        found = self._run(f"SELECT number {_UNSHOWN} LIMIT 1", trial, after, run)
        return int(found[0][0]) if found else None

    def unshown(
        self, trial: int, run: int, after: int, *, rows: int, size: int
    ) -> list[PendingRow]:
        """The next rows that the run lacks, until their number or their bytes reach the limit."""
        waiting = []
        query = f"SELECT number, id, begins, entry {_UNSHOWN} LIMIT ?"
        with self.transaction() as database:
            for number, row_id, begins, entry in database.execute(query, (trial, after, run, rows)):
                waiting.append(self._row(number, row_id, begins, entry))
                if (size := size - len(entry)) <= 0:
                    break
        return waiting

    def _row(self, number: int, row_id: int, begins: int, entry: str) -> PendingRow:
        return PendingRow(number, row_id, bool(begins), self._decode(entry, StoredRow))

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self.transaction() as database:
            return database.execute(statement, values).fetchall()

    def _decode(self, blob: str, kind: type[_T]) -> _T:
        try:
            return msgspec.convert(json.loads(blob), kind)
        except (ValueError, TypeError) as error:
            self.damaged = True
            raise JournalError(f"the journal {self.path} is damaged: {error}") from error


def _encode(value: object) -> str:
    # The standard library's JSON keeps NaN, huge integers and file names that are not UTF-8.
    return json.dumps(msgspec.to_builtins(value, enc_hook=str), separators=(",", ":"))
