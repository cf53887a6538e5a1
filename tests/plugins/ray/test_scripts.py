"""Scripts that have changed since their sweep began, and ones that would replace a stored sweep."""

import shutil
import signal

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.stopper import MaximumIterationStopper

import syncd
from syncd.browsing.rollback import to_snapshot
from syncd.errors import UsageError
from syncd_ray import SyncdCallback, local_first
from syncd_ray.files import RESULTS
from syncd_ray.tune.comparing import describe, differences
from tests.plugins.ray.scripts import Tally, handlers, snapshots_to, tuner, until  # noqa: F401
from tests.support.clouds import Metadata, serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.usefixtures("local_ray")]


def newest(url):
    with syncd.Store(url) as store:
        return store.snapshots()[-1].id


def test_a_stored_sweep_outlives_sigterm_and_other_sweeps(tmp_path):
    store, first = tmp_path / "store", Tally(3, signal.SIGTERM)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit):  # as from Ray's own handler
        tuner(tmp_path / "a", first, callback := snapshots_to(store), stop=until(9)).fit()
    assert callback.status.is_safe
    assert signal.getsignal(signal.SIGTERM) is handler
    before = newest(store)

    with pytest.raises(UsageError, match="holds the sweep ppo, and the sweep sac"):
        tuner(tmp_path / "b", snapshots_to(store), name="sac")
    for disk in "ab":
        with pytest.raises(UsageError, match=r'restore_or_start.*name="ppo"'):
            tuner(tmp_path / disk, tally := Tally(), snapshots_to(store), start=tune.Tuner).fit()
        assert not tally.trained
    tuner(tmp_path / "c", stop=until(1)).fit()
    with pytest.raises(UsageError, match="the other one in"):
        tuner(tmp_path / "c", snapshots_to(store)).fit()
    assert newest(store) == before

    tuner(tmp_path / "b", last := Tally(), snapshots_to(store), stop=until(9)).fit()
    assert first.trained == [1, 2, 3]
    assert last.trained == [*range(3, 10)]
    syncd.restore(store, copy := tmp_path / "copy")
    assert len(list(copy.glob("experiment_state-*.json"))) == 1
    assert sorted(path.read_text() for path in copy.glob("*/checkpoint_*/score")) == ["8.0", "9.0"]

    shutil.move(copy, tmp_path / "renamed")
    tuner(tmp_path, callback := snapshots_to(store), name="renamed").fit()
    assert callback.status.is_safe


def test_a_spot_notice_on_the_drivers_machine_ends_the_sweep_as_sigterm_does(tmp_path):
    class Noticed(tune.Callback):
        def on_trial_save(self, **_):
            metadata.give_notice(100)

    with serving(Metadata()) as metadata, pytest.raises(SystemExit):  # noqa: PT012
        spot = {"spot": "aws", "spot_endpoint": f"http://{metadata.address}"}
        callback = SyncdCallback(store := tmp_path / "store", settle=0.2, grace=0.01, **spot)
        tuner(tmp_path / "a", Noticed(), callback, stop=until(10**6)).fit()
    assert callback.status.is_safe
    syncd.restore(store, copy := tmp_path / "copy")
    assert [*copy.glob("*/checkpoint_*/score")]


@pytest.mark.parametrize("is_local_first", [False, True])
def test_a_save_that_tune_stopped_waiting_for_is_stored(tmp_path, is_local_first):
    class AtFour(tune.Stopper):
        score = 0

        def __call__(self, _, result):
            self.score = result["score"]
            return False

        def stop_all(self):  # Tune asks just after it has had the trial begin to save
            return self.score == 4

    store = tmp_path / "store"
    if is_local_first:
        filesystem = local_first(str(store), tmp_path / "disks")
        callback = SyncdCallback(settle=0.2)
        tuner("sweeps", callback, stop=AtFour(), storage_filesystem=filesystem).fit()
    else:
        tuner(tmp_path, callback := snapshots_to(store), stop=AtFour()).fit()

    assert callback.status.is_safe, callback.status
    syncd.restore(store, copy := tmp_path / "copy")
    assert sorted(path.read_text() for path in copy.glob("*/checkpoint_*/score")) == ["2.0", "4.0"]


def test_a_rollback_holds_on_a_head_that_has_the_later_files(tmp_path):
    store = tmp_path / "store"
    tuner(tmp_path, Tally(3), snapshots_to(store), stop=until(7)).fit()
    with syncd.Store(store) as opened:
        good = opened.pin()
        tuner(tmp_path, Tally(), snapshots_to(store), stop=until(7)).fit()
        to_snapshot(opened, good)
    tuner(tmp_path, tally := Tally(), callback := snapshots_to(store), stop=until(7)).fit()
    assert tally.trained == [3, 4, 5, 6, 7]
    assert callback.status.is_safe


def test_the_scripts_callbacks_and_stop_count_and_other_changes_are_named(tmp_path, rays_log):
    store, budget = tmp_path / "store", {"time_budget_s": 600}
    stopper, tuning = MaximumIterationStopper(5), tune.TuneConfig(**budget)
    tuner(tmp_path, first := Tally(3), stop=stopper, tuning=tuning).fit()

    callback, second = snapshots_to(store), Tally(7)
    tuner(tmp_path, callback, second, stop=until(9), tuning=tune.TuneConfig(**budget)).fit()
    assert second.earlier == first.trained
    assert second.trained[-1] == 7
    assert callback.status.is_safe
    assert "cannot change" not in rays_log.text

    changes = {"rate": 2, "keep": 3, "tuning": tune.TuneConfig(num_samples=2, **budget)}
    tuner(tmp_path, third := Tally(), snapshots_to(store), stop=until(11), **changes).fit()
    assert third.earlier == first.trained + second.trained
    assert third.trained[-1] == 11
    assert (
        "cannot change run_config.checkpoint_config.num_to_keep, tune_config.num_samples, "
        "param_space.rate, and" in rays_log.text
    )
    syncd.restore(store, copy := tmp_path / "copy")
    (results,) = copy.glob(f"*/{RESULTS}")
    assert len(results.read_text().splitlines()) == len(third.earlier + third.trained)
    assert len(list(copy.glob("*/checkpoint_*"))) == 2

    tuner(tmp_path, stop=until(20))
    assert "trials that have ended (1 of 1)" in rays_log.text


def test_a_function_replaces_the_limits_also_of_trials_yet_to_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")
    tuning = tune.TuneConfig(num_samples=3, max_concurrent_trials=1, reuse_actors=True)
    tuner(tmp_path, Tally(1), stop=until(2), tuning=tuning).fit()
    results = tuner(tmp_path, Tally(), stop=lambda _, result: result["score"] >= 4).fit()
    assert [result.metrics["score"] for result in results] == [4, 4, 4]


def test_the_state_of_another_sweep_in_the_directory_stays(tmp_path):
    (other := tmp_path / "ppo" / "experiment_state-2020-01-01_00-00-00.json").parent.mkdir()
    other.write_text('{"trial_data": []}')
    tuner(tmp_path, snapshots_to(tmp_path / "store"), start=tune.Tuner, stop=until(2)).fit()
    assert other.exists()


def test_objects_differ_by_their_arguments():
    def arguments(domain=tune.uniform, upper=2, longest=10):
        return describe({"lr": domain(1, upper), "by": ASHAScheduler(max_t=longest), "o": object()})

    def changed(**changes):
        return list(differences("a", arguments(), arguments(**changes)))

    assert changed() == []
    assert changed(upper=3) == changed(domain=tune.loguniform) == ["a.lr"]
    assert changed(longest=20) == ["a.by"]
