"""The suites fail for the mistakes that they are there to find."""

import time
from dataclasses import replace

import pytest
from msgspec import structs

from syncd import testing
from syncd.capture import CheckpointKind, Verdict
from syncd.metrics.readers.csv import CsvReader
from tests.support.memory_tracker import MemoryRun, MemoryTracker

LOG = testing.SampleLog("a.csv", b"step,loss\n1,0.75\n2,0.25\n", "loss", [(1, 0.75), (2, 0.25)])
SAVES = [
    testing.SampleSave(name, [(f"{name}/weights", b"w"), (f"{name}/done", b"{}")])
    for name in ("checkpoint-1", "checkpoint-2")
]


class TakesHalfALine(CsvReader):
    def read(self, file, request):
        return super().read(file, replace(request, closed=True))


class KeepsItsMemoInMemory(CsvReader):
    memo = b""

    def read(self, file, request):
        batch = super().read(file, replace(request, memo=self.memo))
        self.memo = batch.memo
        return replace(batch, memo=b"")


class ReadsTheClock(CsvReader):
    def read(self, file, request):
        batch = super().read(file, request)
        return replace(batch, records=[replace(r, time=time.time_ns()) for r in batch.records])


class TrustsItsInput(CsvReader):
    def read(self, file, request):
        assert file.read().isascii()
        return super().read(file, request)


@pytest.mark.parametrize(
    ("reader", "test"),
    [
        (TakesHalfALine, "test_a_growing_file_gives_the_same_rows"),
        (KeepsItsMemoInMemory, "test_a_growing_file_gives_the_same_rows"),
        (ReadsTheClock, "test_a_second_reading_gives_the_same_rows"),
        (TrustsItsInput, "test_damage_is_skipped_or_refused"),
    ],
)
def test_a_faulty_reader(reader, test):
    check = getattr(testing.ReaderContract(), test)
    check(CsvReader(), LOG)
    with pytest.raises(AssertionError):
        check(reader(), LOG)


def test_a_kind_that_takes_the_first_file_for_the_last(tmp_path):
    class Hasty(CheckpointKind):
        def claims_directory(self, candidate):
            return True

        def judge(self, candidate):
            return Verdict(marker="weights")

    with pytest.raises(AssertionError, match="complete before checkpoint-1/done is written"):
        testing.CheckpointKindContract().test_an_unfinished_save_is_not(Hasty(), SAVES, tmp_path)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda row: structs.replace(row, id=row.id & 0xFFFFFFFF),
        lambda row: structs.replace(row, attempt=1),
        lambda row: structs.replace(row, position=row.step),
        lambda row: structs.replace(row, step=row.position),
    ],
    ids=["short ids", "no attempts", "rows by step", "positions for steps"],
)
def test_a_tracker_that_changes_rows(mistake, monkeypatch):
    class Suite(testing.TrackerContract):
        def curve(self, url, run_id, key):
            return memory.series(key)

    memory, send = MemoryTracker(), MemoryRun.send
    Suite().test_another_node_reads_the_rows_back("memory://", memory, memory, "key")
    memory = MemoryTracker()
    monkeypatch.setattr(MemoryRun, "send", lambda run, rows: send(run, list(map(mistake, rows))))
    with pytest.raises(AssertionError):
        Suite().test_another_node_reads_the_rows_back("memory://", memory, memory, "key")
