import os
import resource
import shutil

import pytest

from syncd.capture.capturer import Capturer
from syncd.store import Writer
from tests.support.command import picture
from tests.support.node import save_huggingface, write
from tests.support.waiting import wait_for

SAVES = {
    "huggingface": (
        "checkpoint-{}",
        ["config.json", "model.bin", "training_args.bin", "optimizer.pt", "trainer_state.json"],
    ),
    "dcp": ("save{}", ["__0_0.distcp", "__1_0.distcp", ".metadata"]),
    "dcp in parts": ("step-{}", ["model/__0_0.distcp", "model/.metadata"]),
    "orbax": ("out{}", ["_CHECKPOINT_METADATA", "state/d/abc", "commit_success.txt"]),
    "marked": ("anything{}", ["a", "b", ".syncd-complete"]),
    "ray": ("checkpoint_00000{}", ["model.pt", "state.pkl"]),
    "generic": ("epoch_{}", ["shard-0.bin", "shard-1.bin", "meta.json"]),
}


@pytest.mark.parametrize("kind", SAVES)
def test_a_checkpoint_appears_only_with_its_last_file(node, kind):
    name, files = SAVES[kind]
    for file in files:
        write(node / name.format(1) / file, "{}")
    assert node.sync() == {}
    first = node.stored()
    for file in files[:-1]:
        write(node / name.format(2) / file, "{}")
        assert list(node.sync()) == [name.format(2)]
        assert node.stored() == first
    write(node / name.format(2) / files[-1], "{}")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (["checkpoint-1/config.json"], "has no trainer_state.json"),
        (["checkpoint-1/training_args.bin"], "has no trainer_state.json"),
        (["checkpoint-1/pytorch_model.bin"], "has no trainer_state.json; if it is complete"),
        (["checkpoint-1/trainer_state.json"], "has a trainer_state.json that does not parse"),
        (["checkpoint-1/checkpoint-is-incomplete.txt"], "still has checkpoint-is-incomplete.txt"),
        (["x/__0_0.distcp"], "has no .metadata"),
        (["x/__0_0.distcp", "x/__1_0.distcp", "x/__0.metadata"], "has no .metadata"),
        (["step_1/optim/__0_0.distcp"], "has a part, optim, that has no .metadata"),
        (["final/w-00001-of-00003.bin"], "has 1 of the 3 shards of w"),
        (["step_1/a.bin", "step_1/b.bin.tmp"], "still has the temporary file b.bin.tmp"),
        (["global_step1/mp_rank_00_model_states.pt"], "has no file latest beside it"),
    ],
)
def test_even_a_first_checkpoint_shows_that_it_is_incomplete(node, files, reason):
    for path in files:
        write(node / path, "half")
    (left,) = node.sync().values()
    assert left.startswith(reason)
    assert node.stored() == {}


def test_a_mere_doubt_does_not_cost_the_final_model(node):
    write(node / "checkpoint-500/config.json", "{}")
    write(node / "checkpoint-500/pytorch_model.bin")
    assert node.stop().is_safe
    assert node.stored() == picture(node.root)


def test_scripts_that_share_the_trainers_names_need_no_state_file(node):
    for step in (1, 2):
        write(node / f"checkpoint-{step}/pytorch_model.bin")
        write(node / f"checkpoint-{step}/optimizer.pt")
    assert node.sync() == {}


def test_one_open_file_holds_back_the_whole_checkpoint(node):
    with open(write(node / "checkpoint-1/rng_state.pth"), "ab"):
        save_huggingface(node / "checkpoint-1")
        assert node.sync() == {
            "checkpoint-1": "has a file, rng_state.pth, that is open for writing"
        }
    assert node.stored() == {}


def test_a_later_checkpoint_confirms_a_new_shape(node):
    write(node / "step_1/model.bin")
    write(node / "step_1/warmup.bin")
    node.sync()
    write(node / "step_2/model.bin")
    assert node.sync()["step_2"].startswith("lacks warmup.bin")
    write(node / "step_3/model.bin")
    assert node.sync() == {}


def test_the_shape_is_known_from_the_store_when_the_predecessor_is_gone(node):
    write(node / "step_1/shard0")
    write(node / "step_1/shard1")
    node.sync()
    shutil.rmtree(node / "step_1")
    write(node / "step_2/shard0")
    node.kill(lose_state=True)
    assert list(node.sync()) == ["step_2"]


