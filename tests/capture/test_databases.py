"""A copy of a database is of one moment, and its writer does not notice."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from syncd.capture import database_copier
from syncd.capture.databases import copy_database, is_open_in_this_process, is_side_file, is_sqlite
from syncd.capture.readiness import NotReadyError

ACCOUNTS = 400
OPEN = """
import os, random, sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
db.executescript(sys.argv[2])
"""
TRANSFERS = """
print(flush=True)
for n in range(1, 10**9):
    db.execute("BEGIN")
    for amount in (n, -n):
        db.execute("UPDATE accounts SET balance = balance + ? WHERE rowid = ?",
                   (amount, random.randint(1, 400)))
    db.execute("UPDATE commits SET n = ?", (n,))
    db.execute("COMMIT")
    os.pwrite(progress, n.to_bytes(8), 0)
"""
HALF_A_TRANSACTION = """
db.executescript('''UPDATE commits SET n = 7; PRAGMA cache_size = 5;
                    BEGIN; UPDATE accounts SET balance = 1; UPDATE commits SET n = 8''')
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def database(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "scratch").mkdir()
    path = tmp_path / "root/study.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("CREATE TABLE commits AS SELECT 0 n; CREATE TABLE accounts(balance, pad)")
        db.executemany("INSERT INTO accounts VALUES (0, ?)", [(bytes(1000),)] * ACCOUNTS)
    return path


@contextmanager
def writer(database, pragmas, script):
    command = [sys.executable, "-c", OPEN + script, database, pragmas]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def commits_in_a_copy(database, tries=1):
    """The copy must be sound, and its balances must add up."""
    scratch, restored = database.parents[1] / "scratch", database.parents[1] / "restored.db"
    try:
        descriptor = copy_database(database, scratch)
    except NotReadyError:
        if tries == 1:
            raise
        return commits_in_a_copy(database, tries - 1)
    with open(descriptor, "rb") as copy:
        assert is_sqlite(descriptor)
        assert not os.listdir(scratch)
        restored.write_bytes(copy.read())
    with closing(sqlite3.connect(restored)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT sum(balance), count(*) FROM accounts").fetchone() == (0, ACCOUNTS)
        return db.execute("SELECT n FROM commits").fetchone()[0]


def state_of(folder):
    return {
        p: (p.stat().st_ctime_ns, p.is_file() and p.read_bytes())
        for p in (folder, *folder.iterdir())
    }


@pytest.mark.parametrize(
    "pragmas",
    [
        "PRAGMA journal_mode = DELETE",
        "PRAGMA journal_mode = DELETE; PRAGMA synchronous = OFF",
        "PRAGMA journal_mode = TRUNCATE",
        "PRAGMA journal_mode = PERSIST",
        "PRAGMA locking_mode = EXCLUSIVE",
        "PRAGMA journal_mode = WAL",
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 100",
    ],
)
def test_a_writer_at_full_speed_is_copied_and_never_fails(database, tmp_path, pragmas):
    progress = tmp_path / "progress"
    progress.touch()
    script = f"progress = os.open({str(progress)!r}, os.O_WRONLY)" + TRANSFERS
    with writer(database, pragmas, script) as process:
        for _ in range(6):
            committed = int.from_bytes(progress.read_bytes())
            assert commits_in_a_copy(database, tries=5) >= committed
        assert process.poll() is None


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(("mode", "side_file"), [("DELETE", "-journal"), ("WAL", "-wal")])
def test_half_a_transaction_is_left_out_and_nothing_is_touched(
    database, mode, side_file, is_killed
):
    with writer(database, f"PRAGMA journal_mode = {mode}", HALF_A_TRANSACTION) as process:
        if is_killed:
            process.kill()
            process.wait()
        assert os.path.getsize(f"{database}{side_file}") > 100_000
        before = state_of(database.parent)
        assert commits_in_a_copy(database) == 7
        assert state_of(database.parent) == before


def test_half_a_transaction_without_a_journal_is_not_copied(database, monkeypatch, capsys):
    monkeypatch.setattr(database_copier, "_PATIENCE_SECONDS", 0)
    with writer(database, "PRAGMA journal_mode = MEMORY", HALF_A_TRANSACTION):
        database_copier.main(str(database), f"{database}.copy")
    assert capsys.readouterr().out == "changes faster than it can be copied"
    assert not os.path.exists(f"{database}.copy")


def test_a_closed_wal_database_gets_no_side_files(database):
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    before = state_of(database.parent)
    assert commits_in_a_copy(database) == 0
    assert state_of(database.parent) == before


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_a_writer_in_this_process_keeps_its_locks(database, mode):
    assert not is_open_in_this_process(database)
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = {mode}; BEGIN; UPDATE commits SET n = 1")
        assert is_open_in_this_process(database)
        assert commits_in_a_copy(database) == 0
        # Leaving the WAL needs the lock on the database itself.
        rival = "BEGIN IMMEDIATE" if mode == "DELETE" else "PRAGMA journal_mode = DELETE"
        done = subprocess.run(
            [sys.executable, "-c", OPEN, database, rival], capture_output=True, check=False
        )
        assert b"database is locked" in done.stderr


def test_a_collation_that_only_the_writer_has_is_no_obstacle(database, tmp_path):
    with closing(sqlite3.connect(database)) as db:
        db.create_collation("own", lambda a, b: 0)
        db.executescript("CREATE TABLE t(a UNIQUE COLLATE own); INSERT INTO t VALUES ('a')")
    os.close(copy_database(database, tmp_path / "scratch"))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (os.unlink, "could not be copied: No such file"),
        (lambda path: path.write_text("text"), "is not a SQLite database"),
        (lambda path: os.truncate(path, 40_000), "SQLite"),
    ],
)
def test_a_failed_try_says_why_and_leaves_nothing(database, tmp_path, damage, reason):
    damage(database)
    with pytest.raises(NotReadyError, match=reason) as raised:
        copy_database(database, tmp_path / "scratch")
    assert raised.value.ready_in == 0
    assert not os.listdir(tmp_path / "scratch")


def test_side_files_are_known_by_name():
    assert {is_side_file(f"a/b.db-{end}") for end in ("wal", "shm", "journal")} == {"a/b.db"}
    assert {is_side_file(name) for name in ("b.db", "-wal", "a/-wal", "b.wal")} == {None}
