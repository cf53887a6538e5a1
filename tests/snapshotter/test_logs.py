import struct

import pytest

from syncd.store import Writer
from tests.support.command import syncd
from tests.support.node import append, save_huggingface, write


def event(payload):
    return struct.pack("<Q", len(payload)) + b"crc1" + payload + b"crc2"


@pytest.mark.parametrize(
    ("name", "whole", "half"),
    [
        ("metrics.jsonl", b'{"a": 1}\n', b'{"a": 2}'),
        ("result.json", b'{"a": 1}\n', b'{"a":'),
        ("metrics.csv", b"a,b\r\n1,2\r\n", b"3,4"),
        ("samples.csv", b'a,b\n1,"x\ny"\n', b'2,"first line\nsecond line\n'),
        ("sizes.csv", b'a,b\n1,5" disk\n2,x\n', b"3"),
        ("train.log", b"epoch 1\n 10%\r", b" 20"),
        ("events.out.tfevents.1.host", event(b"one\n") + event(b"two"), event(b"three")[:-1]),
    ],
)
def test_an_open_log_is_stored_up_to_its_last_whole_record(node, name, whole, half):
    with open(node / name, "wb", buffering=0) as log:
        log.write(whole + half)
        assert node.sync() == {}
    assert node.stored() == {name: whole}


@pytest.mark.parametrize(
    ("name", "whole", "tail", "counts"),
    [
        ("train.log", b"one\n", b"tw", True),
        ("metrics.jsonl", b"{}\n", b'{"a": 2}', True),
        ("metrics.jsonl", b"{}\n", b'{"a": 2', False),
        ("metrics.csv", b"a,b,c\n", b"1,2,3", True),
        ("metrics.csv", b"a;b;c\n", b"1,5;2", False),
        ("metrics.csv", b"a,b\n", b'1,"x', False),
        ("metrics.csv", b"", b"a,b", True),
        ("events.out.tfevents.1.host", event(b"one"), event(b"two")[:9], False),
    ],
)
def test_the_tail_of_a_closed_log_counts_if_it_is_a_record(make_node, name, whole, tail, counts):
    node = make_node(settle=0.1)
    write(node / name, whole + tail)
    assert node.sync() == {}
    assert node.stored(1) == {name: whole + tail if counts else whole}


def test_a_tail_is_taken_when_its_writer_closes_without_another_byte(node):
    with open(node / "train.log", "wb", buffering=0) as log:
        log.write(b"one\ntwo")
        node.sync()
    node.sync()
    append(node / "train.log", " and more\n")
    node.sync()
    assert [node.stored(n)["train.log"] for n in node.snapshots()] == [
        b"one\n", b"one\ntwo", b"one\ntwo and more\n",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.out", b"\x7fELF\0\0\n\0"),
        ("table.csv", "a,b\r\n1,2\r\n".encode("utf-16")),
        ("result.json", b'{\n  "accuracy": 0.9\n}'),
    ],
)
def test_a_file_that_only_has_a_logs_name_is_stored_whole_or_not_at_all(node, name, data):
    with open(node / name, "wb", buffering=0) as file:
        file.write(data)
        assert node.sync() == {name: "is open for writing"}
    node.sync()
    assert node.stored() == {name: data}


def test_a_rewrite_in_place_is_found_by_content(node):
    rows = [f"{step},0.5\n" for step in range(1000)]
    write(node / "metrics.csv", "".join(rows))
    node.sync()
    rows[500] = "500,0.7\n"
    write(node / "metrics.csv", "".join([*rows, "1000,0.1\n"]))
    node.sync()
    assert node.stored()["metrics.csv"] == (node / "metrics.csv").read_bytes()


def test_a_rewrite_in_progress_waits_and_so_do_the_trials_checkpoints(make_node):
    node = make_node(settle=600)
    write(node / "t/metrics.csv", "step,a\n1,1\n2,2\n")
    node.sync()
    with open(node / "t/metrics.csv", "wb", buffering=0) as log:
        log.write(b"a,b,step\n1,,1\n")
        save_huggingface(node / "t/checkpoint-2")
        status = node._daemon.flush(timeout=1)
        assert "t/metrics.csv is being rewritten" in map(str, status.waiting)
        assert node.stored_files() == {"t/metrics.csv": b"step,a\n1,1\n2,2\n"}
        log.write(b"2,,2\n")
    assert node.sync() == {}
    assert node.stored_files()["t/metrics.csv"] == b"a,b,step\n1,,1\n2,,2\n"
    assert "t/checkpoint-2/optimizer.pt" in node.stored_files()


def test_a_rewritten_log_that_stays_open_is_stored_once_it_has_settled(make_node):
    node = make_node(settle=0.1)
    write(node / "progress.csv", "a\n1\n2\n")
    node.sync()
    with open(node / "progress.csv", "wb", buffering=0) as log:
        log.write(b"a,b\n1,\n")
        assert node.sync() == {}
    assert node.stored() == {"progress.csv": b"a,b\n1,\n"}


def test_a_rewrite_between_the_check_and_the_upload_mixes_nothing(node, monkeypatch):
    old = "".join(f"{step},old\n" for step in range(200_000))
    new = old.replace("old", "new") + "200000,new\n200001,new\n"
    write(node / "metrics.csv", old)
    node.sync()
    append(node / "metrics.csv", "200000,old\n")
    upload = Writer.upload

    def rewrite_first(self, source, **how):
        monkeypatch.undo()
        (node / "metrics.csv").write_text(new)
        return upload(self, source, **how)

    monkeypatch.setattr(Writer, "upload", rewrite_first)
    assert node.sync() == {}
    assert node.snapshots() == [1, 2]
    assert node.stored()["metrics.csv"].decode() == new


def test_no_checkpoint_is_ahead_of_its_log(node, monkeypatch):
    append(node / "t/metrics.jsonl", '{"step": 1}\n')
    node.sync()
    write(node / "t/last.ckpt", "2")
    upload = Writer.upload

    def log_late(self, source, **how):
        monkeypatch.undo()
        append(node / "t/metrics.jsonl", '{"step": 2}\n')  # after the scan saw it unchanged
        return upload(self, source, **how)

    monkeypatch.setattr(Writer, "upload", log_late)
    node.sync()
    assert node.stored_files(2) == {
        "t/last.ckpt": b"2",
        "t/metrics.jsonl": b'{"step": 1}\n{"step": 2}\n',
    }


def test_a_checkpoint_waits_for_its_log_if_a_prune_has_moved_the_logs_bytes(node, monkeypatch):
    append(node / "t/metrics.jsonl", rows := '{"step": 1}\n' * 20_000)
    write(node / "t/last.ckpt", "1")
    write(node / "t/secret.txt")
    node.sync()
    append(node / "t/metrics.jsonl", '{"step": 2}\n')
    write(node / "t/last.ckpt", "2")
    commit = Writer.commit

    def after_a_purge(self, changes):
        monkeypatch.undo()
        syncd("forget", node.store, "t/secret.txt", "--purge")
        return commit(self, changes)

    monkeypatch.setattr(Writer, "commit", after_a_purge)
    assert node.sync() == {}

    snapshots = [node.stored_files(number) for number in node.snapshots()]
    pairs = {(files["t/last.ckpt"], len(files["t/metrics.jsonl"])) for files in snapshots}
    assert pairs == {(b"1", len(rows)), (b"2", len(rows) + 12)}
