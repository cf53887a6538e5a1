import os
import shutil

import pytest

from syncd import Store
from syncd.capture.exclusions import ASIDE
from syncd.run.fingerprint import fingerprints
from syncd.run.preparation import DisplacedError
from tests.run import trainer
from tests.run.node import Node
from tests.support.command import picture
from tests.support.nodes import write_rows


@pytest.fixture
def old(tmp_path):
    return Node(tmp_path, "old")


@pytest.fixture
def new(tmp_path):
    return Node(tmp_path, "new")


def test_what_is_restored_is_not_uploaded_again(old, new, tmp_path):
    trainer.save(old.root, 9, size=300_000)
    trainer.save(old.root, 10, size=300_000)
    old.sync()
    packs = picture(tmp_path / "store/packs")
    assert new.resume_from() == "checkpoint-10"
    new.sync()
    assert picture(new.root) == picture(old.root)
    added = picture(tmp_path / "store/packs").items() - packs.items()
    assert sum(len(data) for _, data in added) < 10_000


def test_stale_files_go_aside_and_newer_ones_stay(old, new):
    for name in ("stale.txt", "newer.txt", "copied.txt", "kind"):
        (old.root / name).write_text("stored")
    write_rows(old.root / "metrics.jsonl", [1, 2])
    old.sync()
    (new.root / "kind").mkdir()
    write_rows(new.root / "metrics.jsonl", [1, 2, 3])
    for name, text in {"stale": "old", "newer": "new", "copied": "stored", "own": "own"}.items():
        (new.root / f"{name}.txt").write_text(text)
    for name in ("stale.txt", "copied.txt", "metrics.jsonl"):
        os.utime(new.root / name, (1, 1))

    new.resume_from()
    assert new.aside() == {"stale.txt", "kind"}
    assert next(new.root.glob(f"{ASIDE}/*/stale.txt")).read_text() == "old"
    new.sync()
    snapshot = Store(new.options["to"]).snapshot()
    stored = {name: snapshot.open(name).read() for name in snapshot.list()}
    assert stored.pop("metrics.jsonl").count(b"\n") == 3
    assert stored == {
        "stale.txt": b"stored", "newer.txt": b"new", "copied.txt": b"stored",
        "own.txt": b"own", "kind": b"stored",
    }  # fmt: skip


def test_a_checkpoint_that_the_trial_went_on_without_goes_aside(old, new):
    write_rows(old.root / "metrics.jsonl", [1])
    trainer.save(old.root, 1)
    old.sync()
    write_rows(old.root / "metrics.jsonl", [2, 3, 4])
    trainer.save(old.root, 4)
    (old.root / "pretrained.pt").write_bytes(b"weights")
    assert new.resume_from() == "checkpoint-1"
    write_rows(new.root / "metrics.jsonl", [2], loss=9)
    new.sync()
    assert old.resume_from() == "checkpoint-1"
    assert old.aside() == {"metrics.jsonl", "checkpoint-4"}


def test_what_a_displaced_node_went_on_to_write_goes_aside_though_it_is_newer(old, new):
    write_rows(old.root / "metrics.jsonl", [1])
    (old.root / "settings.txt").write_text("first")
    old.sync()
    new.resume_from()
    write_rows(new.root / "metrics.jsonl", [2, 3], loss=9)
    trainer.save(new.root, 3)
    (new.root / "last.pt").write_text("of the owner")
    new.sync()
    write_rows(old.root / "metrics.jsonl", [2, 3, 4])
    trainer.save(old.root, 4)
    (old.root / "last.pt").write_text("of the displaced node")
    (old.root / "settings.txt").write_text("edited by the user")
    old.resume_from()
    assert old.aside() == {"metrics.jsonl", "checkpoint-4", "last.pt"}
    assert (old.root / "last.pt").read_text() == "of the owner"


def test_checkpoints_that_are_not_whole_go_aside(old):
    for step in (1, 2, 3):
        trainer.save(old.root, step)
    (old.root / "last.ckpt").write_bytes(b"weights")
    old.sync()
    (old.root / "checkpoint-3/model.bin").unlink()  # no later one is stored, so it is no rotation
    (old.root / "checkpoint-2/model.bin").write_bytes(b"saved again, in part")
    trainer.save(old.root, 4)
    trainer.save(old.root, 5, files=trainer.FILES)
    (old.root / "checkpoint-6").mkdir()
    (old.root / "best").mkdir()
    (old.root / "last.ckpt").write_bytes(b"PK\x03\x04 cut short")
    (old.root / "newest").symlink_to("checkpoint-5")

    assert old.resume_from() == "checkpoint-4"
    assert old.aside() == {"last.ckpt", "newest", *(f"checkpoint-{n}" for n in (2, 3, 5, 6))}
    assert [trainer.load(path) for path in sorted(old.root.glob("checkpoint-*"))] == [1, 2, 3, 4]
    assert (old.root / "last.ckpt").read_bytes() == b"weights"


