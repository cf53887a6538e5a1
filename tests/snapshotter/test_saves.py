"""The model of a save, on layouts that no kind knows: what belongs together, and what is whole."""

import gzip
import os
import pickle
import shutil

import psutil
import pytest

from syncd import Store
from syncd.capture.checkpoints import names
from syncd.store import Writer
from tests.frameworks.formats import content
from tests.run.jobs import wait_for_line
from tests.support.command import picture, syncd, syncd_in_background
from tests.support.node import append, write


def checkpoints(node):
    with Store(node.store) as store:
        trials = store.snapshot().trials().values()
        return {path: record.step for t in trials for path, record in t.checkpoints.items()}


def save(directory, seed, names=("model.pt", "optimizer.pt")):
    for name in names:
        write(directory / name, content("torch", 5000, f"{seed}{name}"))


@pytest.mark.parametrize(
    "pattern",
    [
        "gpt2_ckpt_{}.pt",
        "resnet50_epoch{}.pth",
        "seed42_step{}.pt",
        "model-{:06}-v2.ckpt",
        "llama-7b-{}.pt",
        "agent_{:04}.pt",
        "ckpt_{}_loss0.25.pt",
    ],
)
def test_a_series_rotates_by_the_number_that_grows(node, pattern):
    write(node / "t/train.log", "started\n")
    for step in (90, 100, 110):
        write(node / "t" / pattern.format(step), content("torch", 5000, step))
        (node / "t" / pattern.format(step - 20)).unlink(missing_ok=True)
        assert node.sync() == {}
    assert checkpoints(node) == {f"t/{pattern.format(step)}": step for step in (100, 110)}
    assert node.stored() == picture(node.root)


def test_files_that_share_a_step_arrive_together(node):
    save(node / "t", 1, ["model_100.pt", "optim_100.pt"])
    node.sync()
    save(node / "t", 2, ["model_200.pt"])
    assert "lacks optim_#.pt" in node.sync()["t/model_200.pt"]
    save(node / "t", 2, ["optim_200.pt"])
    assert node.sync() == {}
    assert checkpoints(node) == {"t/model_100.pt": 100, "t/model_200.pt": 200}


def test_a_folder_that_keeps_a_log_open_is_no_checkpoint(node):
    save(node / "checkpoint", 1, ["last.pt"])
    with open(node / "checkpoint/train.log", "w", buffering=1) as log:
        log.write("started\n")
        assert node.sync() == {}
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize("sign", ["step_2/.incomplete", "step_2-unfinished", "step_2/ema.pt.tmp"])
def test_a_sign_holds_a_save_back_until_it_is_removed(node, sign):
    save(node / "t/step_1", 1)
    save(node / "t/step_2", 2)
    write(node / "t" / sign, "")
    assert [*node.sync()] == ["t/step_2"]
    (node / "t" / sign).unlink()
    assert node.sync() == {}
    assert checkpoints(node) == {"t/step_1": 1, "t/step_2": 2}


@pytest.mark.parametrize("stump", [b"", b"\1" * 100])
def test_a_stump_of_any_format_does_not_replace_the_stored_version(node, stump):
    good = write(node / "t/last.ckpt", b"\1" * 10_000).read_bytes()
    node.sync()
    write(node / "t/last.ckpt", stump)
    assert [*node.sync()] == ["t/last.ckpt"]
    assert node.stored_files() == {"t/last.ckpt": good}


def test_a_last_save_of_another_shape_waits_until_the_trainer_has_ended_well(node):
    save(node / "t/step_1", 1)
    node.sync()
    save(node / "t/step_2", 2, ["model.pt"])
    assert "lacks optimizer.pt" in node.sync()["t/step_2"]
    assert not node.stop().is_safe
    assert node.sync(final=True) == {}
    assert node.stored() == picture(node.root)


def test_a_pointer_by_step_is_never_ahead_of_its_checkpoint(node):
    pointer = node / "t/newest_iteration.txt"
    save(node / "t/iter_0001", 1)
    write(pointer, "1")
    node.sync()
    save(node / "t/iter_0002", 2)
    write(pointer, "2")
    with open(node / "t/iter_0002/model.pt", "ab"):
        assert {*node.sync()} == {"t/iter_0002", "t/newest_iteration.txt"}
    assert node.stored_files()["t/newest_iteration.txt"] == b"1"
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_the_option_names_checkpoints_that_no_rule_finds(make_node):
    node = make_node(checkpoints=["dump-*"])
    for name in "ab":
        write(node / f"t/dump-7/{name}.dat")
    with open(node / "t/dump-7/b.dat", "ab"):
        assert [*node.sync()] == ["t/dump-7"]
        assert node.stored_files() == {}
    node.sync()
    assert checkpoints(node) == {"t/dump-7": 7}


