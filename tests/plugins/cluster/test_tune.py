"""Whole sweeps on several nodes."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import syncd
import syncd_ray
from tests.plugins.cluster.support import (
    LARGE,
    PATIENCE,
    assert_sound,
    digest,
    is_large,
    local_parts,
    meanwhile,
    meet,
    stored_checkpoints,
    tell,
    wait_for_store,
)
from tests.plugins.ray.support import Witness, checkpoints_named_by, points_in, states_in
from tests.plugins.ray.trainables import Counter
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def report(iteration, score, size=10):
    """Returns the checkpoint's digest."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "at").write_text(str(iteration))
        Path(directory, "model").mkdir()
        Path(directory, "model/weights").write_bytes(os.urandom(size))
        tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(directory))
        return digest(directory)


def load():
    """The iteration and the digest of the checkpoint that the trial starts from."""
    if not (checkpoint := tune.get_checkpoint()):
        return 0, None
    with checkpoint.as_directory() as directory:
        return int(Path(directory, "at").read_text()), digest(directory)


def this_node():
    return ray.get_runtime_context().get_node_id()


def run_config(store, local_dir, callbacks, **more):
    return tune.RunConfig(
        name="sweep",
        storage_path="results",
        storage_filesystem=syncd_ray.local_first(store, local_dir=local_dir),
        callbacks=callbacks,
        verbose=0,
        **more,
    )


def assert_each_state_has_its_checkpoints(store, directory):
    with syncd.Store(store) as opened:
        checked = set()
        for snapshot in (opened.snapshot(info.id) for info in opened.snapshots()):
            states = [name for name in snapshot.list() if name.startswith("experiment_state-")]
            for name in sorted(states)[-1:]:
                (directory / name).write_bytes(snapshot.open(name).read())
                for path in checkpoints_named_by(directory / name):
                    assert snapshot.lookup(f"{path}/at"), (snapshot, path)
                    assert snapshot.lookup(f"{path}/model/weights"), (snapshot, path)
                    checked.add(path)
    assert checked


def donor_or_clone(config):
    meeting, rate = config["meeting"], config["rate"]
    if tune.get_checkpoint():
        tell(meeting, "reading")
        start, loaded = load()
        tell(meeting, "cloned", f"{this_node()} {loaded}")
        report(start + 1, 100)
    elif rate == 1:
        tell(meeting, "both run")
        meet(meeting, "behind")
        report(1, 1, LARGE)
        tell(meeting, "donated", f"{this_node()} {report(2, 2, LARGE)}")
        meet(meeting, "cloned")
        report(3, 3)
    else:
        meet(meeting, "both run")  # or PBT would pause this one for the other
        for iteration in (1, 2, 3):
            report(iteration, rate * iteration)
        tell(meeting, "behind")
        meet(meeting, "donated")
        report(4, rate * 4)


def test_pbt_clones_exact_bytes_across_nodes_while_the_store_is_throttled(
    tmp_path, nodes, link, store, local_dir, projects
):
    def steer():
        meet(tmp_path, "reading")  # so the donor has saved twice without the store's help
        assert not [path for path in stored_checkpoints(store) if "_00001_" in path]
        link.fail(None)

    link.rate = LARGE
    link.fail("hang", only=is_large)
    witness = Witness(tmp_path / "witness")
    callback = syncd_ray.SyncdCallback(track=[p.url for p in projects], keep="all", settle=0.2)
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"rate": tune.uniform(2, 3)},
    )
    with meanwhile(steer):
        results = tune.Tuner(
            donor_or_clone,
            param_space={"rate": tune.grid_search([0.01, 1]), "meeting": str(tmp_path)},
            tune_config=tune.TuneConfig("max", "score", scheduler=scheduler, reuse_actors=True),
            run_config=run_config(store, local_dir, [callback, witness]),
        ).fit()
    link.rate = None

    assert not results.errors
    assert callback.status.is_safe, callback.status
    donor, saved = meet(tmp_path, "donated").split()
    clone, loaded = meet(tmp_path, "cloned").split()
    assert {donor, clone} == {nodes["a"], nodes["b"]}
    assert loaded == saved
    assert [[step for step, _ in points] for _, points in sorted(witness.points().items())] == [
        [1, 2, 3, 4, 3],
        [1, 2, 3],
    ]
    for project in projects:
        assert points_in(project) == witness.points()
        assert set(states_in(project).values()) == {"finished"}
        assert sum(len(run.checkpoints) for run in project.runs()) == len(stored_checkpoints(store))
    with results.get_best_result().checkpoint.as_directory() as directory:
        assert Path(directory, "at").read_text() == "3"
    assert local_parts(local_dir, donor) == local_parts(local_dir, clone) == []
    assert_sound(store)
    assert_each_state_has_its_checkpoints(store, tmp_path)


