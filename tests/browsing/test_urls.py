"""Commands take the URLs that syncd prints, and prefixes that hold several stores."""

import json

import pytest

from syncd.browsing.keys import key_shown_as
from syncd.browsing.urls import parse_url
from syncd.store import Store
from syncd.store.filesystem import url_of
from syncd_mlflow.names import legal_name
from tests.browsing.helpers import put

SAVED = {"checkpoint-2": ("huggingface", 2)}


def state(**values):
    return {"checkpoint-2/trainer_state.json": json.dumps({"log_history": [{"step": 2, **values}]})}


@pytest.fixture
def old(writer, url):
    """The URL of a version that the newest snapshot no longer has."""
    put(writer, {"checkpoint-2/w": "old"}, checkpoints=SAVED)
    put(writer, {"checkpoint-2/w": "new"}, checkpoints=SAVED)
    put(writer, {"checkpoint-2/w": "other"}, "u", SAVED)
    return f"syncd://@1/t/checkpoint-2::{url}"


@pytest.fixture
def prefix(tmp_path):
    stores = {"a": state(eval_loss=0.5), "deep/b": state(eval_loss=0.25), "c": state(bleu=3)}
    for name, files in (*stores.items(), ("empty", None)):
        with Store(tmp_path / "all" / name) as store:
            writer = store.writer("w")
            files and put(writer, files, checkpoints=SAVED)
    return tmp_path / "all"


@pytest.mark.parametrize("path", ["", "t/a b", "@7", "@7/x", "t/@7", "new\nline"])
@pytest.mark.parametrize("snapshot", [None, 3])
def test_a_url_is_read_as_it_was_written(store, path, snapshot):
    assert parse_url(url_of(store, path, snapshot)) == (store.url, path, snapshot)


def test_the_snapshot_and_the_path_reach_the_command(cli, old, url, store, tmp_path):
    assert old in cli("checkpoints", url).out
    assert cli("cat", old, "w").out == cli("cat", old.replace("::", "/w::")).out == "old"
    assert [item["path"] for item in json.loads(cli("ls", old, "--json").out)] == [
        "t/checkpoint-2/w"
    ]
    cli("restore", old, "out")
    assert [path.read_text() for path in (tmp_path / "out").rglob("w")] == ["old"]
    assert cli("pin", old).out == "pinned snapshot 1\n"
    assert {item["trial"] for item in json.loads(cli("checkpoints", old, "--json").out)} == {"t"}
    assert [t["name"] for t in json.loads(cli("status", old, "--json").out)["trials"]] == ["t"]
    cli("rollback", old)
    assert [cli("cat", url, f"{trial}/checkpoint-2/w").out for trial in "tu"] == ["old", "other"]


@pytest.mark.parametrize("command", [["snapshots"], ["du"], ["verify"], ["prune", "--dry-run"]])
def test_a_command_about_a_whole_store_says_so(cli, old, url, command):
    result = cli(*command, old)
    assert result.out == cli(*command, url).out
    assert "all of the store" in result.err


def test_forget_takes_only_what_the_url_names(cli, old, url, store):
    assert "acts on the newest" in cli("forget", old, expect=2).err
    cli("forget", f"syncd://::{url}", expect=2)
    cli("forget", f"syncd://t::{url}", "", expect=2)
    assert store.snapshot().id == 3
    cli("forget", old.replace("@1/", ""))
    assert [store.snapshot().has(f"{trial}/checkpoint-2") for trial in "tu"] == [False, True]


def test_a_url_and_a_flag_may_not_disagree(cli, old):
    assert "two snapshots" in cli("ls", old, "--snapshot=2", expect=2).err
    assert "has a path already" in cli("restore", old, "out", "--trial=t", expect=2).err


def test_ls_lists_the_stores_under_a_prefix(cli, prefix):
    found = json.loads(cli("ls", prefix, "--json").out)
    assert [(item["path"], item["trials"], item["snapshot"]) for item in found] == [
        (f"{prefix}/a", 1, 1),
        (f"{prefix}/c", 1, 1),
        (f"{prefix}/deep/b", 1, 1),
        (f"{prefix}/empty", 0, None),
    ]
    assert cli("ls", prefix).out.splitlines()[1].split()[:2] == [f"{prefix}/a", "1"]


def test_checkpoints_ranks_across_stores(cli, prefix):
    lines = cli("checkpoints", prefix, "--sort", "eval/loss").out.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["deep/b/t", "a/t", "c/t"]
    assert lines[-1] == f"Lowest eval/loss: syncd://t/checkpoint-2::{prefix}/deep/b"
    assert "no metric rouge" in cli("checkpoints", prefix, "--sort=rouge", expect=2).err


@pytest.mark.parametrize("command", ["ls", "checkpoints", "status"])
def test_a_damaged_store_hides_no_other_and_is_no_success(cli, prefix, command):
    (prefix / "a/format.json").write_text("{")
    result = cli(command, f"file://{prefix}", expect=1)
    assert "deep/b" in result.out
    assert "a/format.json" in result.out + result.err


def test_a_ranking_of_nothing_is_a_failure(cli, writer, url):
    put(writer, {"metrics.csv": "step,loss\n1,0.5\n"})
    assert "no checkpoints to rank" in cli("checkpoints", url, "--sort=loss", expect=1).err
    put(writer, {"step_7.pt": "w"}, checkpoints={"step_7.pt": ("file", 7)})
    assert "no checkpoint has loss" in cli("checkpoints", url, "--sort=loss", expect=1).err
    cli("checkpoints", url)


@pytest.mark.parametrize(
    ("shown", "keys", "meant"),
    [
        ("eval/loss", ["loss", "eval_loss"], "eval_loss"),
        ("train/loss", ["train_loss", "loss"], "loss"),
        ("train/loss", ["loss", "train/loss"], "train/loss"),
        ("train/train_loss", ["train_loss", "loss"], "train_loss"),
        ("val/loss", ["val_loss", "val.loss"], None),
        ("loss", ["eval_loss", "train/loss"], None),
    ],
)
def test_the_key_that_a_tracker_shows(shown, keys, meant):
    assert key_shown_as(shown, keys) == meant


@pytest.mark.parametrize("key", ["metrics/mAP50(B)", "pass@1", "acc %", "a//b"])
def test_the_key_that_mlflow_shows(key):
    assert key_shown_as(legal_name(key), [key, "loss"]) == key


@pytest.mark.parametrize(
    "logs",
    [
        {"a.csv": "step,loss\n7,9\n", "b.csv": "step,train/loss\n7,0.5\n"},
        {"log.jsonl": "".join(f'{{"current_steps": {n}, "loss": 0.5}}\n' for n in range(1, 9))},
        {"history.json": json.dumps([{"step": n, "loss": 0.5} for n in range(1, 9)], indent=1)},
    ],
)
def test_any_log_that_a_tracker_gets_can_rank(cli, writer, url, logs):
    put(writer, {"step_7.pt": "w", **logs}, checkpoints={"step_7.pt": ("file", 7)})
    assert json.loads(cli("checkpoints", url, "--sort=train/loss", "--json").out)[0]["value"] == 0.5
