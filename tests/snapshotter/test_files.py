import io
import json
import mmap
import os
import socket
import struct
import zipfile

import pytest

from syncd.base import linux
from syncd.capture.events import Events
from syncd.store import Writer
from tests.support.command import picture
from tests.support.node import append, write
from tests.support.waiting import wait_for


def test_modes_times_links_and_empty_directories_come_back(node):
    write(node / "a/script.sh").chmod(0o751)
    (node / "a/empty").mkdir(mode=0o700)
    (node / "a/link").symlink_to("script.sh")
    (node / "dangling").symlink_to("/no/such/place")
    assert node.sync() == {}
    assert node.stored(metadata=True) == picture(node.root, metadata=True)


def test_every_name_that_linux_allows_comes_back(node):
    names = ["new\nline", "\udcff\udcfe", "back\\slash", "?versionId=1", " ", "-", "\xe9",
             "e\u0301", "...", "*[x]", "%2F", "\x1b[31m", "a" * 255, "dot.", "::"]  # fmt: skip
    for name in names:
        write(node / name / name, os.fsencode(name))
        (node / name / "link").symlink_to(name)
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


def test_an_unchanged_root_makes_no_snapshot_even_with_its_state_lost(node):
    write(node / "a/b.txt")
    append(node / "a/metrics.jsonl", '{"step": 1}\n')
    node.sync()
    node.sync()
    node.kill(lose_state=True)
    assert node.sync() == {}
    assert node.snapshots() == [1]


def test_an_empty_root_makes_no_snapshot(node):
    assert node.sync() == {}
    assert node.snapshots() == []


def test_a_file_open_for_writing_keeps_its_stored_version(node):
    write(node / "last.ckpt", "old")
    node.sync()
    with open(node / "last.ckpt", "wb", buffering=0) as stalled:
        stalled.write(b"ha")
        assert node.sync() == {"last.ckpt": "is open for writing"}
        assert node.stored() == {"last.ckpt": b"old"}
        stalled.write(b"lf")
    assert node.sync() == {}
    assert node.stored() == {"last.ckpt": b"half"}


def test_a_mapping_counts_as_a_writer_after_its_descriptor_is_closed(node):
    write(node / "array.npy", "0000")
    with open(node / "array.npy", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        assert node.sync() == {"array.npy": "is open for writing"}
    assert node.sync() == {}


def test_without_leases_proc_still_shows_a_writer(node, monkeypatch):
    monkeypatch.setattr(linux, "has_writer", lambda _: None)
    write(node / "closed.bin")
    with open(node / "open.bin", "wb"):
        assert node.sync() == {"open.bin": "is open for writing"}
    assert node.status.rests_on_settle_time
    assert node.stored() == {"closed.bin": b"x"}


def test_on_a_network_filesystem_files_settle_and_go_through_the_spool(make_node, monkeypatch):
    monkeypatch.setattr(linux, "network_filesystem", lambda _: "nfs4")
    node = make_node(settle=0.1)
    write(node / "t/step_1/a.bin", "a")
    write(node / "t/step_1/b.bin", "b")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)
    assert node.status.rests_on_settle_time
    assert list((node.state / "spool").iterdir()) == []


def _zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", b"PK\x05\x06" + bytes(range(256)) * 4)
    return buffer.getvalue()


def _safetensors():
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 400]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(400)


@pytest.mark.parametrize("kept", [5, 20, 300, -1])
@pytest.mark.parametrize(
    ("name", "data"),
    [("model.pt", _zip()), ("model.safetensors", _safetensors())],
    ids=["zip", "st"],
)
def test_a_file_that_its_writer_left_cut_short_is_never_stored(node, name, data, kept):
    write(node / name, data[:kept])
    assert node.sync() == {name: "is cut short"}
    write(node / name, data)
    assert node.sync() == {}
    assert node.stored(1) == {name: data}


@pytest.mark.parametrize("name", ["state.json", "metrics.json"])
@pytest.mark.parametrize("broken", ['{"a": ', "", '{\n  "a": 1,\n'])
def test_broken_json_never_replaces_good_json(node, name, broken):
    write(node / name, '{"a": 1}')
    node.sync()
    write(node / name, broken)
    assert list(node.sync()) == [name]
    assert node.stored() == {name: b'{"a": 1}'}


def test_json_lines_and_files_that_never_were_json_are_not_held_up(node):
    write(node / "events.json", '{"a": 1}\n')
    write(node / "odd.json", "// no JSON")
    node.sync()
    append(node / "events.json", '{"a": 2}\n')
    append(node / "odd.json", " at all")
    assert node.sync() == {}
    assert node.stored() == picture(node.root)


