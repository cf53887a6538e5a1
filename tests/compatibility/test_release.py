"""What programs were written against, and what a release left on disk, goes on working."""

import json
import pickle
from pathlib import Path

import pytest

from tests.compatibility import interface
from tests.compatibility.outputs import printed_fields
from tests.support.command import syncd

GOLDEN = Path(__file__).parents[1] / "golden"


def released(kind):
    files = GOLDEN.glob("interface-*.jsonl")
    lines = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    entries = [(name, words) for of_kind, name, words in lines if of_kind == kind]
    assert entries
    return entries


def test_public_names_keep_their_parameters_in_order():
    now = interface.names()
    for name, parameters in released("name"):
        assert now[name][: len(parameters)] == parameters, name


def test_commands_keep_their_flags():
    now = interface.flags()
    for command, flags in released("flags"):
        assert set(flags) <= set(now[command]), command


@pytest.mark.slow
def test_commands_keep_their_json_fields(tmp_path, mlflow_project):
    now = printed_fields(tmp_path, mlflow_project.url)
    for command, fields in released("json"):
        assert set(fields) <= set(now[command]), command


def test_status_reads_the_report_of_a_released_daemon(tmp_path):
    report = json.loads((GOLDEN / "state-1/status.json").read_text())
    (tmp_path / "state").mkdir()
    (tmp_path / "root").mkdir()
    moved = {**report, "root": str(tmp_path / "root")}
    (tmp_path / "state/status.json").write_text(json.dumps(moved))
    said = syncd("status", tmp_path / "root", "--state", tmp_path / "state", "--json", expect=1)
    status = json.loads(said.stdout)
    assert (status["daemon"]["state"], status["snapshot"]) == ("stopped", 2)
    assert status["trials"][0].items() >= report["trials"][0].items()


def test_what_ray_pickled_of_the_callbacks_and_the_filesystem_loads():
    import syncd_ray

    tune, stock, train, filesystem = pickle.loads((GOLDEN / "ray-1/callbacks.pkl").read_bytes())
    assert (type(tune), tune.to) == (syncd_ray.SyncdCallback, "s3://bucket/sweep")
    assert type(stock) is syncd_ray.WandbLoggerCallback
    assert type(train) is syncd_ray.SyncdTrainCallback
    assert filesystem.equals(syncd_ray.local_first("s3://bucket/sweep", local_dir="/scratch"))
