"""One job is one trial with one run, whatever folders it writes to. A sweep keeps its trials."""

import json

import pytest

from syncd import Daemon, Store
from syncd.metrics import pipeline
from tests.capture.test_layouts import EVENTS, lay_out
from tests.metrics.readers.support import scalar_event
from tests.support.memory_tracker import MemoryTracker
from tests.support.node import write
from tests.support.nodes import write_rows

FIRST, SECOND, THIRD = (f"20260101_{hour}0000" for hour in (10, 14, 18))
ISAAC = "logs/rsl_rl/ant/2026-01-01_{}-00-00{}"


@pytest.mark.parametrize(
    ("paths", "trials"),
    [
        (["checkpoints/checkpoint_0/model.pt", f"logs/project/{EVENTS}"], [""]),
        (["saved/a.pt", "export/b.pt", "curves/metrics.csv"], [""]),
        (["results/checkpoint-1/trainer_state.json", f"logs/{EVENTS}"], [""]),
        ([f"{day}/vis_data/scalars.json" for day in (FIRST, SECOND)] + ["iter_3.pth"], [""]),
        ([f"{ISAAC.format(h, '_ppo')}/{EVENTS}" for h in (10, 14)], ["logs/rsl_rl/ant"]),
        ([f"outputs/2026-01-0{d}/10-00-00/.hydra/config.yaml" for d in "12"], ["outputs"]),
        ([f"runs/Ant__1__176726{n}000/{EVENTS}" for n in "12"], ["runs"]),
        ([f"{t}/{day}/log.csv" for t in "ab" for day in (FIRST, SECOND)], ["a", "b"]),
        (["base.pt", "logs/a/log.csv", "logs/b/log.csv"], ["", "logs/a", "logs/b"]),
        ([f"{FIRST}/{n}/log.csv" for n in "ab"], [f"{FIRST}/a", f"{FIRST}/b"]),
        ([f"{FIRST}_a/log.csv", f"{SECOND}_b/log.csv"], [f"{FIRST}_a", f"{SECOND}_b"]),
        (["model.pt", "t/params.json", "t/result.json"], ["", "t"]),
    ],
)
def test_the_trials_of_a_job(tmp_path, paths, trials):
    assert sorted(lay_out(tmp_path, paths, single_run=True)) == trials


@pytest.mark.parametrize(("setting", "trials"), [("lr", [FIRST, SECOND]), ("start_epoch", [""])])
def test_dated_folders_with_other_settings_are_a_sweep(tmp_path, setting, trials):
    for value, day in enumerate((FIRST, SECOND)):
        write(tmp_path / day / "config.json", json.dumps({setting: value}))
        write_rows(tmp_path / day / "metrics.jsonl", [1])
    assert sorted(lay_out(tmp_path, [], single_run=True)) == trials


@pytest.fixture
def memory(monkeypatch):
    tracker = MemoryTracker()
    monkeypatch.setattr(pipeline, "create_trackers", lambda *_: [tracker])
    return tracker


@pytest.fixture(params=["store", "new node", "experiment", "neither"])
def daemon(request, tmp_path, memory):
    """Makes daemons that have different means to know what the earlier ones did."""
    (tmp_path / "root").mkdir()
    options = {"experiment": {"experiment": "e"}, "neither": {}}.get(
        request.param, {"to": tmp_path / "store"}
    )
    made = []

    def make(single_run=True):
        state = tmp_path / f"state{len(made) if request.param == 'new node' else ''}"
        how = {"track": "mlflow://x", "once": True, "settle": 0, "single_run": single_run}
        made.append(Daemon(tmp_path / "root", state=state, **how, **options))
        return made[-1]

    return make


def start(root, day, steps):
    write(root / f"iter_{steps[-1]}.pth")
    return write_rows(root / day / "vis_data/scalars.json", steps)


def test_each_start_is_an_attempt_of_one_run(daemon, memory, tmp_path):
    root = tmp_path / "root"
    points = write_rows(root / FIRST / "vis_data/scalars.json", [1, 2])
    with daemon() as first:
        assert first.flush().is_safe
        points += start(root, SECOND, [2, 3])
    points += start(root, THIRD, [4])
    with daemon():
        pass
    assert (memory.series(), memory.run.attempts()) == (points, [1, 1, 2, 2, 3])
    assert memory.run.details.name == f"{FIRST}/vis_data"


def test_starts_that_have_runs_of_their_own_keep_them(daemon, memory, tmp_path):
    """Without `single_run`, these folders are grouped as release 0.1 grouped a job's."""
    root = tmp_path / "root"
    first, second = start(root, FIRST, [1, 2]), start(root, SECOND, [3])
    with daemon(single_run=False):
        pass
    second += start(root, THIRD, [4])
    for _ in range(2):
        with daemon() as upgraded:
            assert upgraded.flush(final=True).is_safe
    assert {run.details.name: run.series() for run in memory.runs} == {
        f"{FIRST}/vis_data": first,
        f"{SECOND}/vis_data": second,
    }
    if (tmp_path / "store").exists():
        with Store(tmp_path / "store") as store:
            assert {FIRST, SECOND, THIRD, "iter_4.pth"} <= {*store.snapshot().list("")}


def test_a_job_that_turns_out_to_be_a_sweep_gets_no_row_twice(daemon, memory, tmp_path):
    root = tmp_path / "root"
    write(root / "base.pt")
    points = write_rows(root / "logs/a/metrics.jsonl", [1])
    with daemon() as running:
        running.flush()
        points += write_rows(root / "logs/a/metrics.jsonl", [2])
        other = write_rows(root / "logs/b/metrics.jsonl", [7])
    assert {r.details.name: r.series() for r in memory.runs} == {"logs/a": points, "logs/b": other}


@pytest.mark.parametrize("daemon", ["store"], indirect=True)
def test_a_save_that_comes_before_the_logs_is_noted_on_their_run(daemon, memory, tmp_path):
    write(tmp_path / "root/checkpoints/step_1.pt")
    with daemon() as running:
        assert running.flush(final=True).is_safe
        write(tmp_path / "root/logs/project" / EVENTS, scalar_event(1))
    assert memory.series() == [(1, 0.5)]
    assert [checkpoint.path for checkpoint in memory.run.checkpoints] == ["checkpoints/step_1.pt"]


@pytest.mark.parametrize("daemon", ["store"], indirect=True)
def test_a_run_that_only_saves_began_is_ended_when_logs_get_another(daemon, memory, tmp_path):
    for step in (1, 2):
        write(tmp_path / f"root/step_{step}.pt")
    with daemon() as running:
        assert running.flush(final=True).is_safe
        assert len(memory.run.checkpoints) == 2
        write(tmp_path / "root/logs/project" / EVENTS, scalar_event(1))
    assert [(len(r.rows), r.details.state) for r in memory.runs] == [
        (0, "finished"),
        (1, "running"),
    ]
