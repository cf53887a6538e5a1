"""The replay's judge finds each kind of fault, and the traces and their bytes are sound."""

import io
import json
import pickle
import pickletools
import zipfile

import numpy as np
import pytest

from tests.frameworks.formats import content, kind_of
from tests.frameworks.oracle import Oracle
from tests.frameworks.player import Player
from tests.frameworks.trace import parse, read_trace, trace_names
from tests.support.command import picture

TRACE = parse("""\
unmarked step_1 step_1-unfinished
mkdir step_1
create step_1/model.pt torch 2000
write step_1/model.pt 1/2
write step_1/model.pt 2/2
close step_1/model.pt
create step_1/optimizer.pt torch 2000
write step_1/optimizer.pt 1/1
close step_1/optimizer.pt
saved 1 step_1 step_1-unfinished
create latest
write latest "1"
close latest
names latest step_1
create model.pt torch 2000
write model.pt 1/1
close model.pt
exported model.pt
exit
""")


def disks_of(trace, root):
    """The disk and the open files after each operation."""
    with Player(root, keeps_time=False) as player:
        for line in trace:
            if not line.is_mark:
                player.play(line)
                yield picture(root), player.open_paths


@pytest.fixture
def oracle(tmp_path):
    return Oracle(TRACE, tmp_path / "out", tmp_path / "oracle")


def test_each_fault_is_found(oracle, tmp_path):
    *_, (whole, _) = disks_of(TRACE, tmp_path / "out")
    half = whole["step_1/model.pt"][:1000]
    only_the_pointer = {"latest": whole["latest"]}
    assert oracle.faults(whole, "step_1") == oracle.faults({}, "") == []
    for disk, resume_from, fault in [
        ({"step_1": None}, "", "lacks step_1/model.pt"),
        (whole | {"step_1/model.pt": half}, "", "has other bytes in step_1/model.pt"),
        (whole | {"step_1-unfinished": b""}, "", "has also step_1-unfinished"),
        (whole | {"tmp123": half}, "", "tmp123 is half written"),
        (whole | {"latest": b""}, "", "the pointer latest is half written"),
        (only_the_pointer, "", "the pointer latest dangles"),
        ({"last": "step_1"}, "", "the link last dangles"),
        ({}, "step_1", "not a finished save"),
        (whole, "step_1/optimizer.pt", "not a finished save"),
        (whole, "model.pt", "is the export"),
    ]:
        assert fault in "\n".join(oracle.faults(disk, resume_from))


def test_only_the_stop_between_two_closed_files_is_blind(oracle, tmp_path):
    verdicts = [oracle.is_blind(*stop) for stop in disks_of(TRACE, tmp_path / "out")]
    assert [at for at, is_blind in enumerate(verdicts) if is_blind] == [4]


@pytest.mark.parametrize("name", trace_names())
def test_the_disk_that_a_trainer_leaves_has_no_fault(name, tmp_path):
    trace = read_trace(name)
    *_, (disk, _) = disks_of(trace, tmp_path / "out")
    assert sum(line.verb == "saved" for line in trace) >= 3
    assert Oracle(trace, tmp_path / "out", tmp_path / "oracle").faults(disk, "") == []


@pytest.mark.parametrize(
    ("kind", "load"),
    [
        (
            "torch",
            lambda file: list(pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))),
        ),
        ("zip", lambda file: zipfile.ZipFile(file).read("weights")),
        ("npy", np.load),
        ("pickle", pickle.load),
        ("json", json.load),
    ],
)
def test_a_file_loads_whole_and_not_in_half(kind, load):
    data = content(kind, 5000, 1)
    assert kind_of("file.json", data) == kind
    load(io.BytesIO(data))
    with pytest.raises((ValueError, zipfile.BadZipFile, pickle.UnpicklingError)):
        load(io.BytesIO(data[:2500]))
