"""Every call that the replay makes into syncd."""

import contextlib
import errno
import os
import shutil
from unittest import mock

from syncd import Daemon, Store, restore
from syncd.capture.checkpoints.endings import Ending
from syncd.config.settings import Settings
from syncd.run.preparation import Preparation
from syncd.store import Writer
from tests.support.command import picture

_LARGE_BYTES = 8192
_NEVER_SETTLES = 3600
_TIMEOUT_SECONDS = 60


class Node:
    """The daemon of `syncd run` beside a trainer. It makes a pass only when it is told to."""

    def __init__(self, root, home):
        self._root, self._home = root, home
        self._store, self._state = home / "own/store", home / "own/state"
        self._store.parent.mkdir(parents=True)
        self._daemon = None
        self._gifts = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.vanish()

    def make_pass(self, *, has_settled=True):
        """Without `has_settled`, the trainer's last operation was a moment ago."""
        daemon = self._started()
        if has_settled:
            daemon.flush(_TIMEOUT_SECONDS)
            return
        # A flush waits for things to settle, and a pass of the interval does not.
        with (
            mock.patch.object(daemon._capturer.settling, "seconds", _NEVER_SETTLES),
            mock.patch("syncd.snapshotter.task.Task.is_worth_a_wait", _is_untried),
            mock.patch("syncd.snapshotter.deletions.Deletions.settled_at", return_value=0),
        ):
            daemon.flush(_TIMEOUT_SECONDS)

    def trainer_died(self):
        """It died a moment after its last operation, which had so not settled. The last pass."""
        daemon, self._daemon = self._started(), None
        last_ns = max(path.lstat().st_ctime_ns for path in (self._root, *self._root.rglob("*")))
        daemon.note_ending(Ending.now("died", last_ns))
        daemon.stop(crashed=True)

    def trainer_ended_well(self):
        daemon, self._daemon = self._started(), None
        daemon.flush(_TIMEOUT_SECONDS, final=True)
        daemon.stop()

    def vanish(self):
        """End with no last pass. The next pass starts a daemon on the same state."""
        if daemon := self._daemon:
            self._daemon = None
            daemon.close()

    @contextlib.contextmanager
    def large_files_stuck(self):
        """No upload of a large file gets through. Small ones and commits do."""
        upload = Writer.upload

        def upload_if_small(writer, source, **options):
            if source.size >= _LARGE_BYTES:
                raise OSError(errno.EIO, "stuck")  # a flush would wait for an upload that hangs
            return upload(writer, source, **options)

        with mock.patch.object(Writer, "upload", upload_if_small):
            yield

    @contextlib.contextmanager
    def undone_after(self):
        """The store and the state are put back as they were before the block."""
        self.vanish()
        own, kept = self._store.parent, self._home / "kept"
        shutil.copytree(own, kept, copy_function=shutil.copyfile)
        try:
            yield
        finally:
            self.vanish()
            shutil.rmtree(own)
            kept.rename(own)

    def newest_snapshot(self):
        """As a picture."""
        restore(self._store, target := self._home / "snapshot")
        return picture(target)

    def what_a_new_node_gets(self):
        """The picture of its root, and SYNCD_RESUME_FROM relative to that."""
        if (key := self._stored_version()) not in self._gifts:
            self._gifts[key] = self._prepare_a_new_node()
        return self._gifts[key]

    def _stored_version(self):
        """Equal for two stores that give a new node the same."""
        with Store(self._store) as store:
            if not store.experiment() or not store.snapshots():
                return None
            head = store.snapshot()
            files = [
                (path, [e.hash for e in entry.content.extents], entry.mtime_ns)
                if hasattr(entry, "content")
                else (path, getattr(entry, "target", None))
                for path, entry in head.walk()
            ]
            return repr((files, [sorted(trial.checkpoints) for trial in head.trials().values()]))

    def _prepare_a_new_node(self):
        home = self._home / "new"
        (root := home / "root").mkdir(parents=True)
        if self._store.exists():  # a copy, since the new node takes the job over
            shutil.copytree(self._store, home / "store", copy_function=os.link)
        settings = Settings.of(root, _options(home / "store", home / "state"))
        try:
            point = Preparation(settings, ["train"]).first().resume_from
            return picture(root), point.target if point else ""
        finally:
            shutil.rmtree(home)

    def _started(self):
        if not self._daemon:
            options = _options(self._store, self._state)
            self._daemon = Daemon(self._root, once=True, settle=0, **options)
            self._daemon.start()
        return self._daemon


def _options(store, state):
    return {"to": store, "state": state, "single_run": True}


def _is_untried(task, _settle):
    return task.first_tried is None
