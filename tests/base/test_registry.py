"""Other people's packages, installed beside an unchanged syncd."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.command import picture, syncd
from tests.support.node import write
from tests.support.waiting import installed

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"

FAULTY = """
from syncd.capture import CheckpointKind

class Empty: ...

class Unranked:
    claims = read = print

class Stillborn(CheckpointKind):
    def __init__(self):
        raise RuntimeError("no licence")

class Raising:
    rank = 1
    read = print

    def claims(self, path):
        raise KeyError(path)

class Picky:
    check = open = environment = close = print

    def __init__(self, url, directory):
        url.options["token"]
"""
ENTRY_POINTS = """
[syncd.trackers]
absent = no_such_module:Tracker
picky = faulty:Picky

[syncd.readers]
csv = faulty:Raising
empty = faulty:Empty
exiting = exiting:Reader
raising = faulty:Raising
unranked = faulty:Unranked

[syncd.checkpoints]
stillborn = faulty:Stillborn
"""
CAUSES = {
    "absent": "No module named 'no_such_module'",
    "csv": "syncd has a plugin of the same name",
    "empty": "has no method claims",
    "exiting": "SystemExit(3)",
    "unranked": "as its rank",
    "stillborn": "no licence",
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    home = tmp_path_factory.mktemp("example")
    command = [
        installed("uv"), "--offline", "--no-cache", "--no-config", "pip", "install",
        "--python", sys.executable, "--target", home / "site", "--no-deps", "--no-build-isolation",
        shutil.copytree(EXAMPLE, home / "source"),
    ]  # fmt: skip
    subprocess.run(command, check=True)
    return home / "site"


@pytest.fixture
def faulty(tmp_path):
    site, metadata = tmp_path / "site", tmp_path / "site/faulty-2.0.dist-info"
    write(site / "faulty.py", FAULTY)
    write(site / "exiting.py", "raise SystemExit(3)")
    write(metadata / "METADATA", "Metadata-Version: 2.1\nName: faulty\nVersion: 2.0\n")
    write(metadata / "entry_points.txt", ENTRY_POINTS)
    return site


def having(*sites):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sites))}


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def curve(database):
    rows = query(database, "SELECT step, json FROM rows ORDER BY position")
    return [(step, json.loads(values)["loss"]) for step, values in rows]


def test_the_example_passes_its_contracts(example, tmp_path):
    tests = shutil.copytree(EXAMPLE / "tests", tmp_path / "tests")
    subprocess.run([installed("pytest"), "-q"], cwd=tests, env=having(example), check=True)


def test_the_example_is_listed(example):
    lines = syncd("plugins", env=having(example)).stdout.splitlines()
    assert [line.split() for line in lines if "syncd-example" in line] == [
        ["syncd.trackers", "sqlite", "syncd-example", "1.0", "ok"],
        ["syncd.readers", "logfmt", "syncd-example", "1.0", "ok"],
        ["syncd.checkpoints", "manifest", "syncd-example", "1.0", "ok"],
    ]


def test_the_example_syncs_a_trial_across_two_nodes(example, tmp_path):
    def watch(state, expect):
        options = ["--to=store", "--track=sqlite://runs.db", "--settle=0", f"--state={state}"]
        return syncd(
            "watch", "root", "--once", *options, cwd=tmp_path, env=having(example), expect=expect
        )

    def stored():
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        syncd("restore", "store", "copy", cwd=tmp_path)
        return picture(tmp_path / "copy/a")

    trial = tmp_path / "root/a"
    write(trial / "metrics.log", "step=1 loss=0.5\nstep=2 loss=0.25\n")
    write(trial / "save-2/MANIFEST", "weights\noptimizer\n")
    write(trial / "save-2/weights")
    assert "has no optimizer" in watch("first", expect=1).stderr
    assert list(stored()) == ["metrics.log"]

    write(trial / "save-2/optimizer")
    write(trial / "metrics.log", "step=1 loss=0.5\noops\nstep=2 loss=0.75\n")
    assert "skipped line 2 of a/metrics.log" in watch("second", expect=0).stderr
    assert stored() == picture(trial)
    assert curve(tmp_path / "runs.db") == [(1, 0.5), (2, 0.25), (2, 0.75)]
    assert query(tmp_path / "runs.db", "SELECT run, step FROM checkpoints") == [(1, 2)]


def test_each_plugin_that_fails_to_load_is_named_with_its_cause(faulty):
    plugins = json.loads(syncd("plugins", "--json", env=having(faulty), expect=1).stdout)
    failed = {plugin["name"]: plugin for plugin in plugins if plugin["problem"]}
    assert failed.keys() == CAUSES.keys()
    for name, cause in CAUSES.items():
        assert failed[name]["package"] == "faulty"
        assert cause in failed[name]["problem"]
        assert failed[name]["problem"].endswith("repair or uninstall faulty")


def test_faulty_plugins_harm_no_other(example, faulty, tmp_path):
    write(tmp_path / "root/a/metrics.csv", "step,loss\n1,0.5\n")
    write(tmp_path / "root/a/model.pt")
    command = [installed("syncd"), "watch", "root", "--once", "--to=store", "--settle=0"]
    log = subprocess.run(
        [*command, "--track=sqlite://runs.db"],
        cwd=tmp_path, env=having(faulty, example), check=True, capture_output=True, text=True,
    ).stderr  # fmt: skip
    assert curve(tmp_path / "runs.db") == [(1, 0.5)]
    assert len(query(tmp_path / "runs.db", "SELECT url FROM checkpoints")) == 1
    for name in CAUSES.keys() - {"absent"}:
        assert log.count(f"cannot load {name!r}") == 1
    assert log.count("the reader 'raising' failed") == 1


@pytest.mark.parametrize("name", ["absent", "picky"])
def test_a_faulty_tracker_that_is_asked_for_is_a_wrong_setting(faulty, tmp_path, name):
    result = syncd("watch", tmp_path, f"--track={name}://x", env=having(faulty), expect=2)
    assert repr(name) in result.stderr


def test_a_plugins_log_is_stored_while_it_is_open_up_to_its_last_record(example, tmp_path):
    site, metadata = tmp_path / "site", tmp_path / "site/own-1.0.dist-info"
    write(
        site / "own.py",
        "from syncd_example.reader import LogfmtReader\n"
        "class Reader(LogfmtReader):\n"
        "    def claims(self, path): return path.endswith('.logfmt')\n",
    )
    write(metadata / "METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
    write(metadata / "entry_points.txt", "[syncd.readers]\nown = own:Reader\n")
    (tmp_path / "root").mkdir()
    with open(tmp_path / "root/train.logfmt", "wb", buffering=0) as log:
        log.write(b"step=1 loss=0.5\nstep=2 lo")
        options = {"cwd": tmp_path, "env": having(example, site), "expect": None}
        syncd("watch", "root", "--once", "--to=store", "--state=state", **options)
    syncd("restore", tmp_path / "store", tmp_path / "copy")
    assert (tmp_path / "copy/train.logfmt").read_bytes() == b"step=1 loss=0.5\n"
