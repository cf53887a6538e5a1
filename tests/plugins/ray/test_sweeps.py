"""Whole sweeps on real Ray. Each sends to both trackers, and checks many things."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.schedulers.pb2 import PB2

import syncd_ray
from syncd.capture.kinds import Ray
from syncd.errors import SyncdError
from tests.plugins.ray.support import (
    Witness,
    checkpoints_named_by,
    points_in,
    restore_every_snapshot,
    states_in,
)
from tests.plugins.ray.trainables import (
    Counter,
    SlowSaver,
    api,
    fated,
    hare_or_tortoise,
    must_not_train,
)
from tests.support.command import syncd

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("local_ray")]


def fit(trainable, tmp_path, callbacks, space, tuning=None, **running):
    witness = Witness(tmp_path / "witness")
    running.setdefault("storage_path", str(tmp_path))
    results = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True, metric="score", mode="max", **tuning or {}),
        run_config=api.RunConfig(
            name="sweep", callbacks=[*callbacks, witness], verbose=0, **running
        ),
    ).fit()
    return results, witness.points()


def daemons():
    children = psutil.Process().children()
    return [child for child in children if "syncd.daemon.child" in " ".join(child.cmdline())]


class Meddler(tune.Callback):
    """Counts the daemons at each result, and may kill the first."""

    def __init__(self, kills=0):
        self.kills, self.most = kills, 0

    def on_trial_result(self, **_):
        self.most = max(self.most, len(found := daemons()))
        if self.kills and found:
            self.kills -= 1
            os.kill(found[0].pid, signal.SIGKILL)


def pbt(tmp_path, callbacks, **running):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"rate": tune.uniform(2, 3)},
        resample_probability=1,
    )
    space = {"rate": tune.grid_search([0.01, 1]), "meeting": str(tmp_path), "api_key": "hunter2"}
    return fit(hare_or_tortoise, tmp_path, callbacks, space, {"scheduler": scheduler}, **running)


def test_pbt_with_a_rewind_and_a_daemon_that_dies(tmp_path, projects, monkeypatch, rays_log):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0.5")
    store, urls = tmp_path / "store", [project.url for project in projects]
    callback = syncd_ray.SyncdCallback(store, urls, interval=0.5, settle=0.2, keep="all")

    results, reported = pbt(
        tmp_path,
        [callback, Meddler(kills=1)],
        checkpoint_config=api.CheckpointConfig(num_to_keep=4),
    )

    hare, tortoise = sorted(reported)
    assert not results.errors
    assert callback.status.is_safe, callback.status
    assert "all is safe" in rays_log.text
    assert "num_to_keep=4" in rays_log.text
    assert [step for step, _ in reported[hare][:9]] == [1, 2, 3, 4, 5, 6, 7, 8, 3]
    for project in projects:
        assert points_in(project) == reported
        assert set(states_in(project).values()) == {"finished"}
        run = project.runs()[0]
        assert run.series("config/rate") == run.series("rate")
        assert run.rows[8]["attempt"] > run.rows[7]["attempt"]
        assert (run.rows[8]["exploit/iteration"], run.rows[8]["exploit/donor_iteration"]) == (8, 2)
        assert f"After iteration 8: cloned {tortoise} at iteration 2" in str(run.raw)
        assert float(run.config["rate"]) == run.rows[-1]["rate"]
        assert run.group == "sweep"
        assert run.checkpoints
        assert "hunter2" not in str(run.raw)
    newest = restore_every_snapshot(store, tmp_path / "all", hare_or_tortoise, ["at", "score"])[-1]
    (home,) = newest.glob(f"{hare}_*")
    assert len((home / "syncd-results.jsonl").read_text().splitlines()) == len(reported[hare])
    assert (home / "working_dir/progress.txt").read_text().startswith("1\n2\n3\n")
    assert not daemons()


def test_watch_alone_does_what_the_files_allow(tmp_path, projects):
    _, reported = pbt(tmp_path, [])
    root, store = tmp_path / "sweep", tmp_path / "store"
    state = max(root.glob("experiment_state-*.json"))
    assert set(Ray().pointed_to(state.read_bytes())) == set(checkpoints_named_by(state)) != set()

    tracks = [part for project in projects for part in ("--track", project.url)]
    syncd("watch", root, "--once", "--settle", 0.2, "--to", store, *tracks)

    kept = {}
    for name in reported:
        (log,) = root.glob(f"{name}_*/result.json")
        if rows := [*map(json.loads, log.read_text().splitlines())]:  # Ray can lose them all
            kept[name] = [(row["training_iteration"], row["score"]) for row in rows]
    assert kept
    for project in projects:
        assert points_in(project) == kept
        assert set(states_in(project).values()) == {"finished"}
    restore_every_snapshot(store, tmp_path / "all", hare_or_tortoise, ["at", "score"])


def test_pb2_with_both_stock_callbacks(tmp_path, mlflow_project, wandb_project, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "")
    key, token, meddler = "abcdef0123" * 4, "a-secret-token", Meddler()
    callbacks = [
        syncd_ray.WandbLoggerCallback(
            wandb_project.name,
            "pb2",
            api_key=key,
            excludes=["noise"],
            tags=["a b"],
            notes="Hi & bye",
        ),
        syncd_ray.MLflowLoggerCallback(
            mlflow_project.server,
            experiment_name=mlflow_project.name,
            tags={"team": "rl"},
            tracking_token=token,
            log_params_on_trial_end=True,
        ),
    ]
    scheduler = PB2(
        "training_iteration",
        perturbation_interval=3,
        hyperparam_bounds={"rate": [0.0, 1.0]},
        synch=True,
    )

    results, reported = fit(
        Counter,
        tmp_path,
        [*callbacks, meddler],
        {"rate": tune.grid_search([0.1, 0.5, 0.9])},
        {"scheduler": scheduler},
        stop={"training_iteration": 7},
    )

    assert not results.errors
    assert meddler.most == 1
    assert all(callback.status.is_safe for callback in callbacks)
    for project in (mlflow_project, wandb_project):
        assert points_in(project) == reported
        assert set(states_in(project).values()) == {"finished"}
        worst = project.runs()[0]
        assert worst.series("exploit/donor_iteration")
        assert worst.series("config/rate") == worst.series("rate")
        assert not worst.series("noise/a")
    shown = wandb_project.runs()[0].raw
    assert (shown["group"], shown["tags"]) == ("pb2", ["a b"])
    assert shown["notes"].startswith("Hi & bye\n\n- After iteration 3: cloned")
    worst = mlflow_project.runs()[0]
    assert {"key": "team", "value": "rl"} in worst.raw["data"]["tags"]
    assert worst.raw["data"]["params"] == [{"key": "rate", "value": str(worst.rows[-1]["rate"])}]
    for path in filter(Path.is_file, (tmp_path / "sweep").rglob("*")):
        assert not any(secret.encode() in path.read_bytes() for secret in (key, token)), path


def test_a_trial_that_is_made_a_clone_while_it_saves_trains_to_its_end(tmp_path):
    class Seer(tune.Callback):
        def on_trial_result(self, result, **_):
            if (result["rate"], result["training_iteration"]) == (1, 2):
                (tmp_path / "seen").touch()

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"rate": tune.uniform(2, 3)},
        synch=True,
    )
    results, _ = fit(
        SlowSaver,
        tmp_path,
        [callback := syncd_ray.SyncdCallback(tmp_path / "store", settle=0.2), Seer()],
        {"rate": tune.grid_search([0.01, 1]), "meeting": str(tmp_path)},
        {"scheduler": scheduler},
        stop={"training_iteration": 4},
        checkpoint_config=api.CheckpointConfig(checkpoint_frequency=1),
    )

    assert [result.metrics["training_iteration"] for result in results] == [4, 4]
    assert callback.status.is_safe, callback.status


def test_asha_crashes_and_media(tmp_path, projects, mlflow_project, wandb_project, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # TensorBoard's fails on videos
    callback = syncd_ray.SyncdCallback(track=[project.url for project in projects])
    fates = ["draws", "recovers", "fails", "never starts", "loses"]

    _, reported = fit(
        fated,
        tmp_path,
        [callback],
        {"fate": tune.grid_search(fates)},
        {"scheduler": ASHAScheduler(max_t=100, grace_period=3), "max_concurrent_trials": 2},
        failure_config=api.FailureConfig(max_failures=1),
    )

    assert callback.status.is_safe, callback.status
    for project in projects:
        runs = {run.config["fate"]: run for run in project.runs()}
        assert {name: points for name, points in points_in(project).items() if points} == reported
        assert {fate: (run.state, [r["step"] for r in run.rows]) for fate, run in runs.items()} == {
            "draws": ("finished", [1, 2, 3, 4, 5, 6]),
            "recovers": ("finished", [1, 2, 3, 3, 4, 5, 6]),
            "fails": ("failed", [1, 2, 3, 3]),
            "never starts": ("failed", []),
            "loses": ("finished", [1, 2, 3]),
        }
    drawn = wandb_project.runs()[0]
    row = drawn.rows[-1]
    assert (row["array"]["width"], row["array"]["height"]) == (6, 8)
    assert row["spread"]["values"] == [1, 2, 1]
    files = [row["array"]["path"], row["film"]["path"], *row["eval/drawn"]["filenames"]]
    assert len(set(files)) == 4
    assert set(files) <= set(drawn.raw["files"])
    client, run = MlflowClient(mlflow_project.server), mlflow_project.runs()[0]
    counts = {"array": 1, "film": 1, "eval/drawn": 2, "spread": 1}
    for key, count in counts.items():
        assert len(client.list_artifacts(run.id, f"media/{key}/step_6")) == count


class Outage(tune.Callback):
    """From the first result to the last, the daemon hangs. W&B takes no row at all."""

    def on_trial_result(self, result, **_):
        (daemon,) = daemons()
        daemon.suspend() if result["training_iteration"] < 5 else daemon.resume()


def test_failures_of_syncd_stall_nothing_and_a_restore_makes_up_for_them(
    tmp_path, wandb_project, rays_log
):
    def run(*others, **patience):
        callback = syncd_ray.WandbLoggerCallback(wandb_project.name, entity="tester", **patience)
        results = syncd_ray.restore_or_start(
            Counter,
            param_space={"rate": 1},
            run_config=api.RunConfig(
                name="sweep",
                storage_path=str(tmp_path),
                stop={"training_iteration": 5},
                callbacks=[callback, *others],
                verbose=0,
            ),
        ).fit()
        assert [result.metrics["score"] for result in results] == [5]
        return callback.status

    wandb_project.control(stream_status=503)
    assert not run(Outage(), upload_timeout=3).is_safe
    assert "not all is safe" in rays_log.text
    assert not wandb_project.series("score")

    wandb_project.control(stream_status=200)
    assert run().is_safe
    assert wandb_project.series("score") == [(step, step) for step in range(1, 6)]
    assert wandb_project.run().state == "finished"


def test_wrong_settings_end_the_sweep_before_it_trains(tmp_path):
    from pyarrow import fs

    def refusal(callback, **running):
        with pytest.raises(SyncdError) as raised:
            fit(must_not_train, tmp_path, [callback], {"sign": str(tmp_path / "sign")}, **running)
        assert not (tmp_path / "sign").exists()
        assert not daemons()
        return str(raised.value)

    (file := tmp_path / "file").touch()
    cloud = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    assert "wandb://" in refusal(syncd_ray.SyncdCallback(track="wanbd://a/b"))
    assert "interval" in refusal(syncd_ray.SyncdCallback(tmp_path / "store", intreval=1))
    assert str(file) in refusal(syncd_ray.SyncdCallback(file))
    assert 'storage_path="~/ray_results"' in refusal(
        syncd_ray.SyncdCallback(tmp_path / "store"), storage_path="bucket", storage_filesystem=cloud
    )
