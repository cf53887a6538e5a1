import json
import os

import pytest

from syncd.metrics.readers import describe, limits
from syncd.metrics.readers import stat_cache as stat_cache
from tests.metrics.readers.support import scan, write

YAML = "lr: 1e-3\nmodel:\n  name: café\n"
JSON = '{"lr": 0.001,\n "model": {"name": "café"}}\n'
ALIASES = "a0: &a0 {0}\n" + "".join(f"a{n + 1}: &a{n + 1} {{{n + 1}}}\n" for n in range(40))


def laughs(first, twice):
    return ALIASES.format(first, *(twice.replace("@", f"*a{n}") for n in range(40)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "content"), [("config.yaml", YAML), ("config.json", JSON)])
def test_configs_as_people_save_them(tmp_path, name, content, encoding):
    trial = write(tmp_path, {name: content.replace("\n", "\r\n").encode(encoding)})
    assert describe(trial).config == {"lr": 0.001, "model/name": "café"}


def test_secrets_are_masked_wherever_they_are(tmp_path):
    config = {
        "wandb": {"apiKey": "hunter2"},
        "auth": {"user": "hunter2"},
        "token": {"value": "hunter2"},
        "db": "postgres://me:hunter2@host/db",
        "stages": [{"password": "hunter2"}],
        "argv": ["--hf-token", "hunter2", "--secret=hunter2"],
        "env": {"OPENAI_KEY": "hunter2"},
        "DB_PASS": "hunter2",
        "command": "train.py --api-key hunter2 --lr 1",
        "max_tokens": 5,
    }
    found = describe(write(tmp_path, {"params.json": json.dumps(config)})).config
    assert "hunter2" not in repr(found)
    assert (len(found), found["max_tokens"]) == (len(config), 5)


def test_python_tags_run_nothing(tmp_path):
    content = f"x: !!python/object/apply:os.mkdir [{tmp_path}/made]\nact: !!python/name:a.ReLU ''\n"
    assert describe(write(tmp_path, {"hparams.yaml": content})).config["act"] == "a.ReLU"
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("params.json", ""),
        ("params.json", '{"lr": '),
        ("params.json", "[" * 100_000),
        ("params.json", '{"lr": 2}' + " " * limits.CONFIG_BYTES),
        ("args.yaml", ""),
        ("args.yaml", "lr: [1"),
        ("args.yaml", "a:\n" + "- " * 5000),
        ("args.yaml", "a: " + "[" * 100_000),
        ("args.yaml", "a: !!int ''"),
        ("args.yaml", laughs("{x: 1}", "{x: @, y: @}")),
    ],
    ids=lambda value: value[:20],
)
def test_the_last_good_config_outlives_a_bad_one(tmp_path, name, content):
    assert describe(write(tmp_path, {name: '{"lr": 1}'})).config == {"lr": 1}
    assert describe(write(tmp_path, {name: content})).config == {"lr": 1}
    assert describe(write(tmp_path, {name: '{"lr": 30}'})).config == {"lr": 30}


def test_a_reference_to_a_parent_costs_only_itself(tmp_path):
    content = "a: &a !!python/object:b.C {lr: 1, child: {parent: *a}}\nd: &d [*d]"
    config = describe(write(tmp_path, {"hparams.yaml": content})).config
    assert config == {"a/lr": 1, "a/child/parent": None, "d": "[null]"}


def test_exponential_merges_end(tmp_path):
    trial = write(tmp_path, {"args.yaml": laughs("{x: 1}", "{<<: [@, @]}")})
    assert len(describe(trial).config) <= 41  # Some releases of PyYAML reach the limit instead.


def test_an_exponential_list_is_cut(tmp_path):
    config = describe(write(tmp_path, {"args.yaml": laughs("[x]", "[@, @]")})).config
    assert 0 < max(map(len, config.values())) <= limits.TEXT_LENGTH