@pytest.fixture
def during_upload(monkeypatch):
    """Have something happen once, after a file is opened and before it is read."""

    def arrange(action, times=1):
        upload, left = Writer.upload, [times]

        def disturbed(self, source, **how):
            if left[0]:
                left[0] -= 1
                action()
            return upload(self, source, **how)

        monkeypatch.setattr(Writer, "upload", disturbed)

    return arrange


@pytest.mark.parametrize("fate", ["unlink", "rename"])
def test_a_file_that_loses_its_name_during_the_upload_is_still_stored(node, during_upload, fate):
    path = write(node / "epoch=1.ckpt", "weights")
    during_upload(path.unlink if fate == "unlink" else lambda: path.rename(node / "x.tmp"))
    assert node.sync() == {}
    assert node.stored() == {"epoch=1.ckpt": b"weights"}


def test_a_rewrite_that_hides_behind_the_old_mtime_is_noticed(node, during_upload):
    path = write(node / "data.bin", "old")
    before = path.stat().st_mtime_ns

    def rewrite():
        path.write_text("new")
        os.utime(path, ns=(before, before))

    during_upload(rewrite)
    assert node.sync() == {}
    assert node.stored() == {"data.bin": b"new"}
    assert node.snapshots() == [1]


def test_a_file_overwritten_faster_than_it_uploads_goes_through_the_spool(node, during_upload):
    versions = iter(range(1, 1000))
    write(node / "last.ckpt", "0" * 10)
    during_upload(lambda: write(node / "last.ckpt", str(next(versions)) * 10), times=100)
    assert node.sync() == {}
    assert node.stored() == {"last.ckpt": b"1" * 10}


def test_with_no_room_in_the_spool_such_a_file_is_reported(make_node, during_upload):
    node = make_node(spool_limit=5)
    write(node / "last.ckpt", "0" * 10)
    during_upload(lambda: write(node / "last.ckpt", "1" * 10), times=10**6)
    assert node.sync() == {"last.ckpt": "changed while it was being read"}
    assert node.stored() == {}


def test_what_is_left_out_by_default(node, monkeypatch):
    left_out = [".env", "a/.netrc", "a/id_rsa", "a/tls.pem", ".git/HEAD", "a/x.tmp",
                "env/pyvenv.cfg", "5.orbax-checkpoint-tmp-1/x", "tmp-checkpoint-5/x"]  # fmt: skip
    for path in [*left_out, "a/kept.txt"]:
        write(node / path)
    os.mkfifo(node / "pipe")
    monkeypatch.chdir(node.root)  # the path of a socket has to be short
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert node.sync() == {}
    assert node.stored() == {"a": None, "a/kept.txt": b"x"}


def test_the_ignore_file_and_the_options_adjust_that(make_node):
    node = make_node(include=[".git", "keep.bin"], exclude=["*.bin"])
    for path in [".git/HEAD", "a.bin", "keep.bin", "data/x", "x.tmp"]:
        write(node / path)
    write(node / ".syncdignore", "data/\n!x.tmp\n")
    node.sync()
    assert set(node.stored_files()) == {".syncdignore", ".git/HEAD", "keep.bin", "x.tmp"}
    write(node / ".syncdignore", "")
    node.sync()
    assert {"data/x", "x.tmp"} <= set(node.stored_files())  # to exclude is not to delete


def test_a_store_and_a_state_inside_the_root_are_left_out(node):
    node.store, node.state = node / "store", node / "state"
    write(node / "a.txt")
    node.sync()
    node.sync()
    assert node.stored() == {"a.txt": b"x"}
    assert node.snapshots() == [1]


def test_a_link_to_a_directory_is_not_followed(node, tmp_path):
    write(tmp_path / "outside/secret.txt")
    (node / "link").symlink_to(tmp_path / "outside")
    node.sync()
    assert node.stored() == {"link": str(tmp_path / "outside")}


def test_the_daemon_writes_nothing_in_the_root(node):
    write(node / "t/checkpoint-1/trainer_state.json", "{}")
    append(node / "t/metrics.jsonl", '{"step": 1}\n')
    before = picture(node.root, metadata=True), node.root.stat().st_mtime_ns
    assert node.stop().is_safe
    assert (picture(node.root, metadata=True), node.root.stat().st_mtime_ns) == before


def test_storing_a_file_leaves_its_access_time(node):
    os.utime(file := write(node / "t/notes.txt"), (1, 2))
    assert node.sync() == {}
    assert file.stat().st_atime == 1


def test_a_requested_pass_takes_a_write_whose_event_is_late(make_node, monkeypatch):
    monkeypatch.setattr(Events, "dispatch", lambda *_: None)
    node = make_node(once=False, interval=3600)
    write(node / "t/state.bin", "old")
    node.sync()
    write(node / "t/state.bin", "new")
    node._daemon.request_pass()
    wait_for(lambda: node.stored_files() == {"t/state.bin": b"new"}, timeout=20)
