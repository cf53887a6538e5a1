"""Small new files share an upload. Nothing may differ from a task for each, but the time."""

import io
import zipfile

import pytest

from syncd.capture.capturer import Capturer
from syncd.errors import SyncdError
from syncd.store import Writer
from tests.support.command import picture
from tests.support.node import write


@pytest.fixture
def bundles(monkeypatch):
    """The files that each bundle read. A test may set `meanwhile`, which runs after the read."""

    class Bundles(list):
        meanwhile = staticmethod(lambda: None)

    seen, read = Bundles(), Capturer.read_bundle

    def read_bundle(self, item):
        seen.append(found := read(self, item))
        seen.meanwhile()
        return found

    monkeypatch.setattr(Capturer, "read_bundle", read_bundle)
    return seen


@pytest.fixture
def samples(node):
    return [write(node / f"samples/{n % 3}/{n}.txt", f"sample {n}") for n in range(30)]


def test_bundled_files_come_back_and_are_known_after_a_restart(node, samples, bundles):
    samples[0].chmod(0o751)
    assert node.sync() == {}
    assert [len(bundle) for bundle in bundles] == [30]
    assert node.stored(metadata=True) == picture(node.root, metadata=True)
    node.kill()
    assert node.sync() == {}
    assert (len(bundles), node.snapshots()) == (1, [1])
    samples[1].unlink()
    write(samples[2], "changed")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_a_file_in_flight_waits_alone(node, samples, bundles):
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        archive.writestr("member", "x" * 100)
    write(node / "samples/cut.zip", whole.getvalue()[:-30])
    with samples[7].open("a"):
        waiting = node.sync()
    assert waiting.keys() == {"samples/cut.zip", "samples/1/7.txt"}
    assert waiting["samples/1/7.txt"] == "is open for writing"
    assert len(bundles[0]) == len(node.stored_files()) == 29


def test_what_changes_during_the_upload_is_followed(node, samples, bundles):
    def meanwhile():
        samples[3].unlink(missing_ok=True)
        write(samples[4], "changed")
        node._daemon._scanner.scan(full=True)

    bundles.meanwhile = meanwhile
    node.sync()
    assert node.sync() == {}
    assert len(bundles[0]) == 30
    assert node.stored() == picture(node.root)


def test_a_bundle_that_fails_leaves_each_file_waiting(make_node, monkeypatch, bundles):
    node = make_node()
    paths = {f"{n}.txt" for n in range(30)}
    for path in paths:
        write(node / path, path)

    def fail(*_, **__):
        raise SyncdError("the store is down", "wait")

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "upload", fail)
        assert node.sync(timeout=1).keys() == paths
    assert bundles
    assert node.sync() == {}
    assert node.stored() == picture(node.root)
