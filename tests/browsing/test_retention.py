"""The commands that show and free what a store keeps."""

import json

import pytest

from syncd.store import Retention, Store
from tests.browsing.helpers import put
from tests.store.helpers import files_under, ids, noise

LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: 0.6, 50: 0.7, 60: 0.8, 70: 0.8}


def train(writer):
    """Snapshot N has step 10 N. Its scratch file makes it too costly to keep whole."""
    log = "step,loss\n"
    for step, loss in LOSSES.items():
        log += f"{step},{loss}\n"
        name = f"step={step}.pt"
        files = {name: noise(99, step), f"step={step - 10}.pt": None, "metrics.csv": log}
        put(writer, files | {"scratch": noise(1100_000, step)}, checkpoints={name: ("file", step)})


@pytest.fixture
def trained(url):
    with Store(url) as store:
        train(store.writer("a"))
    return url


def test_the_commands_say_what_is_left_of_a_snapshot(cli, trained, tmp_path):
    assert "`syncd prune --now` would free about 6.3 MiB" in cli("du", trained).out
    assert "would free 6.3 MiB" in cli("prune", trained, "--now", "--dry-run").out
    said = cli("prune", trained, "--now").out
    assert "kept 3 checkpoint versions of pruned snapshots" in said
    assert "freed 6.3 MiB and left 1.0 MiB\n" in said
    assert "Only checkpoints are left of 4-6" in cli("snapshots", trained).out
    assert [s["id"] for s in json.loads(cli("snapshots", trained, "--json").out)] == [7, 8, 9]
    assert "3 snapshots (7-9) and 3 older checkpoint versions" in cli("verify", trained).out
    left = "only checkpoints are left of it: t/step=50.pt"
    assert left in cli("restore", trained, "out", "--snapshot=5", expect=1).err
    cli("restore", trained, "out", "--snapshot=5", "--path=t/step=50.pt")
    assert files_under(tmp_path / "out") == {"t/step=50.pt": noise(99, 50)}

    assert left in cli("pin", trained, 5, expect=1).err
    assert "left of snapshot 5: t/step=50.pt" in cli("pin", trained, 5, "--checkpoints").out
    cli("prune", trained, "--keep-checkpoints=0")
    assert "left of 5; `syncd checkpoints` lists them. Those of 5" in cli("snapshots", trained).out
    cli("pin", trained, 5, "--remove")
    assert "removed 1 old checkpoint version" in cli("prune", trained, "--keep-checkpoints=0").out


@pytest.mark.parametrize(("metric", "best"), [("loss", 2), ("loss:max", 1)])
def test_keep_best_ranks_by_the_logs_and_is_remembered(cli, trained, metric, best):
    cli("prune", trained, "--keep-best", metric)
    cli("prune", trained, "--now", "--keep-checkpoints=0")
    assert f"are left of {best};" in cli("snapshots", trained).out
    cli("prune", trained, "--keep-best=off", "--keep-checkpoints=0")
    assert "are left" not in cli("snapshots", trained).out


def test_a_mistyped_metric_deletes_no_checkpoint(cli, trained):
    assert "did you mean loss?" in cli("prune", trained, "--keep-best=los", "--now").err
    assert "are left of 1-6;" in cli("snapshots", trained).out


def test_a_prefix_is_pruned_store_by_store_as_their_jobs_asked(cli, tmp_path):
    stores = {name: Store(tmp_path / "runs" / name) for name in ("a/broken", "all", "plain")}
    for store in stores.values():
        writer = store.writer("a")
        for n in range(3):
            put(writer, {"a": str(n)})
    stores["all"].remember(Retention(keep=None))
    (tmp_path / "runs/a/broken/retention.json").write_text("{")
    result = cli("prune", tmp_path / "runs", "--keep=1", "--json", expect=1)
    assert "1 of 3 stores could not be pruned" in result.err
    assert [len(json.loads(result.out)[part]) for part in ("stores", "errors")] == [2, 1]
    assert [ids(store) for store in stores.values()] == [[1, 2, 3], [1, 2, 3], [3]]
    cli("prune", stores["all"].url, "--keep=1")
    assert ids(stores["all"]) == [3]
    assert "no store is below it" in cli("prune", tmp_path / "typo", expect=1).err


def test_prune_changes_what_the_store_remembers_only_when_told_to(cli, trained):
    Store(trained).remember(Retention(keep=None, keep_checkpoints=9))
    cli("prune", trained, "--keep=auto")
    cli("prune", trained, "--keep=auto", "--remember", "--dry-run")
    assert Store(trained).retention().keep is None
    cli("prune", trained, "--keep=auto", "--remember")
    assert Store(trained).retention() == Retention(keep_checkpoints=9)