def doomed(config):
    """On its first node, its checkpoint number `large` is one that the store does not get."""
    meeting, large = config["meeting"], config["large"]
    is_first_life = this_node() == config["first_node"]
    for iteration in range(load()[0] + 1, 5):
        if is_first_life and iteration == large:
            meet(meeting, "others are stored")
            report(iteration, iteration, LARGE)
            tell(meeting, f"saved {large}")
            meet(meeting, "never")
        report(iteration, iteration)


def test_a_node_is_removed_in_mid_upload_and_another_is_added(
    tmp_path, nodes, link, store, local_dir, projects, rays_log
):
    def steer():
        wait_for_store(store, lambda paths: "checkpoint_000001" in str(paths))
        tell(tmp_path, "others are stored")
        meet(tmp_path, "saved 1")
        meet(tmp_path, "saved 3")
        wait_for(lambda: any(map(is_large, link.requests)), PATIENCE)
        nodes.remove("b", local_dir)
        nodes.add("b")

    link.fail("hang", only=is_large)
    witness = Witness(tmp_path / "witness")
    callback = syncd_ray.SyncdCallback(track=projects[0].url, keep="all", settle=0.2, interval=1)
    space = {"large": tune.grid_search([1, 3]), "meeting": str(tmp_path), "first_node": nodes["b"]}
    with meanwhile(steer):
        results = tune.Tuner(
            tune.with_resources(doomed, {"cpu": 0.5, "b": 1}),
            param_space=space,
            run_config=run_config(
                store,
                local_dir,
                [callback, witness],
                failure_config=tune.FailureConfig(max_failures=1),
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            ),
        ).fit()

    assert not results.errors
    assert callback.status.is_safe, callback.status
    early, late = sorted(reported := witness.points())
    assert reported[early] == [(n, n) for n in (1, 1, 2, 3, 4)]
    assert reported[late] == [(n, n) for n in (1, 2, 3, 3, 4)]  # though Ray had deleted the second
    assert points_in(projects[0]) == reported
    assert len({line for line in rays_log.messages if "died before it was stored" in line}) == 2
    assert "checkpoint_000000 (iteration 1), and goes on from the start" in rays_log.text
    assert f"checkpoint_000002 (iteration 3), and goes on from {late}" in rays_log.text
    assert stored_checkpoints(store) == sorted(
        result.checkpoint.path.removeprefix("results/sweep/") for result in results
    )
    assert_sound(store)
    assert_each_state_has_its_checkpoints(store, tmp_path)


class Fragile(Counter):
    def step(self):
        if self.iteration == 2 and not Path(self.config["mended"]).exists():
            raise RuntimeError("not yet")
        Path("notes.txt").write_text(str(self.iteration + 1))
        return super().step()


def test_a_sweep_resumes_from_the_store_alone(tmp_path, nodes, store, local_dir, mlflow_project):
    def fit(start=syncd_ray.restore_or_start):
        callback = syncd_ray.SyncdCallback(track=mlflow_project.url, settle=0.2)
        config = run_config(
            store,
            local_dir,
            [callback],
            stop={"training_iteration": 4},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            sync_config=tune.SyncConfig(sync_artifacts=True),
        )
        space = {"rate": 1, "mended": str(tmp_path / "mended")}
        resuming = {} if start is tune.Tuner else {"resume_errored": True}
        results = start(Fragile, param_space=space, run_config=config, **resuming).fit()
        assert callback.status.is_safe, callback.status
        return results

    assert fit().errors
    shutil.rmtree(local_dir)
    tell(tmp_path, "mended")
    with pytest.raises(syncd.SyncdError, match="holds the sweep"):
        fit(tune.Tuner)
    (result,) = fit()

    assert not result.error
    assert mlflow_project.series("score") == [(n, n) for n in (1, 2, 3, 4)]
    syncd.restore(store, copy := tmp_path / "copy")
    (trial,) = copy.glob("Fragile_*")
    assert [path.read_text() for path in sorted(trial.glob("checkpoint_*/score"))] == [
        f"{n}.0" for n in (1, 2, 3, 4)
    ]
    assert len((trial / "syncd-results.jsonl").read_text().splitlines()) == 4
    assert (trial / "notes.txt").read_text() == "4"
    assert tune.Tuner.restore(str(copy), Fragile).get_results()[0].metrics["score"] == 4
