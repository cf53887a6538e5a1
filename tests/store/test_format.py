"""Stores outlive releases: the golden one must stay readable, and bad bytes must stay harmless."""

import contextlib
import os
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from syncd.errors import MissingExtraError, SyncdError, UsageError
from syncd.store import (
    Checkpoint,
    DamageError,
    Directory,
    Link,
    NewerFormatError,
    Owner,
    Store,
    restore,
)
from syncd.store import format as layout
from syncd.store.entries import hash_of
from tests.store.helpers import contents, files_under, save

REPOSITORY = Path(__file__).parents[2]
GOLDEN = REPOSITORY / "tests/golden/format-1"
GOLDEN_2 = GOLDEN.with_name("format-2")
HASHES_2 = {
    "t/log.csv": "e4d80b9a150c6d38",
    "t/checkpoint-3/model.safetensors": "e6f96f3f53df9251",
    "t/checkpoint-3/optimizer.pt": "f7b71a3b368618ca",
}
HEAD = "snapshots/000000000002"
FILES = {
    "t/c/meta": b"{}",
    "t/c/weights": bytes(range(256)) * 20,
    "t/log.csv": b"step,loss\n" * 20 + b"1,0.5\n",
    "t/\udcff": b"",
}


@pytest.fixture
def golden(url):
    return shutil.copytree(GOLDEN, url)


def test_the_golden_store(golden):
    store = Store(golden)
    assert store.experiment().name == "golden"
    listed = [(info.id, info.writer, info.files, info.pinned) for info in store.snapshots()]
    assert listed == [(1, "node-a", 6, True), (2, "node-b", 5, False)]
    head = store.snapshot()
    assert contents(head) == FILES
    assert contents(store.snapshot(1))["t/gone"] == b"gone"
    assert head.lookup("t/latest") == Link("c", 7, "node-a")
    assert head.lookup("t/empty") == Directory(0o700, 8)
    assert head.lookup("t/log.csv").version == "38e7b84536acb657e830e395"
    trial = head.trial("t")
    assert trial.owners == {0: Owner("node-b", 2, ("node-a",))}
    assert replace(trial.checkpoints["t/c"], version="") == Checkpoint("generic", 100, 5122, 1)
    assert save(store.writer("node-b"), {"t/more": b"x"}).created
    assert store.verify(data=True).sound == (1, 2, 3)


def test_the_golden_store_of_format_2(url):
    store = Store(shutil.copytree(GOLDEN_2, url))
    assert (store.format_version(), store.retention().keep_checkpoints) == (2, 1)
    head = store.snapshot()
    assert {path: hash_of(data).hex()[:16] for path, data in contents(head).items()} == HASHES_2
    extents = [e for path in HASHES_2 for e in head.lookup(path).content.extents]
    assert {(e.width, bool(e.base)) for e in extents} == {
        (0, False),
        (2, True),
        (4, True),
        (4, False),
    }
    kept = store.what_is_left(2).open("t/checkpoint-2/model.safetensors").read()
    assert hash_of(kept).hex()[:16] == "15b2e430664cff28"
    assert save(store.writer("node-a"), {"t/more": b"x"}).created
    assert store.verify(data=True).ok


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("format.json", b'"version": 1', b'"version": 3'), (HEAD, b"snapshot 1", b"snapshot 3")],
)
def test_a_newer_format_is_refused(golden, name, old, new):
    (golden / name).write_bytes((golden / name).read_bytes().replace(old, new))
    before = files_under(golden)
    for call in (Store.snapshots, Store.prune, lambda store: store.writer("a")):
        with pytest.raises(NewerFormatError, match=r"version 3.*upgrade"):
            call(Store(golden))
    assert files_under(golden) == before


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": "other", "version": 7}'])
def test_a_store_without_its_identity_is_not_taken_for_empty(golden, text):
    (golden / "format.json").unlink() if text is None else (golden / "format.json").write_text(text)
    with pytest.raises(DamageError, match=r"format\.json"):
        Store(golden).writer("a")