def test_a_checkpoint_that_is_being_written_is_neither_moved_nor_trusted(new):
    trainer.save(new.root, 1)
    with open(trainer.save(new.root, 2) / "model.bin", "ab"):
        assert new.resume_from() == "checkpoint-1"
    assert not new.aside()


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ([], None),
        (["step=10.ckpt", "step=9.ckpt"], "step=10.ckpt"),
        (["last.pt", "best.pt"], "last.pt"),
        (["ckpt_5.pt", "model.pt"], "ckpt_5.pt"),
        (["model.pt"], "model.pt"),
        (["version_0/step=5.ckpt", "version_1/step=8.ckpt"], "version_1/step=8.ckpt"),
    ],
)
def test_the_checkpoint_to_resume_from(new, saved, expected):
    for when, path in enumerate(new.root / name for name in saved):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"weights")
        os.utime(path, (when, when))
    assert new.resume_from() == expected


def test_only_the_named_trial_and_its_latest_checkpoint_are_restored(tmp_path):
    for name in ("a", "b"):
        node = Node(tmp_path, name, trial=f"array/{name}")
        for step in (1, 2):
            trainer.save(node.root, step)
        (node.root / f"{name}.txt").write_text(name)
        node.sync()
    node = Node(tmp_path, "next", trial="array/a", latest_checkpoint=True)
    assert node.resume_from() == "checkpoint-2"
    assert set(os.listdir(node.root)) == {"a.txt", "checkpoint-2"}
    node.sync()
    snapshot = Store(tmp_path / "store").snapshot()
    assert "checkpoint-1" in snapshot.list("array/a")
    assert [snapshot.trial(f"array/{name}").owners[0].epoch for name in "ab"] == [2, 1]
    assert Node(tmp_path, "c", trial="array/c").preparation().first().number == 1


def test_attempts_are_counted_and_another_command_is_pointed_out(old, new, caplog):
    assert old.preparation().first().number == 1
    trainer.save(old.root, 1)
    old.sync()
    assert new.preparation().first().number == 2
    assert "ANOTHER COMMAND" not in caplog.text
    assert new.preparation("two").first().number == 3
    assert "ANOTHER COMMAND" in caplog.text


def test_a_displaced_job_is_not_started_again(old, new):
    preparation = old.preparation()
    attempt = preparation.first()
    new.preparation().first()
    with pytest.raises(DisplacedError):
        preparation.after(attempt)


def test_a_restart_does_without_the_store(old):
    preparation = old.preparation()
    attempt = preparation.first()
    trainer.save(old.root, 1)
    trainer.save(old.root, 2, files=trainer.FILES)
    shutil.rmtree(old.options["to"])
    assert preparation.after(attempt).resume_from.path == "checkpoint-1"
    assert old.aside() == {"checkpoint-2"}


@pytest.mark.parametrize(
    "secret", ["--api-key {}", "--hf_token={}", "db=postgres://me:{}@host/db", "wandb.api_key={}"]
)
def test_secrets_are_no_part_of_a_fingerprint(secret):
    def of(value, rate):
        return fingerprints(["train", *secret.format(value).split(), "--lr", rate])

    assert of("first", "1") == of("second", "1") != of("first", "2")


@pytest.mark.parametrize(
    ("log", "mode", "steps", "verdict"),
    [
        ("version_0", "a", [21, 22], None),
        ("version_0", "a", [1, 2], True),
        ("version_0", "w", [1, 2], True),
        ("version_0", "w", [21, 22], None),
        ("version_1", "w", [21, 22], None),
        ("version_1", "w", [1, 2], True),
    ],
)
def test_a_trainer_that_starts_over_is_noticed(new, log, mode, steps, verdict):
    write_rows(new.root / "version_0/metrics.jsonl", range(1, 26))
    trainer.save(new.root, 20)
    preparation = new.preparation()
    check = preparation.resume_check(preparation.first().resume_from)
    write_rows(new.root / log / "metrics.jsonl", steps, loss=7, mode=mode)
    assert check._has_started_over() is verdict


@pytest.mark.parametrize(("step", "verdict"), [(10, True), (30, False)])
def test_without_logs_its_next_checkpoint_tells(new, step, verdict):
    trainer.save(new.root, 20)
    preparation = new.preparation()
    check = preparation.resume_check(preparation.first().resume_from)
    trainer.save(new.root, step)
    assert check._has_started_over() is verdict
