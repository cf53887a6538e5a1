"""What people save, from the root to the run."""

import json
import shutil
from pathlib import Path

import pytest

from syncd import Daemon
from syncd.capture import leveldb_log
from syncd.metrics import pipeline
from syncd.metrics.readers import history, limits
from tests.metrics.readers.support import RUNS, read, scalar_event, wandb_log, write
from tests.support.memory_tracker import MemoryTracker

ROWS = [{"epoch": n, "loss": 1 / n} for n in (1, 2, 4)]
BY_EPOCH, BY_INDEX = [(1, 1), (2, 0.5), (4, 0.25)], [(0, 1), (1, 0.5), (2, 0.25)]
LOSSES = [1, 0.5, 0.25]
MONITOR = '#{"t_start": 1700000000.0, "env_id": "Toy-v0"}\nr,l,t\n3.0,3,0.1\n5.0,5,0.5\n'
SLICES = sorted(RUNS.glob("wandb/wandb/offline-run-*"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def sync(tmp_path, root, monkeypatch):
    """Makes a pass with a new daemon, and gives the runs by name."""
    tracker = MemoryTracker()
    monkeypatch.setattr(pipeline, "create_trackers", lambda *_: [tracker])

    def make_pass(state="state", **options):
        options = {"track": "mlflow://x", "experiment": "e", "settle": 0, "once": True} | options
        with Daemon(root, state=tmp_path / state, **options) as daemon:
            assert daemon.flush().is_safe
        return {run.details.name: run for run in tracker.runs}

    return make_pass


def media(run, key):
    rows = (row for row in run.in_order() if key in row.media)
    return [(row.step, [Path(item.file).read_bytes() for item in row.media[key]]) for row in rows]


def offline(hour, run_id):
    return f"wandb/offline-run-20260101_{hour}0000-{run_id}/run-{run_id}.wandb"


@pytest.mark.parametrize(
    ("name", "saved", "key", "points"),
    [
        ("metrics.json", ROWS, "loss", BY_EPOCH),
        ("results.json", ROWS, "loss", BY_EPOCH),
        ("train_log.json", {"config": {"sizes": [1, 2]}, "history": ROWS}, "loss", BY_EPOCH),
        ("log.json", {"train": ROWS, "val": ROWS[:1]}, "train/loss", BY_EPOCH),
        ("log.json", [{"loss": loss} for loss in LOSSES], "loss", BY_INDEX),
        ("history.json", {"loss": LOSSES, "val_loss": [2, 1, 0]}, "loss", BY_INDEX),
        ("history.json", {"val_loss": [2], "loss": LOSSES, "best": 1}, "loss", BY_INDEX),
        ("history.json", {"epoch": [1, 2, 4], "loss": LOSSES}, "loss", BY_EPOCH),
        ("history.json", {"val": {"loss": LOSSES}}, "val/loss", BY_INDEX),
        ("history.json", {"loss": [1, None, "0.25"]}, "loss", [(0, 1), (2, 0.25)]),
        ("history.json", {"loss": dict(BY_EPOCH)}, "loss", BY_EPOCH),
        ("history.json", {n: {"loss": loss} for n, loss in BY_EPOCH}, "loss", BY_EPOCH),
        ("losses.json", LOSSES, "losses", BY_INDEX),
    ],
)
def test_a_history_in_one_json_value(sync, root, caplog, name, saved, key, points):
    write(root, {f"a/{name}": json.dumps(saved), f"b/{name}": json.dumps(saved, indent=2)})
    assert [run.series(key) for run in sync().values()] == [points] * 2
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("shape", [lambda rows: rows, lambda rows: {"loss": [1] * len(rows)}])
def test_a_history_that_is_saved_again_gives_each_row_once(sync, root, monkeypatch, shape):
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", 1000)
    for length, state in (1, "first"), (2500, "first"), (2501, "first"), (2502, "second"):
        rows = [{"step": step, "loss": 1} for step in range(length)]
        write(root, {"history.json": json.dumps(shape(rows))})
        run = sync(state)["root"]
    assert (run.series(), set(run.attempts())) == ([(n, 1) for n in range(2502)], {1})


@pytest.mark.parametrize(
    "text",
    [
        "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]\n",
        json.dumps({"step": 9, "best": 1, "epoch": [1, 2, 4], "loss": LOSSES}),
    ],
)
def test_a_history_is_not_taken_for_json_lines(sync, root, text):
    write(root, {"metrics.json": text})
    assert sync()["root"].series() == BY_EPOCH


def test_a_first_line_with_a_list_is_not_taken_for_a_history(sync, root):
    for rows in (1, 3):
        lines = (json.dumps(row | {"by_class": [1, 2]}) + "\n" for row in ROWS[:rows])
        write(root, {"metrics.json": "".join(lines)})
        run = sync()["root"]
    assert run.series() == BY_EPOCH


def test_an_episode_without_a_reward_still_counts_its_steps():
    text = MONITOR.replace("3.0,", "#DIV/0!,")
    assert read("monitor.csv", text, reader="monitor").steps == [3, 8]


def test_other_json_files_make_no_run(sync, root):
    files = {"a/results.json": {"sizes": [1, 2]}, "b/metrics.json": {"accuracy": 0.9}}
    files["c/predictions_log.json"] = ROWS
    write(root, {path: json.dumps(value) for path, value in files.items()})
    assert sync() == {}


def test_sacred(sync, root):
    shutil.copytree(RUNS / "sacred", root)
    write(root, {"1/tb_logs/events.out.tfevents.1.host": b""})
    run = sync()["1"]
    assert run.series("train.loss") == [(step, 1 / step) for step in (10, 20, 30)]
    assert run.series("reward") == [(0, 2.5), (1, 5), (2, 7.5)]
    assert all(row.timed for row in run.in_order())
    assert run.details.config == {"lr": 0.1, "seed": 0}


def test_dvclive(sync, root):
    shutil.copytree(RUNS / "dvclive", root)
    (run,) = sync().values()
    keys = ("loss", "train/accuracy", "eval/samples_per_second", "system/gpu/usage (%)")
    ends = [run.series(key)[-1] for key in (*keys, "data/tokens")]
    assert ends == [(2, 0.25), (2, 0.5), (2, 12), (2, 52), (2, 200)]
    assert run.details.config == {"lr": 0.1}


def test_episodes_are_plotted_at_the_steps_so_far(sync, root):
    write(root, {"0.monitor.csv": MONITOR, "1.monitor.csv": MONITOR})
    run = sync()["root"]
    assert run.series("r") == run.series("env1/r") == [(3, 3), (8, 5)]
    assert run.in_order()[1].time == 1700000000.5


def test_a_jobs_episodes_go_to_the_run_of_its_event_files(sync, root):
    write(root, {"monitor.csv": MONITOR, "tb/PPO_1/events.out.tfevents.1.h": scalar_event(8)})
    (run,) = sync(single_run=True).values()
    assert (run.series(), run.series("r")) == ([(8, 0.5)], [(3, 3), (8, 5)])
    assert set(run.attempts()) == {1}


def test_offline_slices_are_one_run_while_they_grow_and_from_any_node(sync, root, caplog):
    for number, folder in enumerate(SLICES):
        log = shutil.copytree(folder, root / "wandb" / folder.name) / "run-job1.wandb"
        whole = log.read_bytes()
        for size in (len(whole) - 500, len(whole)):
            log.write_bytes(whole[:size])
            (run,) = sync(f"node{number}").values()
    killed = [step for step, _ in run.series("train/loss")[3:-3]]
    assert killed == list(range(4, 4 + rows_in(SLICES[1])))
    assert run.series("train/loss") == [(n, 1 / n) for n in (1, 2, 3, *killed, 101, 102, 103)]
    assert run.series("best_loss") == [(3, 1 / 3), (103, 1 / 103)]
    assert sorted(set(run.attempts())) == [1, 2, 3]
    assert [(step, len(files)) for step, files in media(run, "pair")] == [(1, 2), (4, 2), (101, 2)]
    assert media(run, "sample")[0][1] == [next(SLICES[0].rglob("sample*")).read_bytes()]
    assert run.in_order()[0].media["sample"][0].caption == "from 1"
    details = run.details
    assert (details.name, details.group, details.tags) == ("bert", "tuning", ("spot",))
    assert details.config == {"lr": 0.1, "model/layers": 2, "api_key": "***", "first_step": 101}
    assert details.state == "finished"
    assert "WARNING" not in caplog.text


def rows_in(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    with (folder / "run-job1.wandb").open("rb") as file:
        records = [Record.FromString(data) for _, data in leveldb_log.records(file, 0, 2**20)]
    return sum(record.HasField("history") for record in records)


def test_damage_to_an_offline_log_costs_only_its_block():
    data = bytearray((SLICES[1] / "run-job1.wandb").read_bytes())
    whole = read(offline(10, "a"), bytes(data)).steps
    data[20_000] ^= 1
    damaged = read(offline(10, "a"), bytes(data))
    assert set(whole) > set(damaged.steps) >= {*whole[:20], *whole[-60:]}
    assert ["checksum" in skipped.reason for skipped in damaged.skipped] == [True]


def test_an_online_run_is_not_forwarded(sync, root):
    log = wandb_log(ROWS)
    online = "wandb/run-20260101_100000-a"
    write(root, {f"{online}/run-a.wandb": log, f"{online}/files/history.json": json.dumps(ROWS)})
    assert sync() == {}


@pytest.mark.parametrize(("steps", "shown"), [(None, [0, 1, 2, 3]), ([0, 5], [0, 5, 0, 5])])
def test_the_sdks_own_count_goes_on_through_the_slices(sync, root, steps, shown):
    for hour, run_id in (10, "a"), (14, "b"):
        write(root, {offline(hour, run_id): wandb_log(ROWS[:2], steps=steps, lr=1, start=hour)})
    assert [step for step, _ in sync()["root"].series()] == shown


@pytest.mark.parametrize("single_run", [False, True])
def test_offline_runs_with_other_settings_stay_apart(sync, root, single_run):
    for hour, run_id, rate in (10, "a", 1), (11, "b", 2), (12, "a", 1), (13, "b", 2):
        write(root, {offline(hour, run_id): wandb_log([{"loss": hour}], lr=rate)})
        runs = sync(single_run=single_run).values()
    assert {run.details.config["lr"]: run.series() for run in runs} == {
        1: [(0, 10), (1, 12)],
        2: [(0, 11), (1, 13)],
    }


def test_a_run_that_began_on_a_table_keeps_it_and_its_name(sync, root, caplog):
    write(root, {"metrics.csv": "step,loss\n1,2\n"})
    sync()
    shutil.copytree(SLICES[0], root / "wandb" / SLICES[0].name)
    assert len(sync("new node")["root"].rows) == 1
    assert "run-job1.wandb: this run is read from csv files" in caplog.text


def test_an_image_is_never_taken_from_outside_the_trial(sync, root, tmp_path, caplog):
    image = {"_type": "image-file", "path": "media/a.png"}
    log = root / offline(10, "a")
    write(root, {offline(10, "a"): wandb_log([{"loss": 1, "image": image}])})
    write(tmp_path, {"elsewhere/media/a.png": "private"})
    log.with_name("files").symlink_to(tmp_path / "elsewhere")
    (row,) = sync()["root"].in_order()
    assert (row.values, row.media) == ({"loss": 1, "step": 0}, {})
    assert "leads out of the trial" in caplog.text


@pytest.mark.parametrize("experiment", ["e", None])
def test_images_and_text_of_event_files_arrive_once(sync, root, experiment):
    shutil.copytree(RUNS / "tensorboard_media", root)
    for state in ("first", "first", "new node"):
        (run,) = sync(state, experiment=experiment).values()
    assert (len(run.rows), run.series()) == (5, [(1, 1), (2, 0.5)])
    assert [(n, data[:4]) for n, (data,) in media(run, "sample")] == [
        (n, b"\x89PNG") for n in (1, 2)
    ]
    assert b"a &lt;b&gt;bold&lt;/b&gt; start, with --api-key ***<" in media(run, "note")[0][1][0]


@pytest.mark.parametrize(("limit", "most"), [("MEDIA_FILES", 2), ("MEDIA_BYTES", 250)])
def test_media_stop_at_their_bound_and_numbers_go_on(sync, root, monkeypatch, caplog, limit, most):
    monkeypatch.setattr(limits, limit, most)
    shutil.copytree(RUNS / "tensorboard_media", root)
    run = sync()["root"]
    assert (len(run.rows), len(run.series()), len(media(run, "sample"))) == (4, 2, 1)
    assert caplog.text.count("further images and texts are not sent") == 1


def test_excluded_media_are_not_sent(sync, root):
    shutil.copytree(RUNS / "tensorboard_media", root)
    assert not media(sync(exclude_key="sample")["root"], "sample")
