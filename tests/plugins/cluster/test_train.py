"""Ray Train with one worker on each of two nodes."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import ray
from pyarrow import fs
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

import syncd
import syncd_ray
from syncd.errors import UsageError
from tests.plugins.cluster.support import (
    LARGE,
    PATIENCE,
    assert_sound,
    is_large,
    meanwhile,
    meet,
    tell,
    wait_for_store,
)
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def first_epoch():
    if not (checkpoint := train.get_checkpoint()):
        return 1
    with tempfile.TemporaryDirectory() as directory:
        checkpoint.to_directory(directory)
        (epoch,) = {Path(directory, f"shard-{rank}").read_bytes()[0] for rank in (0, 1)}
    return epoch + 1


def report(epoch, size=0, **how):
    rank = train.get_context().get_world_rank()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"shard-{rank}").write_bytes(bytes([epoch]) + os.urandom(size))
        Path(directory, "config").write_text("by every rank")
        checkpoint = train.Checkpoint.from_directory(directory)
        train.report({"loss": epoch + 100 * rank}, checkpoint=checkpoint, **how)


def fit(loop, config, callback, **storage):
    return DataParallelTrainer(
        loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="job",
            callbacks=[callback],
            failure_config=train.FailureConfig(max_failures=1),
            **storage,
        ),
    ).fit()


def epochs_in_each_snapshot(store):
    """Fails unless each checkpoint has both shards of one epoch, and Train's list only such."""
    with syncd.Store(store) as opened:
        for snapshot in (opened.snapshot(info.id) for info in opened.snapshots()):
            names = {path.rpartition("/")[0] for path, _ in snapshot.walk()} - {""}
            if snapshot.lookup(state := "checkpoint_manager_snapshot.json"):
                listed = json.load(snapshot.open(state))["checkpoint_results"]
                assert {each["checkpoint_dir_name"] for each in listed} <= names
            shards = [{snapshot.open(f"{n}/shard-{r}").read(1) for r in (0, 1)} for n in names]
            yield sorted(epoch[0] for (epoch,) in shards)


def on_a_spot_node(config):
    meeting, node = config["meeting"], ray.get_runtime_context().get_node_id()
    start = first_epoch()
    for epoch in range(start, config["epochs"] + 1):
        if epoch == 3 and start == 1:
            meet(meeting, "2 is stored")
            report(epoch, LARGE * (node == config["spot"]), checkpoint_dir_name="epoch=3")
            meet(meeting, "never")
        report(epoch, checkpoint_dir_name=f"epoch={epoch}")


def test_a_job_loses_a_worker_with_its_node_and_finishes_in_one_run(
    tmp_path, nodes, link, store, local_dir, projects
):
    def steer():
        wait_for_store(store, lambda paths: "epoch=2" in paths)
        tell(tmp_path, "2 is stored")
        wait_for(lambda: any(map(is_large, link.requests)), PATIENCE)
        nodes.remove("b", local_dir)
        nodes.add("b")

    def run(epochs):
        return fit(
            on_a_spot_node,
            {"meeting": str(tmp_path), "spot": spot, "epochs": epochs},
            syncd_ray.SyncdTrainCallback(
                track=[p.url for p in projects], keep="all", settle=0.2, interval=1
            ),
            storage_path="results",
            storage_filesystem=syncd_ray.local_first(store, local_dir=local_dir),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
        )

    spot = nodes["b"]
    link.fail("hang", only=is_large)
    with meanwhile(steer):
        run(epochs=4)
    shutil.rmtree(local_dir)
    result = run(epochs=5)  # as a new driver on new nodes would

    for project in projects:
        seen = project.run()
        assert (seen.name, seen.state, seen.config["epochs"]) == ("job", "finished", "5")
        assert seen.series("loss") == [(n, n) for n in (1, 2, 3, 3, 4, 5)]
        assert [row["attempt"] for row in seen.rows] == [1, 1, 1, 2, 2, 3]
    with result.checkpoint.as_directory() as directory:
        assert sorted(os.listdir(directory)) == ["config", "shard-0", "shard-1"]
    assert list(epochs_in_each_snapshot(store))[-1] == [5]
    assert_sound(store)


def dies_between_two_shards(config):
    start, meeting = first_epoch(), config["meeting"]
    for epoch in range(start, 4):
        if epoch == 2 and start == 1 and train.get_context().get_world_rank() == 1:
            meet(meeting, "1 is stored")
            train.report({}, train.Checkpoint(meeting), checkpoint_upload_fn=lambda *_: die(config))
        report(epoch)


def die(config):
    wait_for(lambda: len(list(Path(config["root"]).glob("*/shard-0"))) == 2, PATIENCE)
    os._exit(1)


def test_on_a_shared_disk_half_a_checkpoint_is_never_stored(tmp_path, nodes, mlflow_project):
    def steer():
        wait_for_store(store, any)
        tell(tmp_path, "1 is stored")

    store = tmp_path / "store"
    options = {"interval": 0.2, "settle": 0.1, "keep": "all"}
    with meanwhile(steer):
        fit(
            dies_between_two_shards,
            {"meeting": str(tmp_path), "root": str(tmp_path / "shared/job")},
            syncd_ray.SyncdTrainCallback(store, mlflow_project.url, **options),
            storage_path=str(tmp_path / "shared"),
        )

    assert len(list(tmp_path.glob("shared/job/*/shard-0"))) == 4
    assert list(epochs_in_each_snapshot(store))[-1] == [1, 2, 3]
    assert mlflow_project.run().state == "finished"
    assert mlflow_project.series("loss") == [(1, 1), (2, 2), (3, 3)]


def with_reports_between_its_checkpoints(config):
    for epoch in range(first_epoch(), config["epochs"] + 1):
        train.report({"loss": epoch - 0.5})
        report(epoch)


@pytest.mark.skipif(os.getenv("SYNCD_TEST_FULL") != "1", reason="needs SYNCD_TEST_FULL=1")
def test_on_a_cloud_storage_path_the_steps_go_on(tmp_path, nodes, mlflow_project):
    cloud = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for epochs in 1, 2:
        callback = syncd_ray.SyncdTrainCallback(track=mlflow_project.url)
        storage = {"storage_path": "bucket", "storage_filesystem": cloud}
        fit(with_reports_between_its_checkpoints, {"epochs": epochs}, callback, **storage)

    assert mlflow_project.series("loss") == [(1, 0.5), (2, 1), (3, 1.5), (4, 2)]


def test_a_ray_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("syncd_ray.train._IS_SUPPORTED", False)
    with pytest.raises(UsageError, match=r"needs Ray 2\.50 or newer"):
        syncd_ray.SyncdTrainCallback("store")
