"""What a restored sweep goes on from, and with which runs."""

import shutil
from pathlib import Path

import pytest
from pyarrow import fs
from ray import tune
from ray.train.constants import _get_ray_train_session_dir
from ray.tune.schedulers import ASHAScheduler

import syncd
import syncd_ray
from syncd.browsing.checkpoints import list_checkpoints
from syncd.errors import StoreError, UsageError
from syncd_ray.tune.configs import leaves, overlaid
from syncd_ray.tune.identity import Identity
from tests.plugins.ray.scripts import Tally, handlers, snapshots_to, tuner, until  # noqa: F401
from tests.plugins.ray.support import points_in, states_in
from tests.plugins.ray.trainables import Counter, api
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.usefixtures("local_ray")]


def list_of(url):
    with syncd.Store(url) as store:
        return [each for each in list_checkpoints(store, "score", lowest=False) if each.current]


def ranking(url):
    return [(each.step, each.value) for each in list_of(url)]


def test_trials_go_on_from_checkpoints_that_rays_state_does_not_name(tmp_path, monkeypatch):
    store, root, early = tmp_path / "store", tmp_path / "ppo", tmp_path / "early/ppo"

    def forget_since_iteration_3():
        shutil.copy(max(early.glob("experiment_state-*")), max(root.glob("experiment_state-*")))

    tuner(tmp_path, Tally(3), snapshots_to(store), stop=until(10)).fit()
    shutil.copytree(root, early)
    tuner(tmp_path, Tally(7), snapshots_to(store)).fit()
    forget_since_iteration_3()  # and the checkpoint that it names is still there
    tuner(tmp_path, tally := Tally(), snapshots_to(store)).fit()
    assert tally.trained == [7, 8, 9, 10]

    forget_since_iteration_3()
    shutil.copytree(
        rotated := next(early.glob("*/checkpoint_*")), root / rotated.relative_to(early)
    )
    (result,) = tuner(tmp_path, tally := Tally(), callback := snapshots_to(store)).fit()
    assert (tally.trained, result.metrics["score"]) == ([], 10)
    assert callback.status.is_safe
    assert ranking(store) == [(10, 10), (8, 8)]
    with api.Checkpoint(*syncd_ray.locate(list_of(store)[0].url)).as_directory() as directory:
        assert Path(directory, "score").read_text() == "10.0"
    with pytest.raises(FileNotFoundError):
        syncd_ray.locate(f"syncd://nothing::{store}")

    with pytest.raises(UsageError, match="the older copy in"):
        tune.Tuner.restore(str(early), Counter).fit()

    def fail(*_):
        raise StoreError("no answer")

    monkeypatch.setattr(syncd.Store, "snapshot", fail)
    with pytest.raises(StoreError, match="cannot tell whether the store holds another sweep"):
        tuner(tmp_path / "new", tally := Tally(), snapshots_to(store), start=tune.Tuner).fit()
    assert not tally.trained


def test_checkpoints_of_a_class_are_ranked_without_the_callback(tmp_path):
    tuner(tmp_path, stop=until(6), rate=0.5).fit()
    with syncd.Daemon(tmp_path / "ppo", to=tmp_path / "store", settle=0) as daemon:
        assert daemon.flush(final=True).is_safe
    assert ranking(tmp_path / "store") == [(6, 3), (4, 2)]


@pytest.mark.parametrize("is_local_first", [False, True])
def test_a_sweep_in_rays_own_storage_is_taken_over(
    tmp_path, mlflow_project, s3_url, s3_endpoint, monkeypatch, is_local_first
):
    def fit(tally, to=None, start=syncd_ray.restore_or_start, name="ppo", **storage):
        callback = syncd_ray.SyncdCallback(to, mlflow_project.url, settle=0.2)
        tuning = tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True)
        more = {"rate": tune.grid_search([1, 2]), "tuning": tuning, "stop": until(6), **storage}
        disk = more.pop("disk", tmp_path / "disk")
        results = tuner(disk, tally, callback, start=start, name=name, **more).fit()
        assert callback.status.is_safe, callback.status
        return results

    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")
    # Ray's workers were started without this test's environment, so agents get a local store.
    if is_local_first:
        store = str(tmp_path / "bucket")
        cloud = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        fit(Tally(3), disk="bucket", storage_filesystem=cloud)
        filesystem = syncd_ray.local_first(store, tmp_path / "disks")
        moved = {"disk": "results", "storage_filesystem": filesystem}
    else:
        own = s3_url.replace("s3://", "s3://labuser:labsecret123@")
        host = s3_endpoint.removeprefix("http://")
        fit(Tally(3), disk=f"{own}?scheme=http&region=us-east-1&endpoint_override={host}")
        moved = {"to": (store := f"{s3_url}/ppo")}
        with pytest.raises(UsageError, match="holds the sweep ppo, and the sweep sac"):
            fit(Tally(), name="sac", **moved)
        with pytest.raises(UsageError, match=r'restore_or_start.*name="ppo"'):
            fit(Tally(), start=tune.Tuner, **moved)
    shutil.rmtree(_get_ray_train_session_dir())  # where Ray stages files

    results = fit(tally := Tally(), **moved)

    assert not results.errors
    assert tally.trained == [3, 4, 5, 6, 1, 2, 3, 4, 5, 6]
    steps = [[step for step, _ in points] for points in points_in(mlflow_project).values()]
    assert sorted(steps) == [[1, 2, 3, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]]
    assert ranking(store) == [(6, 12), (4, 8), (6, 6), (4, 4)]


