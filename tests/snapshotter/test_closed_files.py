"""Closed files come back byte for byte. A database that stays open comes back sound."""

import contextlib
import random
import sqlite3
import subprocess
import sys

import pytest

from tests.support.command import picture
from tests.support.node import write

NAMES = (
    "predictions.tsv", "table.csv", "rows.jsonl", "result.json", "config.json", "train.log",
    "stdout", "a.out", "notes.txt", "events.out.tfevents.1", "run.wandb", "study.db", "x.npy",
    "x.pkl", "latest",
)  # fmt: skip
PIECES = (
    b"\n", b"\n", b"\r\n", b"\r", b'"', b",", b"\t", b"1,2\n", b'{"a": 1}\n', b'{"a": ', b"}",
    b"word", b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b"\x80\x04", b"PK\3\4", b"\x93NUMPY",
)  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
def test_any_closed_file_restores_exactly_or_status_names_it(node, seed):
    chance = random.Random(seed)
    for _ in range(2):  # the second versions meet stored ones
        for trial in range(15):
            for name in NAMES:
                pieces = chance.choices(PIECES, k=chance.randrange(12))
                write(node / f"t{trial}/{name}", b"".join(pieces))
        waiting, stored, disk = node.sync(), node.stored(), picture(node.root)
        differing = {path for path in disk if stored.get(path) != disk[path]}
        told = " ".join(node.status.warnings)
        assert {path for path in differing if path not in waiting and path not in told} == set()
        assert len(differing) < len(disk) / 5


def test_one_open_quote_costs_a_finished_table_nothing(node):
    rows = ["id\ttext\n", '1\t"as he said\n', *(f"{n}\tword\n" for n in range(2, 1000))]
    write(node / "t/predictions.tsv", "".join(rows))
    write(node / "t/train.log", "the last line has no end")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


_WRITER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], timeout=0)
database.execute(f"PRAGMA journal_mode = {sys.argv[2]}")
database.execute("CREATE TABLE trials (number, padding)")
for number, _ in enumerate(sys.stdin):
    database.commit()
    database.execute("INSERT INTO trials VALUES (?, zeroblob(5000))", [number])
    print(flush=True)
"""


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_an_open_database_is_stored_with_its_committed_transactions(node, tmp_path, mode):
    command = [sys.executable, "-c", _WRITER, node / "study.db", mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        for committed in range(3):
            writer.stdin.write(b"\n")
            writer.stdin.flush()
            assert writer.stdout.readline()
            assert node.sync() == {}
            ((name, data),) = node.stored_files().items()
            with contextlib.closing(sqlite3.connect(write(tmp_path / name, data))) as copy:
                assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                assert copy.execute("SELECT count(*) FROM trials").fetchall() == [(committed,)]
    assert writer.returncode == 0
