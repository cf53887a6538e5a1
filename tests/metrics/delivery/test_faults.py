"""Trackers that fail, and a journal that does."""

import shutil
import threading

import pytest
from msgspec.structs import replace

from syncd.errors import TrackerError
from syncd.metrics import TrackerDeniedError
from syncd.metrics import routing as routing
from syncd.metrics.readers.jsonl import JsonLinesReader
from tests.support.memory_tracker import MemoryRun, MemoryTracker
from tests.support.nodes import keep_lines, write_rows
from tests.support.waiting import wait_for


def wait_for_pending(pipeline, count):
    pipeline.scan()
    wait_for(lambda: (status := pipeline.run_status()) and status.pending == count)


def journal_of(pipeline):
    return pipeline._router.journal


def test_rows_outlive_an_outage_a_rollback_a_restart_and_their_directory(node, memory, log, caplog):
    memory.fail(TrackerError("down"))
    with node(memory) as first:
        points = write_rows(log, range(10))
        wait_for_pending(first, 10)
        keep_lines(log, 5)
        points += write_rows(log, range(5, 7), loss=9)
        wait_for_pending(first, 12)
        wait_for(lambda: len(memory.requests) > 3)
        assert first.problems() == ["the run of a in memory:// lacks 12 rows: down"]
        shutil.rmtree(log.parent)
        first.forget("a")
    assert caplog.text.count("down") == 1

    memory.recover()
    with node(memory) as restarted:
        assert restarted.sync()
        assert restarted.progress > 0
    assert memory.series() == points


def test_a_hung_tracker_holds_up_neither_another_nor_the_end(node, memory, log):
    hung, released = MemoryTracker("hung://"), threading.Event()
    hung.on_request = lambda _: released.wait()
    hung.close = released.wait
    points = write_rows(log, range(3))
    with node(hung, memory, timings={"close": 0.2}) as first:
        first.scan()
        assert not first.drain(lambda: len(first.problems()) == 1 and memory.series() == points)
        assert [run.pending for run in first.status()["a"]] == [3, 0]
    released.set()


def test_a_lost_reply_doubles_nothing(node, memory, log):
    points = write_rows(log, range(3))
    memory.fail(ConnectionResetError("not even one of our errors"), only="reply")
    with node(memory) as first:
        assert first.sync()
    assert memory.series() == points


def test_rows_that_vanish_without_an_error_are_sent_again(node, log):
    memory = MemoryTracker(lag=0.01)
    memory.loses = lambda row: row.step >= 2 and memory.requests.count("send") == 1
    points = write_rows(log, range(5))
    with node(memory, timings={"rows_stalled": 0.05}) as first:
        assert first.sync()
    assert memory.series() == points


def test_nothing_is_sent_while_the_tracker_hides_rows_that_it_has(node, log):
    memory, points = MemoryTracker(lag=0.01), write_rows(log, range(5))
    with node(memory) as first:
        assert first.sync()
    memory.visible, memory.requests = 2, []
    points += write_rows(log, [5])
    with node(memory, name="second") as second:
        second.scan()
        wait_for(lambda: memory.requests.count("read_back") > 4)
        assert "send" not in memory.requests
        memory.visible = 100
        assert second.sync()
    assert memory.series() == points


def test_a_history_that_lags_for_long_doubles_nothing(node, log, monkeypatch):
    memory, inspect = MemoryTracker(lag=0.01), MemoryRun.inspect
    monkeypatch.setattr(
        MemoryRun, "inspect", lambda run: replace(inspect(run), stored=len(run.rows))
    )
    memory.visible, points = 2, write_rows(log, range(5))
    with node(memory, timings={"rows_stalled": 0.01}) as first:
        first.scan()
        wait_for(lambda: memory.requests.count("read_back") > 10)
        assert "lacks 3 rows: it counts 3 more than it shows" in first.problems()[0]
        points += write_rows(log, [5])
        first.scan()
        wait_for(lambda: memory.series() == points)
        memory.visible = 100
        assert first.sync()
    assert memory.series() == points


def test_rows_that_only_a_summary_knows_are_reported_and_not_sent_again(node, log, monkeypatch):
    memory, inspect = MemoryTracker(lag=0.01), MemoryRun.inspect

    def with_summary(run):
        view = inspect(run)
        return replace(view, length=view.length and max(5, view.length), stored=len(run.rows))

    monkeypatch.setattr(MemoryRun, "inspect", with_summary)
    memory.loses, points = lambda row: 2 <= row.position < 5, write_rows(log, range(5))
    with node(memory, timings={"rows_stalled": 0.01}) as first:
        first.scan()
        wait_for(lambda: memory.requests.count("read_back") > 10)
        assert "lacks 3 rows: it counts 3 more than it shows" in first.problems()[0]
        assert memory.requests.count("send") == 1
        memory.loses, memory.run.deleted = lambda _: False, True  # the remedy that it names
        assert first.sync()
    assert memory.series() == points