def forge(golden, rows):
    manifest = layout.decode_manifest((GOLDEN / HEAD).read_bytes())
    forged = replace(manifest, recent=manifest.recent | rows)
    (golden / HEAD).write_bytes(layout.encode_manifest(forged))


@pytest.mark.parametrize(
    "key",
    [b"e..\0x", b"et\0..", b"e\0../x", b"e/\0x", b"et/latest\0x", b"et/out\0x", b"e\0", b"eno-nul"],
)
def test_a_path_that_leads_elsewhere_is_damage(golden, tmp_path, key):
    link = layout.encode_entry(Link(str(tmp_path), 0))
    forge(golden, {b"et\0out": link, key: link})
    with pytest.raises(DamageError):
        restore(golden, tmp_path / "target")
    assert [*tmp_path.iterdir()] == [golden]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        start = chance.randrange(len(data) + 1)
        junk = chance.choice([chance.randbytes(1), b"", b"/", b"..", b"\0", b"\xff" * 8, b"-9e999"])
        data[start : start + chance.choice([0, len(junk), len(junk), 3])] = junk
    return bytes(data)


@pytest.mark.slow
def test_fuzzed_snapshots_with_good_checksums(golden, tmp_path):
    chance = random.Random(0)
    rows = dict(Store(golden).snapshot().table.scan(b""))
    first_line, _, compressed = (GOLDEN / HEAD).read_bytes()[:-33].partition(b"\n")
    outcomes = set()
    for _ in range(3000 if os.getenv("SYNCD_TEST_FULL") else 600):
        key = chance.choice(sorted(rows))
        if (part := chance.randrange(4)) == 0:
            fields = mutate(zstandard.decompress(compressed), chance)
            body = first_line + b"\n" + zstandard.compress(fields)
            (golden / HEAD).write_bytes(body + hash_of(body) + b"\n")
        elif part == 1:
            forge(golden, {mutate(key, chance): rows[key]})
        else:
            forge(golden, {key: mutate(rows[key], chance)})
        store = Store(golden)
        store.verify(data=True)
        for call in (store.snapshots, lambda: store.prune(dry_run=True)):  # noqa: B023
            with contextlib.suppress(SyncdError):
                call()
        try:
            outcomes.add(type(restore(store, tmp_path / "deep/target")).__name__)
        except SyncdError as error:
            outcomes.add(type(error).__name__)
        assert {*tmp_path.glob("*"), *tmp_path.glob("deep/*")} <= {
            golden,
            tmp_path / "deep",
            tmp_path / "deep/target",
        }
        shutil.rmtree(tmp_path / "deep", ignore_errors=True)
    assert {"RestoreResult", "DamageError"} <= outcomes


URL_PARTS = [
    "s3",
    "gs",
    "az",
    "file",
    "memory",
    "x",
    "://",
    ":",
    "/",
    "::",
    "@",
    "?",
    "[",
    "~",
    "\0",
]


@given(st.lists(st.sampled_from(URL_PARTS) | st.text(max_size=2), max_size=7).map("".join))
def test_fuzzed_urls(url):
    with contextlib.suppress(UsageError):
        store = Store(url)
        assert store.local_path.is_absolute() if store.local_path else "://" in store.url


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket/x", "did you mean s3://"),
        ("S3://bucket/x", "did you mean s3://"),
        ("s3:/bucket/x", "did you mean s3://bucket/x"),
        ("s3://", "names no bucket"),
        ("s3://key:hunter2@bucket/x", "through the environment"),
        ("az://container/x?sig=hunter2", "through the environment"),
        ("", "is not a store"),
    ],
)
def test_a_wrong_url_is_explained_without_its_secret(url, message):
    with pytest.raises(UsageError, match=message) as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(MissingExtraError, match=r"pip install 'syncd\[gcs\]'"):
        Store("gs://bucket/x")


def test_a_file_is_not_a_store(url):
    url.write_text("")
    with pytest.raises(SyncdError, match="give the path of a directory"):
        Store(url).writer("a")
