"""A relay forwards what the real SDK wrote offline, in three slices of which one was killed."""

import shutil

import pytest

from tests.metrics.readers.support import RUNS, read

pytestmark = pytest.mark.slow


def test_three_slices_are_one_run_with_every_row_and_image(tracker, node, log):
    shutil.copytree(RUNS / "wandb", log.parent, dirs_exist_ok=True)
    with node(tracker.url) as relay:
        assert relay.sync(120)
    logs = sorted(log.parent.rglob("*.wandb"))
    written = [row for path in logs for row in read(path.name, path.read_bytes()).values]
    losses = [row["train/loss"] for row in written if "train/loss" in row]
    run = tracker.run()
    assert [loss for _, loss in run.series("train/loss")] == losses
    assert (run.name, run.state, run.config["lr"]) == ("bert", "finished", "0.1")
    if tracker.kind == "wandb":
        assert [image["caption"] for _, image in run.series("sample")] == [
            f"from {step}" for step in (1, 4, 101)
        ]
    else:
        listed = tracker.call("GET", "artifacts/list", run_id=run.id, path="media/sample")
        assert len(listed["files"]) == 3
