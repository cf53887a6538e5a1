import shutil

import pytest

from syncd import Store
from syncd.store import Retention
from tests.support.command import picture
from tests.support.node import append, save_huggingface, write


@pytest.fixture
def sweep(node):
    for trial in ("a", "b"):
        append(node / trial / "metrics.jsonl", '{"step": 1}\n')
        write(node / trial / "plots/loss.png")
        save_huggingface(node / trial / "checkpoint-1")
    write(node / "sweep.yaml")
    assert node.sync() == {}
    return node


def test_a_file_or_directory_deleted_in_a_living_trial_goes(sweep):
    shutil.rmtree(sweep / "a/plots")
    (sweep / "b/plots/loss.png").rename(sweep / "b/plots/renamed.png")
    sweep.sync()
    assert sweep.stored() == picture(sweep.root)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("removed", ["a", "a/*", "*", ""])
def test_a_removed_trial_or_root_costs_the_store_nothing(sweep, removed, restart):
    whole = sweep.stored()
    for path in sweep.root.glob(removed) if removed else [sweep.root]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    sweep.sync()
    sweep.root.mkdir(exist_ok=True)
    if restart:
        sweep.kill()
    assert sweep.sync() == {}
    assert sweep.stored() == whole


def test_a_trial_that_has_lost_its_signs_does_not_become_part_of_the_root(sweep):
    shutil.rmtree(sweep / "a/checkpoint-1")
    (sweep / "a/metrics.jsonl").unlink()
    sweep.kill()
    sweep.sync()
    shutil.rmtree(sweep / "a")
    sweep.sync()
    assert "a/plots/loss.png" in sweep.stored()


def test_only_files_that_this_writer_saw_are_deleted(sweep):
    sweep.kill(lose_state=True)
    (sweep / "a/plots/loss.png").unlink()
    sweep.sync()
    assert "a/plots/loss.png" in sweep.stored()


def test_a_deleted_checkpoint_goes_only_with_a_higher_step(sweep):
    shutil.rmtree(sweep / "a/checkpoint-1")
    save_huggingface(sweep / "a/checkpoint-0")
    write(sweep / "a/checkpoint-2/optimizer.pt")
    sweep.sync()
    assert "a/checkpoint-1/optimizer.pt" in sweep.stored()
    save_huggingface(sweep / "a/checkpoint-2")
    sweep.sync()
    assert sweep.stored() == picture(sweep.root)


def test_a_checkpoint_with_no_step_is_never_deleted(node):
    write(node / "last.ckpt")
    write(node / "notes.txt")
    node.sync()
    (node / "last.ckpt").unlink()
    write(node / "epoch=9.ckpt")
    node.sync()
    assert "last.ckpt" in node.stored()


def test_single_files_rotate_within_their_own_series(node):
    write(node / "epoch=1-loss=0.50.ckpt")
    write(node / "ema_1.pt")
    node.sync()
    for path in list(node.root.iterdir()):
        path.unlink()
    write(node / "epoch=2-loss=-0.25.ckpt")
    node.sync()
    assert set(node.stored()) == {"ema_1.pt", "epoch=2-loss=-0.25.ckpt"}


def test_a_trainer_that_starts_from_scratch_leaves_the_old_checkpoint(node):
    save_huggingface(node / "t/checkpoint-900")
    node.sync()
    shutil.rmtree(node / "t")
    for step in (10, 20, 30):
        save_huggingface(node / f"t/checkpoint-{step}")
        shutil.rmtree(node / f"t/checkpoint-{step - 10}", ignore_errors=True)
        node.sync()
    assert {p for p in node.stored() if p.count("/") == 1} == {
        "t/checkpoint-900",
        "t/checkpoint-30",
    }


def test_a_directory_and_a_file_can_take_each_others_place(sweep):
    shutil.rmtree(sweep / "a/plots")
    write(sweep / "a/plots")
    (sweep / "sweep.yaml").unlink()
    write(sweep / "sweep.yaml/inner")
    assert sweep.sync() == {}
    assert sweep.stored() == picture(sweep.root)


def test_a_link_in_a_trials_place_does_not_erase_it(sweep, tmp_path):
    whole = sweep.stored()
    (sweep / "a").rename(tmp_path / "scratch")
    (sweep / "a").symlink_to(tmp_path / "scratch")
    assert list(sweep.sync()) == ["a"]
    assert sweep.stored() == whole


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["trial removed", "root emptied", "from scratch", "bad weights"])
def test_the_good_checkpoint_outlives_an_hours_worth_of_snapshots(node, mishap):
    write(node / "t/last.ckpt", "good")
    append(node / "t/metrics.jsonl", '{"step": 900}\n')
    node.sync()
    if mishap != "bad weights":
        shutil.rmtree(node / "t")
    busy = "other" if mishap in {"trial removed", "root emptied"} else "t"
    with Store(node.store) as store:
        for step in range(120):
            append(node / busy / "metrics.jsonl", f'{{"step": {step}}}\n')
            if step % 10 == 0:
                write(node / busy / "last.ckpt", f"bad {step}")
            node.sync()
            if step % 10 == 9:
                store.prune(Retention(keep=10))
    assert len(node.snapshots()) < 20
    assert b"good" in [node.stored(n).get("t/last.ckpt") for n in node.snapshots()]
