"""Remembers which stored version of each item this writer has seen, and as which local file."""

import hashlib
import logging
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from syncd.base.sqlite import discard_database, is_damage, open_database
from syncd.capture.trial import Stamp

log = logging.getLogger(__name__)

_SCHEMA = """
    CREATE TABLE seen (
        path BLOB PRIMARY KEY, trial BLOB NOT NULL, fingerprint TEXT NOT NULL,
        version TEXT NOT NULL, checkpoint_kind TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX seen_by_trial ON seen (trial)
"""
_COLUMNS = "path, trial, fingerprint, version, checkpoint_kind"
_FIELDS = "(%r, %d, %d, %d, %d, %d)"
_PATHS_IN_A_QUERY = 500
_LAST_COMMIT = "/"  # no path, and no trial
# As `os.fsdecode` does it, which costs a restart too much.
_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()

TRIMMED = "trimmed "
"""Before the fingerprint of a closed log that is stored without its unfinished last record."""


class Seen(NamedTuple):
    trial: str

    fingerprint: str
    """Of the local stamps; empty while the store holds only a part, as of a log."""

    version: str
    checkpoint_kind: str = ""

    @property
    def is_shared(self) -> bool:
        """We sent one part of this checkpoint, and have not seen the whole."""
        return not self.version


class SyncIndex:
    """A cache for one thread. What it forgets is read again, and is then never deleted by us."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = open_database(path, _SCHEMA, version=1)

    def get(self, path: str) -> Seen | None:
        return next((seen for _, seen in self._select("WHERE path = ?", path)), None)

    def get_each(self, paths: Iterator[str]) -> Iterator[tuple[str, Seen | None]]:
        while batch := [*islice(paths, _PATHS_IN_A_QUERY)]:
            found = dict(self._select(f"WHERE path IN ({','.join('?' * len(batch))})", *batch))
            yield from ((path, found.get(path)) for path in batch)

    def of_trial(self, trial: str) -> Iterator[tuple[str, Seen]]:
        """Do not update the index while this is read."""
        return self._select("INDEXED BY seen_by_trial WHERE trial = ?", trial)

    def all(self) -> Iterator[tuple[str, Seen]]:
        return self._select("WHERE trial != ?", _LAST_COMMIT)

    def last_commit(self) -> tuple[int, str]:
        """The number and token of the snapshot that the rows were last true of."""
        seen = self.get(_LAST_COMMIT)
        return (int(seen.fingerprint), seen.version) if seen else (0, "")

    def note_commit(self, number: int, token: str) -> None:
        self.update({_LAST_COMMIT: Seen(_LAST_COMMIT, str(number), token)})

    def last_claim(self, trial: str) -> tuple[int, int, str]:
        """The epoch that this writer's last takeover began, and its snapshot's number and token."""
        seen = self.get(f"/{trial}/")
        epoch, number = map(int, seen.fingerprint.split()) if seen else (0, 0)
        return epoch, number, seen.version if seen else ""

    def note_claim(self, trial: str, epoch: int, number: int, token: str) -> None:
        self.update({f"/{trial}/": Seen(_LAST_COMMIT, f"{epoch} {number}", token)})

    def update(self, seen: Mapping[str, Seen], forgotten: Iterable[str] = ()) -> None:
        rows = [(os.fsencode(path), os.fsencode(s.trial), *s[1:]) for path, s in seen.items()]
        gone = [(os.fsencode(path),) for path in forgotten]
        if not rows and not gone:
            return
        with self._surviving(), self._database:
            self._database.executemany("DELETE FROM seen WHERE path = ?", gone)
            self._database.executemany("REPLACE INTO seen VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    def _select(self, condition: str, *values: str) -> Iterator[tuple[str, Seen]]:
        query = f"SELECT {_COLUMNS} FROM seen {condition}"
        try:
            cursor = self._database.execute(query, [*map(os.fsencode, values)])
            for path, trial, mark, version, kind in cursor:
                fields = trial.decode(*_NAMES), mark, version, kind
                yield path.decode(*_NAMES), tuple.__new__(Seen, fields)
        except sqlite3.Error:
            with self._surviving():
                raise

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Snapshots must go on when the state's disk is full or its file is damaged."""
        try:
            yield
        except sqlite3.Error as error:
            if not is_damage(error):
                log.warning("cannot use %s (%s), so files will be read again", self._path, error)
                return
            log.warning("the state file %s is damaged (%s) and will be rebuilt", self._path, error)
            self._database.close()
            discard_database(self._path)
            self._database = open_database(self._path, _SCHEMA, version=1)


def fingerprint(stamps: Mapping[str, Stamp]) -> str:
    return _digest(", ".join([_FIELDS % (path, *stamps[path]) for path in sorted(stamps)]))


def fingerprint_of_file(path: str, stamp: Stamp) -> str:
    return _digest(_FIELDS % (path, *stamp))


def _digest(fields: str) -> str:
    return hashlib.blake2b(f"[{fields}]".encode(), digest_size=12).hexdigest()
