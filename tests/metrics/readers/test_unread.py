import json

import pytest

from tests.metrics.readers.support import CATALOG, scalar_event, write
from tests.support.command import syncd

TABLE = "step,loss\n1,0.5\n"
LOGS = [{}, {"train.csv": TABLE}, {"events.out.tfevents.1.host": scalar_event(1)}]


def unread(trial):
    return dict(CATALOG.passed_over(trial, CATALOG.sources(trial, None)))


@pytest.mark.parametrize("beside", LOGS, ids=["alone", "table", "events"])
@pytest.mark.parametrize(
    ("path", "content", "why"),
    [
        ("history.json", json.dumps({"loss": [[1, 0.5], [2, 0.25]]}), "neither rows nor series"),
        ("history.json", '{"loss": [1, 0.5,]}', "not JSON at column"),
        ("0.monitor.csv", "r,t\n3.0,0.1\n", "r, l or t"),
        ("gpu_monitor.csv", "used,free\n3.0,3\n", "no step"),
        ("rollouts.csv", TABLE, "suggests examples"),
        ("data/run.csv", TABLE, "suggests examples"),
    ],
)
def test_what_looks_like_metrics_and_is_not_read_is_named(tmp_path, beside, path, content, why):
    found = unread(write(tmp_path, {path: content, **beside}))
    assert list(found) == [path]
    assert why in found[path]


def test_a_log_in_another_format_is_named_unless_it_is_a_copy(tmp_path):
    files = {"a.jsonl": '{"step": 1, "loss": 2}\n', "a.csv": TABLE, "b.csv": "step,acc\n1,2\n"}
    assert list(unread(write(tmp_path, files))) == ["b.csv"]


def test_a_history_beside_another_log_is_named(tmp_path):
    found = unread(write(tmp_path, {"train.csv": TABLE, "history.json": '{"acc": [1, 2]}'}))
    assert "read from csv files" in found["history.json"]


def test_other_files_draw_no_warning(tmp_path):
    files = {"train.csv": TABLE, "submission.csv": "id,y\n1,0\n", "config.json": '{"a": [1]}'}
    assert not unread(write(tmp_path, files | {"metrics.json": '{"accuracy": 0.9}'}))


def test_a_table_named_after_its_series_is_read(tmp_path):
    trial = write(tmp_path, {"samples_per_second.tsv": "step\tsamples_per_second\n1\t0.5\n"})
    assert [source.path for source in CATALOG.sources(trial, None).files] == list(trial.files)


def test_a_dry_run_names_the_step_and_what_is_not_read(tmp_path):
    write(tmp_path / "root/a", {"train.csv": "env_steps,loss\n1,2\n", "rollouts.csv": TABLE})
    options = ("--state", "state", "--track", "mlflow://x?uri=sqlite:///m.db", "--dry-run")
    said = syncd("watch", "root", *options, cwd=tmp_path).stdout
    assert "the step of train.csv is env_steps" in said
    assert "would not read rows from rollouts.csv" in said


def test_a_data_sets_many_tables_are_not_all_opened(tmp_path, monkeypatch):
    monkeypatch.setattr("syncd.metrics.readers.limits.DATA_TABLES", 2)
    assert len(unread(write(tmp_path, {f"data/{n}.csv": TABLE for n in range(5)}))) == 2
