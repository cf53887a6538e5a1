"""What syncd's own processes need of a daemon, beyond its public methods."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from syncd.daemon.attempts import Attempts
from syncd.daemon.daemon import Daemon
from syncd.daemon.handover import leaving
from syncd.daemon.quiescence import wait_until_quiet


class HostedDaemon(Daemon):
    """The daemon of `syncd watch`, and of a supervisor's child."""

    @property
    def attempts(self) -> Attempts:
        return self._attempts

    def leaving(self) -> AbstractContextManager[None]:
        """A successor waits for a daemon that is in this block."""
        return leaving(self._components.state_dir)

    def upload_progress(self) -> tuple[int, int]:
        """Bytes done and bytes in all, of what is on its way now."""
        snapshotter = self._snapshots.snapshotter if self._snapshots else None
        return snapshotter.upload_progress() if snapshotter else (0, 0)

    def wait_until_quiet(self, time_is_up: Callable[[], bool]) -> None:
        """Go on syncing until the trainer seems to have ended, which takes 5 s at the least."""
        with self.leaving():
            wait_until_quiet(self._components, time_is_up)