def test_a_refused_row_is_set_aside_and_offered_again_at_the_next_start(node, memory, log):
    points = write_rows(log, range(5))
    memory.refuses = lambda row: row.step == 2
    with node(memory) as first:
        assert not first.sync()
        status = first.run_status()
        assert (status.delivered, status.pending, status.refused) == (4, 0, 1)
        assert "refused 1 row, last at step 2: too large" in first.problems()[0]
    assert memory.series() == points[:2] + points[3:]

    memory.refuses = lambda _: False
    with node(memory) as restarted:
        assert restarted.sync()
    assert sorted(memory.series()) == points


def test_a_checkpoint_that_cannot_be_noted_blocks_no_row(node, memory, log):
    memory.fail(TrackerError("no artifacts here"), only="note")
    points = write_rows(log, range(3))
    with node(memory) as first:
        first.note_checkpoint("a", "last.ckpt", "syncd://a/last.ckpt::store", None)
        first.scan()
        wait_for(lambda: "no artifacts here" in str(first.problems()))
        points += write_rows(log, [3])
        wait_for(lambda: first.scan() or memory.series() == points)


def test_refused_credentials_end_a_drain(node, memory, log):
    write_rows(log, range(3))
    memory.fail(TrackerDeniedError("wrong key", "give another"))
    with node(memory) as first:
        assert not first.sync()
        assert first.problems()[0].endswith("lacks 3 rows: wrong key; give another")


def test_a_faulty_reader_harms_no_other_trial(node, memory, log, monkeypatch):
    read = JsonLinesReader.read
    monkeypatch.setattr(
        JsonLinesReader, "read", lambda s, f, r: 1 / 0 if r.path == "log.jsonl" else read(s, f, r)
    )
    points = write_rows(log, range(3))
    write_rows(log.parents[1] / "b/log.jsonl", range(3))
    with node(memory) as first:
        assert not first.sync()
        assert "ZeroDivisionError" in first.problems()[0]
    assert memory.series() == points


def test_a_journal_damaged_between_starts_is_rebuilt(node, memory, log):
    points = write_rows(log, range(3))
    with node(memory) as first:
        assert first.sync()
    journal_of(first).path.write_bytes(b"not a database" * 100)
    points += write_rows(log, [3])
    with node(memory) as restarted:
        assert restarted.sync()
    assert memory.series() == points


def test_a_journal_damaged_while_in_use_is_rebuilt(node, memory, log, caplog):
    memory.fail(TrackerError("down"))
    points = write_rows(log, range(3))
    with node(memory) as first:
        wait_for_pending(first, 3)
        with journal_of(first).transaction() as database:
            database.execute("UPDATE rows SET entry = 'garbage'")
        memory.recover()
        assert first.sync()
    assert memory.series() == points
    assert "will be rebuilt" in caplog.text


def test_a_full_disk_is_reported_and_survived(node, memory, log):
    points = write_rows(log, range(3))
    with node(memory) as first:
        assert first.sync()
        with journal_of(first).transaction() as database:
            database.execute("PRAGMA max_page_count = 1")
        points += write_rows(log, range(3, 300))
        first.scan()
        wait_for(lambda: "disk is full" in str(first.problems()))
        with journal_of(first).transaction() as database:
            database.execute("PRAGMA max_page_count = 1000000")
        assert first.sync()
        assert first.problems() == []
    assert memory.series() == points


def test_a_long_outage_stops_the_journal_from_growing(node, memory, log, monkeypatch):
    monkeypatch.setattr(routing, "STOP_READING_ABOVE", 400_000)
    monkeypatch.setattr(routing, "PRUNE_ABOVE", 0)
    memory.fail(TrackerError("down"))
    points = write_rows(log, range(500), note="x" * 900)
    with node(memory) as first:
        wait_for_pending(first, 500)
        points += write_rows(log, [500])
        first.scan()
        wait_for(lambda: "wait in their logs" in str(first.problems()))
        memory.recover()
        assert first.sync()
    assert memory.series() == points


@pytest.mark.parametrize("pruned", [False, True])
def test_a_successor_gets_every_row(node, memory, log, monkeypatch, pruned):
    if pruned:
        monkeypatch.setattr(routing, "PRUNE_ABOVE", 0)
    with node(memory) as first:
        points = write_rows(log, range(6))
        assert first.sync()
        keep_lines(log, 4)
        points += write_rows(log, range(4, 8), loss=9)
        assert first.sync()
        memory.run.deleted = True
        assert first.sync()
    # Only the journal had the rows that were rolled back.
    assert memory.series() == (points[:4] + points[6:] if pruned else points)
