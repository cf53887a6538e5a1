"""What a rollback commits, and that a daemon with the bad files does not undo it."""

import json
import shutil

import pytest

from syncd import Store, restore
from syncd.store import Retention
from tests.store.helpers import HOUR, let_pass, noise
from tests.support.command import picture, syncd
from tests.support.node import append, save_huggingface, write


def train(node, step, trial="t"):
    append(node / f"{trial}/metrics.jsonl", f'{{"step": {step}}}\n')
    save_huggingface(node / f"{trial}/checkpoint-{step}", f"weights {step}")
    shutil.rmtree(node / f"{trial}/checkpoint-{step - 2}", ignore_errors=True)
    assert node.sync() == {}
    return node.snapshots()[-1]


def roll_back(node, *options):
    return json.loads(syncd("rollback", node.store, *options, "--json").stdout)


def test_a_snapshot_becomes_the_newest_and_the_way_back_outlasts_prunes(node):
    good = train(node, 1)
    before = picture(node.root)
    train(node, 2), train(node, 3), train(node, 1, "later")
    after = picture(node.root)
    result = roll_back(node, "--snapshot", good)
    assert result["removed"] == ["later/checkpoint-1", "t/checkpoint-2", "t/checkpoint-3"]
    assert node.stored() == before
    with Store(node.store) as store:
        assert store.snapshot().trial("t").checkpoints.keys() == {"t/checkpoint-1"}
        for _ in range(2):
            let_pass(store, 2 * HOUR)
            store.prune(Retention(keep=1, keep_checkpoints=0))
        assert store.verify(data=True).ok
        assert not any(info.pinned for info in store.snapshots())
    assert node.stored() == before
    roll_back(node, "--snapshot", result["before"])
    assert node.stored() == after


def test_one_trial_goes_back_and_the_others_go_on(node):
    train(node, 1, "other")
    good = train(node, 1)
    train(node, 2), train(node, 2, "other")
    assert roll_back(node, "--snapshot", good, "--trial", "t")["removed"] == ["t/checkpoint-2"]
    save_huggingface(node / "other/checkpoint-3")
    assert {path.partition("/")[0] for path in node.sync()} == {"t"}
    assert "other/checkpoint-3" in node.stored()
    assert "t/checkpoint-2" not in node.stored()


@pytest.mark.parametrize(
    ("pointer", "form"),
    [("latest", "checkpoint-{}"), ("latest_checkpointed_iteration.txt", "{}\n")],
)
def test_a_rotated_checkpoint_comes_back_with_its_pointer_and_the_whole_log(node, pointer, form):
    for step in (1, 2, 3, 4):
        write(node / "t" / pointer, form.format(step))
        train(node, step)
    roll_back(node, "--checkpoint", "t/checkpoint-2")
    files = node.stored_files()
    assert {path.split("/")[1] for path in files} == {"checkpoint-2", pointer, "metrics.jsonl"}
    assert files["t/checkpoint-2/optimizer.pt"] == b"weights 2"
    assert files[f"t/{pointer}"] == form.format(2).encode()
    assert files["t/metrics.jsonl"].count(b"\n") == 4


def test_a_checkpoint_whose_snapshots_were_pruned_comes_back(node):
    for step in range(1, 15):
        write(node / f"t/checkpoint-{step}/large.bin", noise(1_000_000, step))
        train(node, step)
    syncd("prune", node.store, "--keep", "auto", "--now")
    with Store(node.store) as store:
        assert not any(store.snapshot(n).has("t/checkpoint-10") for n in node.snapshots())
    assert len(roll_back(node, "--checkpoint", "t/checkpoint-10")["removed"]) == 2
    syncd("prune", node.store, "--keep", "auto", "--now")
    assert node.stored_files()["t/checkpoint-10/optimizer.pt"] == b"weights 10"


def test_an_earlier_version_of_a_file_that_is_saved_over(node):
    for text in ("good", "bad"):
        write(node / "last.ckpt", text)
        node.sync()
    roll_back(node, "--checkpoint", "last.ckpt", "--snapshot", 1)
    assert node.stored_files() == {"last.ckpt": b"good"}


def test_no_sidecar_stores_the_bad_checkpoint_again(node, make_node):
    train(node, 1), train(node, 2)
    copy = make_node()
    restore(node.store, copy.root)
    roll_back(node, "--checkpoint", "t/checkpoint-1")
    node.kill()
    restore(node.store, node.root, force=True)
    for each in (node, copy):
        assert "given up by a rollback" in each.sync()["t/checkpoint-2"]
        assert "t/checkpoint-2" not in node.stored()


def test_siblings_of_the_same_step_stay(node):
    append(node / "t/metrics.jsonl", '{"step": 1}\n')
    for step in (100, 200):
        for part in ("actor", "critic"):
            save_huggingface(node / f"t/{part}-{step}", f"{part} {step}")
        assert node.sync() == {}
    removed = roll_back(node, "--checkpoint", "t/actor-100")["removed"]
    assert removed == ["t/actor-200", "t/critic-200"]


@pytest.mark.parametrize("sidecar", ["goes on", "has lost its state", "has a new name"])
def test_no_sidecar_stores_what_was_trained_after_the_rollback(node, make_node, sidecar):
    good = train(node, 1)
    restore(node.store, (bad := make_node()).root)
    bad.sync()
    train(bad, 2)
    roll_back(node, "--snapshot", good)
    wanted = node.stored()
    for step in (3, 4):
        append(bad / "t/metrics.jsonl", f'{{"step": {step}}}\n')
        save_huggingface(bad / f"t/checkpoint-{step}")
        shutil.rmtree(bad / f"t/checkpoint-{step - 2}")
    if sidecar == "has lost its state":
        bad.kill(lose_state=True)
    elif sidecar == "has a new name":
        shutil.copytree(bad.root, (bad := make_node()).root, dirs_exist_ok=True)
    assert "t/checkpoint-4" in bad.sync()
    assert node.stored() == wanted


def test_a_sidecar_goes_on_after_a_restore(node):
    train(node, 1), train(node, 2)
    roll_back(node, "--checkpoint", "t/checkpoint-1")
    node.kill()
    shutil.rmtree(node / "t")
    restore(node.store, node.root)
    shutil.copytree(node / "t/checkpoint-1", node / "t/best")
    for step in (2, 3, 4):
        train(node, step)
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give --snapshot or --checkpoint"),
        (("--checkpoint", "t/checkpoint-9"), "has no checkpoint t/checkpoint-9"),
        (("--snapshot", "1", "--trial", "u"), "snapshot 1 has no u"),
        (("--snapshot", "1", "--trial", "t/checkpoint-1"), "is no trial"),
    ],
)
def test_a_wrong_request_changes_nothing(node, options, message):
    train(node, 1)
    assert message in syncd("rollback", node.store, *options, expect=2).stderr
    assert node.snapshots() == [1]


def test_a_snapshot_that_has_lost_a_pack_is_refused(node):
    train(node, 1)
    packs = [*(node.store / "packs").iterdir()]
    train(node, 2)
    for pack in packs:
        pack.unlink()
    assert "is missing" in syncd("rollback", node.store, "--snapshot", 1, expect=1).stderr
    assert node.snapshots() == [1, 2]