def test_asha_cuts_a_trial_by_the_results_of_an_earlier_driver(tmp_path):
    def fit(tally):
        scheduler = ASHAScheduler(max_t=6, grace_period=2, reduction_factor=4)
        one_by_one = {"max_concurrent_trials": 1, "reuse_actors": True}
        tuning = tune.TuneConfig("max", "score", scheduler=scheduler, **one_by_one)
        callback, rate = snapshots_to(tmp_path / "store"), tune.grid_search([2, 1])
        return tuner(tmp_path, tally, callback, rate=rate, tuning=tuning).fit()

    fit(Tally(5))
    reached = {r.config["rate"]: r.metrics["training_iteration"] for r in fit(Tally())}
    assert reached == {2: 6, 1: 2}


class Numbering(tune.search.Searcher):
    """Like Optuna's, its trials have random ids and are never made again."""

    made = 0

    def suggest(self, trial_id):
        self.made += 1
        return {"number": self.made}

    def on_trial_complete(self, *_, **__):
        pass

    def save(self, path):
        Path(path).write_text(str(self.made))

    def restore(self, path):
        self.made = int(Path(path).read_text())


def test_a_trial_that_began_just_before_its_node_went_keeps_its_run(
    tmp_path, mlflow_project, monkeypatch
):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "3600")
    store, as_it_was = tmp_path / "store", tmp_path / "store as it was"

    def train(config):
        if config["number"] == 2:
            wait_for(as_it_was.exists, timeout=100)
        api.report({"score": 1})

    class Loss(tune.Callback):
        def on_step_end(self, trials, **_):
            if len(trials) == 2 and not as_it_was.exists():
                with syncd.Store(store) as opened:
                    stored = opened.snapshots() and Identity.stored_in(opened.snapshot())
                if stored and len(stored.trial_ids) == 2:
                    shutil.copytree(store, as_it_was, ignore=shutil.ignore_patterns(".*"))

    def fit(disk, store, *more):
        callback = syncd_ray.SyncdCallback(store, mlflow_project.url, settle=0.2, interval=3600)
        tuning = {"num_samples": 2, "max_concurrent_trials": 1, "reuse_actors": True}
        return syncd_ray.restore_or_start(
            train,
            tune_config=tune.TuneConfig("max", "score", Numbering(), **tuning),
            run_config=api.RunConfig("sweep", str(disk), callbacks=[callback, *more], verbose=0),
        ).fit()

    assert not fit(tmp_path / "a", store, Loss()).errors
    assert not fit(tmp_path / "b", as_it_was).errors
    assert list(states_in(mlflow_project).values()) == ["finished"] * 2


def with_runs_of_its_own(config):
    from ray.air.integrations.mlflow import setup_mlflow
    from ray.air.integrations.wandb import setup_wandb

    run = setup_wandb(project="own", mode="offline", api_key="0123456789" * 4)
    setup_mlflow(tracking_uri=config["server"], experiment_name=config["experiment"])
    api.report({"score": 1})
    run.finish()


def test_a_trainable_that_opens_runs_itself_is_warned_of(
    tmp_path, projects, mlflow_project, rays_log
):
    callback = syncd_ray.SyncdCallback(track=[project.url for project in projects])
    results = tune.Tuner(
        with_runs_of_its_own,
        param_space={"server": mlflow_project.server, "experiment": mlflow_project.name},
        run_config=api.RunConfig("sweep", str(tmp_path), callbacks=[callback], verbose=0),
    ).fit()

    assert not results.errors
    for call in "setup_wandb", "setup_mlflow":
        assert f"opens a run of its own with {call}" in rays_log.text


def test_only_data_of_a_config_is_replaced():
    config = {"net": {"sizes": (1, 2), "activation": abs, "lr": 1}, "name": "a"}
    values = leaves({"net": {"sizes": [3], "activation": "<abs>", "lr": 0.5}, "gone": 1})
    assert overlaid(config, values) == {
        "net": {"sizes": (3,), "activation": abs, "lr": 0.5},
        "name": "a",
    }
