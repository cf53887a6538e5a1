import os
import shutil
import threading

import pytest

from syncd import Store
from syncd.capture.exclusions import ASIDE
from syncd.daemon.reporting.builder import ReportBuilder
from syncd.daemon.reporting.client import StatusClient
from syncd.daemon.reporting.report import REPORT_FILE
from syncd.daemon.state import StateLock
from syncd.errors import UsageError
from tests.support.node import append, save_huggingface, write
from tests.support.waiting import wait_for


def look(root):
    return StatusClient(root, None).look()


def reasons(view):
    return [str(item) for trial in view.trials for item in trial.waiting]


def test_a_trial_shows_its_last_snapshot_and_newest_checkpoint(root, start):
    write(root / "b/metrics.jsonl", '{"loss": 1}\n')
    save_huggingface(root / "a/checkpoint-20")
    daemon = start()
    first = daemon.flush().snapshot
    save_huggingface(root / "a/checkpoint-3")
    second = StatusClient(root, None).flush().snapshot

    a, b = wait_for(lambda: (o := look(root)).trials[0].snapshot == second and o.trials)
    assert (a.checkpoint.path, a.checkpoint.step) == ("a/checkpoint-20", 20)
    assert b.snapshot <= first < a.snapshot
    assert b.checkpoint is None
    assert look(root).safe


def test_it_says_why_a_checkpoint_is_not_there(root, start):
    save_huggingface(root / "a/checkpoint-100")
    save_huggingface(root / "a/checkpoint-200")
    (root / "a/checkpoint-200/trainer_state.json").unlink()
    with open(root / "a/last.ckpt", "wb"):
        start()
        assert not StatusClient(root, None).flush().is_safe
        assert sorted(reasons(look(root))) == [
            "a/checkpoint-200 has no trainer_state.json",
            "a/last.ckpt is open for writing",
        ]


CHANGES = {
    "append": lambda root: append(root / "a/metrics.jsonl", '{"step": 2}\n'),
    "new file": lambda root: write(root / "a/deep/notes.txt"),
    "new trial": lambda root: write(root / "b/metrics.jsonl", '{"step": 1}\n'),
    "checkpoint": lambda root: save_huggingface(root / "a/checkpoint-1"),
    "rename": lambda root: (root / "a").rename(root / "c"),
    "not UTF-8": lambda root: write(root / os.fsdecode(b"a/\xff.txt")),
}


def test_a_checkpoint_is_not_safe_until_it_is_stored_which_takes_no_flush(root, start, tmp_path):
    start()
    assert StatusClient(root, None).flush().is_safe

    CHANGES["checkpoint"](root)
    wait_for(lambda: look(root).safe)
    with Store(tmp_path / "store") as store:
        assert store.snapshot().lookup("a/checkpoint-1/trainer_state.json")


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "checkpoint"])
def test_a_change_after_the_last_pass_is_not_safe_until_a_flush(root, start, change):
    daemon = start()
    assert StatusClient(root, None).flush().is_safe
    assert look(root).safe

    CHANGES[change](root)
    assert not look(root).safe
    wait_for(lambda: not daemon.status().is_safe)

    assert StatusClient(root, None).flush().is_safe
    assert daemon.status().is_safe
    assert look(root).safe


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_daemon_stopped_is_not_safe(root, start, change):
    start().stop()
    assert (look(root).daemon.state, look(root).safe) == ("stopped", True)
    assert StatusClient(root, None).flush().is_safe

    CHANGES[change](root)
    assert any("since the daemon ended" in reason for reason in reasons(look(root)))
    assert "not running" in StatusClient(root, None).flush().problems[0]


def test_what_the_daemon_leaves_out_is_no_change(root, start):
    last = start(to=root / "store", state=root / "state", exclude=["*.bak"], trial="job/7").stop()
    write(root / "a/x.bak")
    write(root / ".git/HEAD")
    write(root / ASIDE / "torn.ckpt")
    view = StatusClient(root, root / "state").look()
    assert view.safe
    assert [(trial.name, trial.snapshot) for trial in view.trials] == [("job/7", last.snapshot)]


def test_a_root_that_cannot_be_compared_is_not_safe(root, start):
    start().stop()
    shutil.rmtree(root)
    assert "gone" in look(root).problems[0]


def test_the_report_of_an_earlier_daemon_does_not_speak_for_one_that_is_starting(root, start):
    start().stop()
    state = StatusClient(root, None).state_dir
    wait_for(lambda: not look(root).daemon.is_alive)
    os.utime(state / REPORT_FILE, (1, 1))
    lock = StateLock(state)
    assert (look(root).daemon.state, look(root).safe) == ("starting", False)
    lock.release()


def test_the_daemon_of_another_root_does_not_vouch_for_this_one(root, start, tmp_path):
    start()
    state = StatusClient(root, None).state_dir
    write(tmp_path / "other/model.txt")
    with pytest.raises(UsageError, match="give that root"):
        StatusClient(tmp_path / "other", state).flush()


def test_the_same_root_may_be_seen_at_another_path(root, start, tmp_path):
    start().stop()
    state = StatusClient(root, None).state_dir
    assert StatusClient(root.rename(tmp_path / "mounted"), state).look().safe


def test_a_damaged_report_is_none(root, start):
    start().stop()
    (StatusClient(root, None).state_dir / REPORT_FILE).write_bytes(b'{"pid": \xff')
    assert not look(root).safe


def test_flushes_at_once_are_all_answered_and_leave_no_file(root, start):
    start()
    client, replies = StatusClient(root, None), []
    threads = [threading.Thread(target=lambda: replies.append(client.flush())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [reply.is_safe for reply in replies] == [True] * 4
    assert not list(client.state_dir.glob("flush-*"))


@pytest.mark.slow
def test_an_idle_daemon_beats_but_compiles_nothing(root, start, monkeypatch):
    start(interval=0.2)
    wait_for(lambda: look(root).safe)
    report, compiled, compile_ = (
        StatusClient(root, None).state_dir / REPORT_FILE,
        [],
        ReportBuilder.compile,
    )
    monkeypatch.setattr(ReportBuilder, "compile", lambda self: compiled.append(1) or compile_(self))

    def is_quiet_from_beat_to_beat():
        compiled.clear()
        before = report.stat()
        wait_for(lambda: report.stat().st_mtime > before.st_mtime + 1)
        return not compiled and report.stat().st_ino == before.st_ino

    wait_for(is_quiet_from_beat_to_beat)
