import contextlib
import fcntl
import os
import resource
from pathlib import Path
from types import SimpleNamespace

import pytest

from syncd import Daemon, SyncdError
from syncd.base.sqlite import open_database
from syncd.daemon.state import StateLock, locked_since, state_directory
from syncd.errors import UsageError


def test_each_root_has_its_own_state_and_asking_creates_nothing():
    first, second = state_directory(Path("/a/runs")), state_directory(Path("/b/runs"))
    assert first != second
    assert first == state_directory(Path("/a/runs"))
    assert not first.parent.exists()


def test_state_avoids_a_home_on_nfs(monkeypatch):
    home = Path(os.environ["XDG_STATE_HOME"])
    monkeypatch.setattr(
        "syncd.base.linux.network_filesystem", lambda path: path.is_relative_to(home)
    )
    assert not state_directory(Path("/runs")).is_relative_to(home)


def test_a_second_daemon_is_told_who_has_the_state(tmp_path):
    assert locked_since(tmp_path) is None
    lock = StateLock(tmp_path)
    assert locked_since(tmp_path)
    with pytest.raises(UsageError, match=f"pid {os.getpid()}"):
        StateLock(tmp_path)
    lock.release()
    assert locked_since(tmp_path) is None


def test_a_look_at_the_lock_does_not_keep_a_daemon_out(tmp_path, monkeypatch):
    with open(tmp_path / "lock", "wb") as onlooker:
        fcntl.flock(onlooker, fcntl.LOCK_SH)
        monkeypatch.setattr(
            "syncd.daemon.state.time", SimpleNamespace(sleep=lambda _: onlooker.close())
        )
        StateLock(tmp_path).release()
        assert onlooker.closed


def test_a_state_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="give --state"):
        StateLock(tmp_path / "file/state")


def test_a_daemon_changes_no_limit_of_its_process_and_can_be_stopped_twice(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    (tmp_path / "root").mkdir()
    (tmp_path / "root/notes.txt").write_text("x")
    resource.setrlimit(resource.RLIMIT_NOFILE, low := (min(before[0], 1000), before[1]))
    try:
        with Daemon(tmp_path / "root", to=tmp_path / "store") as daemon:
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == low
            assert daemon.stop().snapshot == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert daemon.stop().is_safe


def test_a_state_file_of_a_later_release_is_refused_and_kept(tmp_path):
    open_database(path := tmp_path / "state.db", "CREATE TABLE rows (id)", version=2).close()
    with pytest.raises(SyncdError, match="upgrade syncd"):
        open_database(path, "", version=1)
    with contextlib.closing(open_database(path, "", version=2)) as database:
        assert database.execute("SELECT * FROM rows").fetchall() == []
