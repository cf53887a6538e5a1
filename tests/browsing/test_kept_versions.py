"""Every way to a checkpoint also leads to one whose snapshots are pruned."""

import json
import shutil

import pytest

from syncd import Daemon, Store, local_path
from syncd.store import Retention, kept
from tests.browsing.helpers import put
from tests.browsing.test_retention import LOSSES, trained  # noqa: F401
from tests.store.helpers import contents, noise
from tests.support.node import append, write

PATH = "t/step=50.pt"


@pytest.fixture
def pruned(trained):  # noqa: F811
    assert Store(trained).prune(now=True).versions == 3
    return trained


def values(cli, url):
    listed = json.loads(cli("checkpoints", url, "--sort=loss", "--json").out)
    return {item["step"]: item["value"] for item in listed}


def test_it_is_listed_ranked_and_read(cli, pruned, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert values(cli, pruned) == {step: LOSSES[step] for step in (40, 50, 60, 70)}
    url = f"syncd://@5/{PATH}::{pruned}"
    assert url in cli("checkpoints", pruned).out
    assert local_path(url).read_bytes() == noise(99, 50)
    assert PATH in cli("ls", url).out
    for command in (["ls"], ["cat", "t/metrics.csv"], ["rollback"]):
        said = cli(command[0], pruned, *command[1:], "--snapshot=5", expect=1)
        assert "only checkpoints are left" in said.err


def test_it_gets_no_value_from_the_logs_of_a_later_attempt(cli, pruned):
    files = {"metrics.csv": "step,loss\n50,7\n55,8\n", "step=55.pt": "x", "step=45.pt": "y"}
    records = {"step=55.pt": ("file", 55), "step=45.pt": ("file", 45)}
    put(Store(pruned).writer("a"), files, checkpoints=records)
    assert values(cli, pruned).items() >= {(50, None), (55, 8)}


def test_a_rollback_goes_back_to_it(cli, pruned):
    cli("rollback", pruned, "--checkpoint", PATH)
    store = Store(pruned)
    store.prune(Retention(keep_checkpoints=0), now=True)
    assert contents(store.snapshot())[PATH] == noise(99, 50)
    assert not store.snapshot().lookup("t/step=70.pt")
    assert store.pins() == []


def test_a_daemon_keeps_the_best_with_all_files_of_its_save(tmp_path):
    root, url = write(tmp_path / "root/notes.txt").parent, tmp_path / "store"
    options = {"settle": 0, "once": True, "keep_best": "loss", "keep_checkpoints": 0}
    with Daemon(root, to=url, **options) as daemon:
        for step, loss in LOSSES.items():
            append(root / "metrics.jsonl", json.dumps({"step": step, "loss": loss}) + "\n")
            for name in ("model", "optim"):
                write(root / f"{name}_step{step}.ckpt", noise(999, f"{name}{step}"))
                (root / f"{name}_step{step - 10}.ckpt").unlink(missing_ok=True)
            assert daemon.flush().is_safe
    assert daemon.stop().warnings == ()
    shutil.rmtree(root)
    (store := Store(url)).prune(now=True)
    (best,) = kept.versions(store.snapshot())
    for name in ("model", "optim"):
        with store.what_is_left(best.last).open(f"{name}_step20.ckpt") as file:
            assert file.read() == noise(999, f"{name}20")
