"""`syncd get` and `syncd.local_path`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import syncd
from syncd.capture.recognition import SINGLE_FILE
from syncd.store import DamageError, Link
from tests.browsing.helpers import put
from tests.support.command import picture

MODEL = {"checkpoint-9/config.json": "{}", "checkpoint-9/shards/1.bin": "weights" * 999}
FILES = {"config.json": b"{}", "shards/1.bin": b"weights" * 999}

# Counts the packs that it reads, and with an argument stops for good after the first.
ASKER = """
import os, signal, sys, syncd
from syncd.store.backends.local import LocalBackend

read = LocalBackend.read
def counting(self, name, span=None):
    if name.startswith("packs/"):
        print("read", file=sys.stderr)
        if sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGSTOP)
    return read(self, name, span)
LocalBackend.read = counting
print(syncd.local_path(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(writer, url):
    put(writer, MODEL, checkpoints={"checkpoint-9": ("huggingface", 9)})
    return f"syncd://t/checkpoint-9::{url}"


def files_in(directory):
    found = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in found}


def ask(*arguments):
    command = [sys.executable, "-c", ASKER, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_same_content_is_fetched_once_whatever_its_snapshot(model, writer, url, cache):
    path = syncd.local_path(model)
    assert files_in(path) == FILES
    assert path.is_relative_to(cache)
    put(writer, {"other": "x"})
    for pack in Path(url, "packs").iterdir():
        pack.unlink()
    assert syncd.local_path(model) == syncd.local_path(f"syncd://@1/t/checkpoint-9::{url}") == path


def test_a_new_version_gets_another_path(model, writer):
    old = syncd.local_path(model)
    put(writer, {"checkpoint-9/config.json": "[]"})
    assert (syncd.local_path(model) / "config.json").read_text() == "[]"
    assert files_in(old) == FILES


def test_a_url_outlasts_the_rotation_of_its_checkpoint(model, writer):
    put(writer, {"checkpoint-9": None, "checkpoint-10/config.json": "[]"})
    assert files_in(syncd.local_path(model)) == FILES


@pytest.mark.parametrize("harm", ["overwrite", "delete", "add", "clear"])
def test_a_copy_that_was_touched_is_mended(model, harm):
    path = syncd.local_path(model)
    config = path / "config.json"
    if harm == "overwrite":
        config.write_text("[]")
    elif harm == "add":
        (path / "adapter_config.json").write_text("{}")
    elif harm == "delete":
        config.unlink()
    else:
        subprocess.run(["rm", "-r", path], check=True)
    assert files_in(syncd.local_path(model)) == FILES


def test_damage_in_the_store_gives_no_path(model, url):
    for pack in Path(url, "packs").iterdir():
        pack.write_bytes(bytes(pack.stat().st_size))
    for _ in range(2):
        with pytest.raises(DamageError):
            syncd.local_path(model)


def test_of_processes_that_wait_for_a_killed_one_only_one_fetches(model):
    with ask(model, "stop") as victim:
        os.waitpid(victim.pid, os.WUNTRACED)
        others = [ask(model) for _ in range(3)]
        victim.send_signal(signal.SIGKILL)
    outputs = [other.communicate() for other in others]
    (path,) = {out.strip() for out, _ in outputs}
    assert files_in(Path(path)) == FILES
    assert sum("read" in err for _, err in outputs) == 1


def test_a_file_keeps_its_name_and_brings_the_rest_of_its_checkpoint(writer, url):
    saves = {"ckpt-1.index": "i", "ckpt-1.data-00000-of-00001": "d", "notes.txt": "n"}
    put(writer, saves, checkpoints={"ckpt-1.index": (SINGLE_FILE, 1)})
    path = syncd.local_path(f"syncd://t/ckpt-1.index::{url}")
    assert path.name == "ckpt-1.index"
    assert sorted(os.listdir(path.parent)) == ["ckpt-1.data-00000-of-00001", "ckpt-1.index"]
    assert syncd.local_path(f"syncd://t/notes.txt::{url}").read_text() == "n"


def test_links_lead_to_the_same_bytes_as_in_the_store(writer, url):
    links = {
        "best": "m",
        "m/inner": "../m/a",
        "m/vocabulary": "../shared",
        "m/up": "..",
        "m/lost": "/etc/passwd",
        "shared/again": ".",
    }
    put(writer, {"m/a": "a", "shared/words": "w"} | {p: Link(to, 1) for p, to in links.items()})
    path = syncd.local_path(f"syncd://t/best::{url}")
    assert files_in(path) == {"a": b"a", "inner": b"a", "vocabulary/words": b"w"}
    assert os.readlink(path / "inner") == "a"


def test_get_prints_the_path(cli, model, tmp_path):
    assert cli("get", model).out == f"{syncd.local_path(model)}\n"
    assert cli("get", model, "best").out == f"{tmp_path / 'best'}\n"
    assert files_in(tmp_path / "best") == FILES


def test_get_overwrites_only_with_force(cli, model, tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/config.json").write_text("mine")
    (tmp_path / "best/notes").write_text("mine")
    before = picture(tmp_path / "best")
    assert "--force" in cli("get", model, "best", expect=1).err
    assert picture(tmp_path / "best") == before
    cli("get", model, "best", "--force")
    assert files_in(tmp_path / "best") == FILES | {"notes": b"mine"}


def test_what_is_wrong_is_named(cli, model, url, cache):
    assert "names no store" in cli("get", "syncd://t/checkpoint-9", expect=2).err
    assert "cannot read t/nothing" in cli("get", f"syncd://t/nothing::{url}", expect=2).err
    assert "no snapshot 7" in cli("get", f"syncd://@7/t::{url}", expect=1).err
    assert "syncd restore" in cli("get", model, "s3://bucket/plain", expect=2).err
    cache.write_text("")
    assert "XDG_CACHE_HOME" in cli("get", model, expect=1).err
