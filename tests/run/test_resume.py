"""Which checkpoint a trainer on a new node gets."""

import json
import shutil
from pathlib import Path

import pytest

from syncd import Store
from tests.frameworks.formats import content
from tests.run.node import Node
from tests.support.node import write

GOLDEN = Path(__file__).parents[1] / "golden/saves-1"


def weights(root, *paths):
    for path in paths:
        write(root / path, content("torch", 3000, path))


def stored_checkpoints(place):
    with Store(place / "store") as store:
        return {path for trial in store.snapshot().trials().values() for path in trial.checkpoints}


@pytest.mark.parametrize(
    ("saved_in_order", "expected"),
    [
        (["ckpt_100.pt", "samples/latents_1000.pt"], "ckpt_100.pt"),
        (["model_100.pt", "optim_100.pt", "best.pt"], "model_100.pt"),
        (["step_5/model.pt", "step_5/optimizer.pt", "final/model.pt"], "step_5"),
        (["gpt2_9.pt", "gpt2_10.pt"], "gpt2_10.pt"),
        (["best.pt"], "best.pt"),
    ],
)
def test_exports_and_side_files_are_the_last_resort(tmp_path, saved_in_order, expected):
    weights((old := Node(tmp_path, "old")).root, *saved_in_order)
    old.sync()
    assert Node(tmp_path, "new").resume_from() == expected


def test_the_option_overrules_the_choice(tmp_path):
    weights((old := Node(tmp_path, "old")).root, "ema_100.pt", "ema_200.pt", "last.ckpt")
    old.sync()
    assert Node(tmp_path, "new", resume_from=["ema_*"]).resume_from() == "ema_200.pt"


def save_as_trainer(root, step, best):
    weights(root, f"checkpoint-{step}/pytorch_model.bin", f"checkpoint-{step}/optimizer.pt")
    state = {"best_model_checkpoint": f"/elsewhere/out/checkpoint-{best}"}
    write(root / f"checkpoint-{step}/trainer_state.json", json.dumps(state))


def test_the_latest_checkpoint_comes_with_the_one_that_it_names_as_the_best(tmp_path):
    old, new = Node(tmp_path, "old"), Node(tmp_path, "new", latest_checkpoint=True)
    for step in (1, 2, 3):
        save_as_trainer(old.root, step, best=1)
    old.sync()
    assert new.resume_from() == "checkpoint-3"
    assert {path.name for path in new.root.iterdir()} == {"checkpoint-1", "checkpoint-3"}


def test_restoring_only_the_latest_does_not_grow_the_store_at_each_preemption(tmp_path):
    for life in range(4):
        node = Node(tmp_path, f"node-{life}", latest_checkpoint=True)
        node.resume_from()
        with node.daemon() as daemon:
            daemon.flush()
            for step in range(3 * life + 1, 3 * life + 4):
                save_as_trainer(node.root, step, best=step)
                shutil.rmtree(node.root / f"checkpoint-{step - 2}", ignore_errors=True)
                assert daemon.flush().is_safe
    assert stored_checkpoints(tmp_path) == {"checkpoint-11", "checkpoint-12"}


def test_checkpoints_that_the_first_release_stored_go_on_rotating(tmp_path):
    shutil.copytree(GOLDEN, tmp_path / "store")
    node = Node(tmp_path, "new")
    assert node.resume_from()
    with node.daemon() as daemon:
        daemon.flush()
        for oldest in sorted(node.root.glob("*/*100*")):
            newest = oldest.with_name(oldest.name.replace("100", "300"))
            (shutil.copytree if oldest.is_dir() else shutil.copy)(oldest, newest)
            (shutil.rmtree if oldest.is_dir() else Path.unlink)(oldest)
        assert daemon.flush().is_safe
    with Store(tmp_path / "store") as store:
        paths = {path for path, _ in store.snapshot().walk()}
    assert paths == {str(path.relative_to(node.root)) for path in node.root.rglob("*")}
    assert {path for path in stored_checkpoints(tmp_path) if "300" in path} == {
        "directories/step_300",
        "named/gpt2_ckpt_300.pt",
        "siblings/rl_model_300_steps.zip",
    }