@pytest.mark.parametrize("kind", ["huggingface", "dcp", "marked", "generic"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_stored_checkpoint_stays_whole_through_its_deletion(node, kind, order):
    name, files = SAVES[kind]
    write(node / "notes.txt")
    for file in files:
        write(node / name.format(1) / file, "{}")
    node.sync()
    whole = node.stored()
    for file in files[::order]:
        (node / name.format(1) / file).unlink()
        assert node.sync() == {}
        assert node.stored() == whole


def test_a_checkpoint_first_seen_during_its_deletion_is_not_stored(node):
    save_huggingface(node / "checkpoint-1")
    save_huggingface(node / "checkpoint-2")
    marker = (node / "checkpoint-1/trainer_state.json").stat().st_ctime_ns
    wait_for(lambda: write(node / "clock.tmp").stat().st_ctime_ns > marker + 10**7)
    (node / "checkpoint-1/optimizer.pt").unlink()
    assert list(node.sync()) == ["checkpoint-1"]
    assert not any(path.startswith("checkpoint-1") for path in node.stored())


def test_a_second_save_into_one_directory_waits_for_its_marker(node):
    save_huggingface(node / "checkpoint-1", "first")
    node.sync()
    first = node.stored()
    write(node / "checkpoint-1/optimizer.pt", "second")
    node.kill(lose_state=True)
    assert "is being saved again" in node.sync()["checkpoint-1"]
    assert node.stored() == first
    save_huggingface(node / "checkpoint-1", "second")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_a_second_save_with_no_marker_waits_for_all_its_files(node):
    write(node / "last/a", "1")
    write(node / "last/b", "1")
    node.sync()
    write(node / "last/a", "2")
    assert node.sync()["last"].startswith("has been saved again only in part")
    write(node / "last/b", "2")
    assert node.sync() == {}
    assert node.snapshots() == [1, 2]


def test_a_file_added_to_a_stored_checkpoint_joins_it(node):
    save_huggingface(node / "checkpoint-1")
    node.sync()
    write(node / "checkpoint-1/eval.txt")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_a_checkpoint_rotated_away_during_its_upload_arrives_whole(node, monkeypatch):
    save_huggingface(node / "checkpoint-1")
    whole, upload = picture(node.root), Writer.upload

    def rotate_first(self, source, **how):
        shutil.rmtree(node / "checkpoint-1", ignore_errors=True)
        return upload(self, source, **how)

    monkeypatch.setattr(Writer, "upload", rotate_first)
    assert node.sync() == {}
    assert node.stored() == whole


def test_a_checkpoint_that_gains_a_file_during_its_upload_is_taken_again(node, monkeypatch):
    write(node / "step_1/a")
    upload = Writer.upload

    def go_on_saving(self, source, **how):
        monkeypatch.undo()
        write(node / "step_1/b")
        return upload(self, source, **how)

    monkeypatch.setattr(Writer, "upload", go_on_saving)
    node.sync()
    assert set(node.stored_files(1)) == {"step_1/a", "step_1/b"}


def test_a_checkpoint_may_have_more_files_than_we_have_descriptors(node, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (20, 20))
    for shard in range(50):
        write(node / f"step_1/{shard}.bin", str(shard))
    upload, open_files = Writer.upload, []

    def count_descriptors(self, source, **how):
        open_files.append(len(os.listdir("/proc/self/fd")))
        return upload(self, source, **how)

    monkeypatch.setattr(Writer, "upload", count_descriptors)
    before = len(os.listdir("/proc/self/fd"))
    assert node.sync() == {}
    assert node.stored() == picture(node.root)
    assert max(open_files) < before + 30


def save_deepspeed(root, step):
    write(root / f"global_step{step}/mp_rank_00_model_states.pt", str(step))
    (root / "latest").write_text(f"global_step{step}")


def test_deepspeed_counts_once_latest_names_it(node):
    save_deepspeed(node.root, 1)
    assert node.sync() == {}
    write(node / "global_step2/mp_rank_00_model_states.pt")
    os.utime(node / "latest", (0, 0))
    assert node.sync() == {"global_step2": "is not yet named by the file latest"}


def test_a_pointer_waits_for_its_checkpoint_and_keeps_the_one_it_named(node):
    save_deepspeed(node.root, 1)
    node.sync()
    first = node.stored()
    save_deepspeed(node.root, 2)
    save_deepspeed(node.root, 3)
    shutil.rmtree(node / "global_step1")
    with open(node / "global_step3/mp_rank_00_model_states.pt", "ab"):
        node.kill()
        assert node.sync()["latest"] == "names global_step3, which is not stored"
    assert node.stored().items() > first.items()
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_a_link_to_a_checkpoint_is_a_pointer(node):
    write(node / "epoch=1.ckpt")
    (node / "last.ckpt").symlink_to("epoch=1.ckpt")
    node.sync()
    with open(write(node / "epoch=2.ckpt"), "ab"):
        (node / "last.ckpt").unlink()
        (node / "last.ckpt").symlink_to("epoch=2.ckpt")
        assert set(node.sync()) == {"epoch=2.ckpt", "last.ckpt"}
        assert node.stored()["last.ckpt"] == "epoch=1.ckpt"
    assert node.sync() == {}
    assert node.stored()["last.ckpt"] == "epoch=2.ckpt"


def test_a_pointer_to_nothing_is_stored_in_the_end_but_never_over_a_sound_one(node):
    save_deepspeed(node / "a", 1)
    write(node / "b/latest", "v1.2")
    assert node.stop().is_safe
    (node / "a/latest").write_text("global_step7")
    write(node / "b/latest", "v1.3")
    assert [item.path for item in node.stop().waiting] == ["a/latest"]
    assert node.stored()["a/latest"] == b"global_step1"
    assert node.stored()["b/latest"] == b"v1.3"


def test_a_pointer_waits_for_new_contents_under_an_old_name(node):
    save_deepspeed(node.root, 1)
    save_deepspeed(node.root, 2)
    node.sync()
    with open(node / "global_step1/mp_rank_00_model_states.pt", "ab"):
        save_deepspeed(node.root, 1)
        assert set(node.sync()) == {"global_step1", "latest"}
    assert node.stored()["latest"] == b"global_step2"


def test_a_checkpoint_never_passes_for_stored_while_it_is_tried_again(node, monkeypatch):
    write(node / "t/checkpoint-1/optimizer.pt")
    write(node / "t/checkpoint-1/training_args.bin")
    assert "t/checkpoint-1" in node.sync()
    open_checkpoint, verdicts = Capturer.open_checkpoint, []

    def ask_meanwhile(*arguments):
        verdicts.append(node._daemon.status().is_safe)
        return open_checkpoint(*arguments)

    monkeypatch.setattr(Capturer, "open_checkpoint", ask_meanwhile)
    node.sync()
    assert set(verdicts) == {False}