def test_a_file_that_vanished_or_became_a_fifo_is_no_error(tmp_path):
    trial = write(tmp_path, {"params.json": "{}", "args.yaml": "a: 1", "result.json": "{}"})
    for path in trial.files:
        (tmp_path / path).unlink()
    os.mkfifo(tmp_path / "args.yaml")
    assert describe(trial).config == {}


def test_unchanged_files_are_not_opened(tmp_path, monkeypatch):
    trial = write(tmp_path, {"args.yaml": "a: 1", "result.json": '{"trial_id": "x"}\n'})
    first = describe(trial)
    monkeypatch.delattr(stat_cache, "_learn")
    assert describe(trial) == first


def test_a_config_that_stays_broken_is_reported_once(tmp_path, caplog):
    describe(write(tmp_path, {"args.yaml": "a: 1\n\tpassword: hunter2"}))
    assert not caplog.messages
    os.utime(tmp_path / "args.yaml", (1, 1))
    for _ in range(2):
        describe(scan(tmp_path))
    assert caplog.messages == [f"going on without {tmp_path}/args.yaml: line 2 is not YAML"]


def test_only_the_trials_own_and_newest_config_counts(tmp_path):
    files = {
        "version_9/hparams.yaml": "lr: 9",
        "version_10/hparams.yaml": "lr: 10",
        "checkpoint-1/config.json": '{"a": 1}',
        "wandb/run/files/config.yaml": "b: 1",
        "tokenizer/config.json": '{"c": 1}',
    }
    assert describe(write(tmp_path, files)).config == {"lr": 10}


def test_labels_come_from_the_config(tmp_path):
    found = describe(write(tmp_path, {"config.yaml": "run_name: a\nrun_group: b\ntags: [c, d]"}))
    assert (found.name, found.group, list(found.tags)) == ("a", "b", ["c", "d"])


@pytest.mark.parametrize(
    ("status", "done", "state"),
    [
        ("RUNNING", False, "running"),
        ("RUNNING", True, "finished"),
        ("PAUSED", False, "paused"),
        ("TERMINATED", False, "finished"),
        ("ERROR", False, "failed"),
    ],
)
def test_rays_state_survives_a_torn_state_file(tmp_path, status, done, state):
    row = json.dumps({"trial_id": "x", "done": done, "config": {"lr": 1}})
    saved = json.dumps({"trial_data": [[json.dumps({"trial_id": "x", "status": status}), "{}"]]})
    trial = write(tmp_path / "trial", {"result.json": f"{row}\n{row[:20]}"})
    for content in (saved, saved[:30]):
        write(tmp_path, {"experiment_state-1.json": content})
        found = describe(trial)
        assert (found.trial_id, found.state, found.config) == ("x", state, {"lr": 1})


@pytest.mark.parametrize(
    ("files", "config"),
    [
        ({"t/opt.yaml": "a: 1", "params.yaml": "b: 2"}, {"a": 1}),
        ({"t/params.yaml": "a: 1\nb: 1", "t/config.json": '{"a": 2}'}, {"a": 2, "b": 1}),
        ({"t/Toy-v0/config.yml": "a: 1", "t/Toy-v0/args.yml": "b: 2"}, {"a": 1, "b": 2}),
        ({"t/x/config.yml": "a: 1", "t/y/config.yml": "a: 2"}, {}),
        ({"t/tokenizer/config.json": '{"a": 1}', "t/wandb/config.yaml": "a: 1"}, {}),
        ({"configuration.yaml": "run_name: all"}, {"run_name": "all"}),
        ({"params.yaml": "a: 1", "t/args.yaml": "b: 2"}, {"b": 2}),
    ],
)
def test_configs_with_rarer_names_or_one_folder_away(tmp_path, files, config):
    write(tmp_path, files)
    found = describe(scan(tmp_path / "t"))
    assert (found.config, found.name) == (config, None)


def test_no_config_comes_from_outside_the_root(tmp_path):
    write(tmp_path, {"params.yaml": "a: 1", "root/metrics.csv": ""})
    assert describe(scan(tmp_path / "root", name="")).config == {}
