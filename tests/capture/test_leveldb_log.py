"""An offline W&B log is cut between its records."""

import os
import struct
import subprocess
import sys
import zlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from syncd.capture.leveldb_log import end_of_records, is_wandb_log

HEADER, BLOCK = b":W&B\xe1\xbe\0", 32768
TRAINER = """
import wandb
with wandb.init(mode="offline", dir=".") as run:
    for n in range(300):
        run.log({"loss": n, "text": "x" * (90_000 if n % 100 == 50 else n)})
"""


def log_of(lengths):
    """Its bytes, and the end of the header and of each record."""
    data, ends = bytearray(HEADER), [len(HEADER)]
    for length in lengths:
        left, is_first = length, True
        while left or is_first:
            if -len(data) % BLOCK < 7:
                data += bytes(-len(data) % BLOCK)
            part = min(left, BLOCK - len(data) % BLOCK - 7)
            left -= part
            kind = (2 if left else 1) if is_first else (3 if left else 4)
            body = bytes([kind]) + b"x" * part
            data += struct.pack("<IH", zlib.crc32(body), part) + body
            is_first = False
        ends.append(len(data))
    return data, ends


@given(
    lengths=st.lists(st.integers(0, 99) | st.integers(32_740, 32_770) | st.just(99_000), max_size=6)
)
@example(lengths=[BLOCK - 14 - 3, 5])  # padding follows
@example(lengths=[BLOCK - 14 - 7, 5])  # an empty first fragment follows
def test_any_size_is_cut_at_the_last_whole_record_from_any_start(tmp_path, lengths):
    data, ends = log_of(lengths)
    (tmp_path / "log").write_bytes(data)
    edges = [*ends, *range(BLOCK, len(data), BLOCK)]
    with open(tmp_path / "log", "rb") as file:
        for size in {edge + step for edge in edges for step in (-7, -1, 0, 1, 7)}:
            whole = [0, *(end for end in ends if end <= size)]
            assert {end_of_records(file.fileno(), start, size) for start in whole} == {whole[-1]}


@pytest.mark.parametrize("damage", [b"y", bytes(50)])
def test_nothing_after_damage_counts(tmp_path, damage):
    data, ends = log_of([10, 50_000, 10])
    data[BLOCK : BLOCK + len(damage)] = damage
    (tmp_path / "log").write_bytes(data)
    with open(tmp_path / "log", "rb") as file:
        assert end_of_records(file.fileno(), 0, len(data)) == ends[1]


def test_nothing_before_the_start_is_read(tmp_path, monkeypatch):
    data, ends = log_of([99_000, 10])
    (tmp_path / "log").write_bytes(data)
    offsets, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: offsets.append(args[2]) or pread(*args))
    with open(tmp_path / "log", "rb") as file:
        assert end_of_records(file.fileno(), ends[1], len(data)) == ends[2]
    assert offsets == [ends[1]]


def test_other_files_are_not_such_logs():
    assert not any(map(is_wandb_log, (b"", HEADER[:6], b":W&B\xe1\xbe\1", b'{"loss": 1}')))


@pytest.mark.slow
def test_the_log_of_the_real_sdk(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline"}
    subprocess.run([sys.executable, "-c", TRAINER], cwd=tmp_path, env=environment, check=True)
    (path,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    data = path.read_bytes()
    assert is_wandb_log(data[:7])
    with open(path, "rb") as file:
        ends = [0]
        for size in [*range(0, len(data), 1000), len(data)]:
            ends.append(end_of_records(file.fileno(), ends[-1], size))
            assert ends[-1] == end_of_records(file.fileno(), 0, size) <= size
    assert ends[-1] == len(data)
    inside_a_long_record = data.index(b"x" * 1000) + 2 * BLOCK
    assert ends[inside_a_long_record // 1000 + 1] < data.index(b"x" * 1000)


def test_an_open_log_is_stored_up_to_its_last_whole_record(node):
    data, ends = log_of([50, 40_000, 50])
    with open(node / "run-1.wandb", "wb", buffering=0) as log:
        log.write(data[: ends[2] - 10])
        node.sync()
        assert node.stored_files() == {"run-1.wandb": data[: ends[1]]}
        log.write(data[ends[2] - 10 :])
        node.sync()
        assert node.stored_files() == {"run-1.wandb": data}
