"""Trials and checkpoints are found in the trees that the real frameworks leave."""

from pathlib import Path

import pytest

from syncd.capture import CheckpointKind
from syncd.capture.checkpoints.names import without_numbers
from syncd.capture.recognition import Kinds
from syncd.capture.view import Role
from syncd.config.settings import Settings
from syncd.daemon import wiring

LAYOUTS = Path(__file__).parents[1] / "fixtures/layouts"


def lay_out(root, paths, **options):
    """The checkpoints of each trial that has files."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).mkdir(exist_ok=True) if path.endswith("/") else (root / path).touch()
    settings = Settings.of(root, {"once": True, **options})
    scanner, _ = wiring.capture_for(settings, wiring.catalog_for(settings), [root / ".state"])
    scanner.scan()
    return {
        trial: sorted(
            f"{item.kind}:{item.path.removeprefix(f'{trial}/')}"
            for item in view.items()
            if item.role is Role.CHECKPOINT
        )
        for trial, view in scanner.views.items()
        if any(view.files())
    }


EVENTS = "events.out.tfevents.1.host"


@pytest.mark.parametrize(
    ("framework", "checkpoints"),
    [
        ("dcp", ["dcp:step_10", "dcp:step_20"]),
        ("orbax", ["orbax:20", "orbax:30"]),
        (
            "huggingface",
            ["file:model.safetensors", "huggingface:checkpoint-4", "huggingface:checkpoint-6"],
        ),
        ("keras", [f"file:checkpoints/epoch_{epoch}.keras" for epoch in (1, 2, 3)]),
        (
            "stable_baselines3",
            [
                *(f"file:checkpoints/rl_model_{steps}_steps.zip" for steps in (128, 192, 64)),
                "file:model.zip",
            ],
        ),
        ("tensorboardx", []),
        ("tensorflow", []),
    ],
)
def test_each_output_directory_is_one_trial(tmp_path, framework, checkpoints):
    paths = (LAYOUTS / f"{framework}.txt").read_text().splitlines()
    found = lay_out(tmp_path, [f"{trial}/{path}" for trial in "ab" for path in paths])
    assert found == {"a": checkpoints, "b": checkpoints}


@pytest.mark.parametrize(
    ("framework", "trials"),
    [
        ("hydra", {"outputs/2026-12-25/07-17-27": []}),
        ("ultralytics", {"train": ["file:weights/best.pt", "file:weights/last.pt"]}),
        (
            "rllib",
            {
                "": [],
                "cartpole/PPO_CartPole-v1_56c2f_00000_0_2026-12-25_07-18-10": [
                    "ray:checkpoint_000000"
                ],
            },
        ),
    ],
)
def test_frameworks_that_name_their_own_trials(tmp_path, framework, trials):
    assert lay_out(tmp_path, (LAYOUTS / f"{framework}.txt").read_text().splitlines()) == trials


def test_lightnings_versions_are_trials_unless_the_root_is_one(tmp_path):
    paths = [
        f"lightning_logs/version_{n}/{name}" for n in "01" for name in ("metrics.csv", "a.ckpt")
    ]
    assert list(lay_out(tmp_path, paths)) == [
        "lightning_logs/version_0",
        "lightning_logs/version_1",
    ]
    assert list(lay_out(tmp_path, [], trial="job")) == [""]


@pytest.mark.parametrize(
    ("paths", "trials"),
    [
        (["summary.csv", "a/metrics.jsonl", "b/logs/metrics.jsonl"], ["", "a", "b"]),
        (["a/metrics.jsonl", "a/export/model.pt"], ["a"]),
        (["a/model.pt", "b/checkpoints/1/state"], ["a", "b"]),
        (["a/.hydra/config.yaml", "a/lightning_logs/version_0/metrics.csv"], ["a"]),
        (["epoch_10/metrics.jsonl", "epoch_20/metrics.jsonl"], ["epoch_10", "epoch_20"]),
        ([f"runs/a/{EVENTS}", f"runs/b/train/{EVENTS}"], ["runs/a", "runs/b"]),
        (["a/metrics.jsonl", "a/wandb/run-1/files/history.jsonl"], ["a"]),
    ],
)
def test_trials_of_other_layouts(tmp_path, paths, trials):
    assert list(lay_out(tmp_path, paths)) == trials


@pytest.mark.parametrize(
    ("first_record", "trial"),
    [(b"args/text_summary", "out"), (b"loss", "out/runs/Dec25_07-00-00_a")],
)
def test_a_dated_run_belongs_to_the_trial_above_only_for_the_trainer(tmp_path, first_record, trial):
    events = tmp_path / "out/runs/Dec25_07-00-00_a" / EVENTS
    events.parent.mkdir(parents=True)
    events.write_bytes(bytes(100) + first_record)
    assert list(lay_out(tmp_path, [])) == [trial]


def test_the_option_overrides_what_the_files_say(tmp_path):
    paths = ["g/step_1/fold1/metrics.csv", "g/step_1/fold2/metrics.csv", "g/step_2/x", "h/log.csv"]
    assert lay_out(tmp_path, paths, trials="g/*") == {"": [], "g/step_1": [], "g/step_2": []}


def test_a_folder_of_checkpoints_is_not_one_itself(tmp_path):
    found = lay_out(tmp_path, ["checkpoint/step_1/a", "checkpoint/step_2/a", "best/a"])
    assert found == {"": ["generic:best", "generic:checkpoint/step_1", "generic:checkpoint/step_2"]}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500", 500),
        ("checkpoint_000012", 12),
        ("epoch=3-step=400.ckpt", 400),
        ("loss=0.25-epoch=7.ckpt", 7),
        ("rl_model_128_steps.zip", 128),
        ("global_step20", 20),
        ("weights.07-0.31.h5", 7),
        ("model_0.85.pt", None),
        ("last-v1.ckpt", None),
        ("last.ckpt", None),
        ("last.h5", None),
    ],
)
def test_the_step_in_a_name(name, step):
    assert CheckpointKind().step(name) == step


def test_names_of_one_series_differ_only_in_numbers():
    names = ["e=1-l=0.5.ckpt", "e=10-l=-1.25.ckpt", "e=2-l=nan.ckpt", "e=3-l=1e-05.ckpt"]
    assert set(map(without_numbers, names)) == {"e=#-l=#.ckpt"}


def test_a_kind_that_raises_is_named_once_and_harms_no_other(caplog):
    class Broken(CheckpointKind):
        rank = 1

        def claims_file(self, name):
            raise RuntimeError

    class Sound(CheckpointKind):
        def claims_file(self, name):
            return True

    kinds = Kinds({"broken": Broken(), "sound": Sound()})
    assert [kinds.of_file("a"), kinds.of_file("b")] == ["sound", "sound"]
    assert caplog.text.count("the checkpoint kind 'broken' failed") == 1