def test_a_file_left_out_of_a_checkpoint_is_named_everywhere(node):
    save(node / "t/step_1", 1)
    write(node / "t/step_1/rng.key")
    place = node.root, "--state", node.state
    outputs = [
        syncd("watch", *place, "--to", node.store, "--once").stderr,
        syncd("status", *place).stdout,
        syncd("doctor", *place, "--to", node.store).stdout,
    ]
    for output in (" ".join(output.split()) for output in outputs):
        assert "t/step_1/rng.key" in output
        assert "--include rng.key" in output


def test_a_link_to_checkpoints_outside_the_root_is_a_warning(node, tmp_path):
    save(tmp_path / "scratch/step_1", 1)
    write(tmp_path / "data/0.jpg")
    append(node / "t/train.log", "started\n")
    os.symlink(tmp_path / "scratch", node / "t/models")
    os.symlink(tmp_path / "data", node / "t/data")
    node.sync()
    (warning,) = node.status.warnings
    assert warning.startswith("t/models is a link")
    assert node.status.verdict.endswith("with 1 warning")


def test_a_stub_is_no_checkpoint_any_more(node):
    for step in (1, 2):
        save(node / f"t/step_{step}/actor", step)
        save(node / f"t/step_{step}", step, ["data.pt"])
    node.sync()
    shutil.rmtree(node / "t/step_1/actor")
    assert node.stop().is_safe
    assert checkpoints(node) == {"t/step_2": 2}
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize(("name", "is_excused"), [("model.bin", True), ("rank_1.bin", False)])
def test_a_marker_excuses_a_smaller_file_unless_it_is_a_ranks(node, name, is_excused):
    for step, size in ((1, 800_000), (2, 50_000)):
        write(node / f"t/checkpoint-{step}" / name, os.urandom(size))
        write(node / f"t/checkpoint-{step}/trainer_state.json", "{}")
        node.sync()
    assert ("t/checkpoint-2" in checkpoints(node)) == is_excused


def test_on_a_network_filesystem_no_file_is_held_open_during_an_upload(node, monkeypatch):
    """NFS would keep a deleted file under a hidden name, and the trainer's rmtree would fail."""
    upload, held = Writer.upload, []

    def note_descriptors(*arguments, **options):
        held.append([f.path for f in psutil.Process().open_files() if str(node.root) in f.path])
        return upload(*arguments, **options)

    monkeypatch.setattr(
        "syncd.base.linux.network_filesystem", lambda path: path.is_relative_to(node.root)
    )
    monkeypatch.setattr(Writer, "upload", note_descriptors)
    save(node / "t/step_1", 1)
    write(node / "t/step_1/.syncd-complete", "")
    assert node.sync() == {}
    assert held == [[], [], []]


def test_a_final_flush_vouches_for_a_last_save_of_another_shape(tmp_path):
    root, state = tmp_path / "root", ["--state", tmp_path / "state"]
    save(root / "step_1", 1)
    options = ["--to", tmp_path / "store", "--settle", "0", *state]
    with syncd_in_background("watch", root, *options, log=tmp_path / "log") as watch:
        wait_for_line(watch, "found")
        syncd("flush", root, *state)
        save(root / "step_2", 2, names=["model.pt"])
        syncd("flush", root, *state, expect=1)
        syncd("flush", root, *state, "--final")
    with Store(tmp_path / "store") as store:
        assert set(store.snapshot().list()) == {"step_1", "step_2"}


def test_the_names_in_a_series_are_read_once_for_all_its_members():
    asked, shared = [], names.Shared(map(str, range(100)))
    assert not any(names.any_is(asked.append, shared) for _ in range(100))
    assert len(asked) == 100


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize(
    ("name", "pack"),
    [("last.pkl", pickle.dumps), ("best.pkl.gz", gzip.compress), ("last.nemo", bytes)],
)
def test_the_stump_of_a_save_does_not_replace_it(node, name, pack, share):
    whole = pack(os.urandom(300_000))
    write(node / name, whole)
    assert node.sync() == {}
    write(node / name, whole[: int(share * len(whole))])
    assert name in node.sync()
    assert node.stored_files() == {name: whole}


@pytest.mark.parametrize("sign", ["step_1/.saving", "step_1/IN_PROGRESS", "step_1-unfinished"])
def test_a_sign_holds_even_the_first_save_back(node, sign):
    write(node / sign, "")
    save(node / "step_1", 1)
    assert "step_1" in node.sync()
    (node / sign).unlink()
    assert node.sync() == {}
    assert checkpoints(node) == {"step_1": 1}
