import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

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
