import pytest
from mlflow.artifacts import download_artifacts, list_artifacts
from mlflow.exceptions import MlflowException
from mlflow.tracking.artifact_utils import _get_root_uri_and_artifact_path

from syncd import Store
from syncd_mlflow.repository import SnapshotRepository
from tests.support.command import syncd
from tests.support.node import write


@pytest.fixture
def store(node, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(node / "notes/a b.txt", "text")
    node.stop()
    return node.store


@pytest.mark.parametrize("path", ["@3/a/step-1", "step-1", "@3/a b/epoch=1.ckpt", "@3/what?/x#1"])
@pytest.mark.parametrize("store", ["s3://bucket", "gs://bucket/a/b", "/store", "/mnt/store"])
def test_a_url_that_mlflow_has_cut_is_put_together(path, store):
    root, last = _get_root_uri_and_artifact_path(url := f"syncd://{path}::{store}")
    assert SnapshotRepository(root)._url(last) == url
    assert SnapshotRepository(f"{url}/")._url("../sub/f") == f"syncd://{path}/sub/f::{store}"


def test_mlflow_lists_and_downloads(store, tmp_path):
    listed = list_artifacts(f"syncd://@1/notes::{store}")
    assert [(file.path, file.file_size) for file in listed] == [("a b.txt", 4)]
    file = download_artifacts(f"syncd://@1/notes/a b.txt::{store}", dst_path=str(tmp_path / "to"))
    assert (tmp_path / "to/a b.txt").read_text() == "text"
    assert file == str(tmp_path / "to/a b.txt")
    with pytest.raises(MlflowException, match="cannot read nothing in snapshot 1"):
        download_artifacts(f"syncd://@1/nothing::{store}")


@pytest.mark.parametrize(
    ("path", "code", "told"), [("nothing", 2, "has no nothing"), ("notes", 1, "cannot reach")]
)
def test_nothing_is_pinned_for_a_registration_that_cannot_begin(store, path, code, told):
    track = ("--track", "mlflow://x?uri=http://127.0.0.1:1", "--name", "model")
    assert told in syncd("register", f"syncd://{path}::{store}", *track, expect=code).stderr
    with Store(store) as opened:
        assert not any(info.pinned for info in opened.snapshots())
