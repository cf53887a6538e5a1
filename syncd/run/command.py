"""The training command's process, and the orphans that it leaves to us."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence

from syncd.errors import UsageError
from syncd.run import subreaper as subreaper
from syncd.run.signals import Signal

_SECONDS_TO_DIE = 0.05


class Command:
    """It stays in our process group, so the terminal and job control treat it as ever."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], streams: Mapping[int, int]
    ) -> None:
        """`streams` has the descriptors that it gets in place of our 1 and 2."""
        self._code: int | None = None
        self._signalled: set[int] = set()
        try:
            self.pid = os.posix_spawnp(
                arguments[0],
                list(arguments),
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, new, old) for old, new in streams.items()],
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except OSError as error:
            remedy = "if it is a script, check its #! line"
            raise UsageError(f"cannot run {arguments[0]}: {error.strerror}", remedy) from None

    def poll(self) -> int | None:
        """Its exit code as a shell gives it, once it has ended."""
        if self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._code = code if code >= 0 else 128 - code
        return self._code

    def pass_on(self, received: Signal) -> None:
        if self.poll() is None:
            with contextlib.suppress(OSError):  # it has made itself another user's
                if not received.is_from_terminal or os.getpgid(self.pid) != os.getpgrp():
                    os.kill(self.pid, received.number)

    def kill(self) -> int:
        """Its exit code. It is not waited for, since a process can be stuck in the kernel."""
        self.pass_on(Signal(signal.SIGKILL, is_from_terminal=False))
        time.sleep(_SECONDS_TO_DIE)
        self.signal_orphans(signal.SIGKILL)
        code = self.poll()
        return 128 + signal.SIGKILL if code is None else code

    def signal_orphans(self, number: int) -> bool:
        """Signal each process that it left behind, once. Tells whether there are any.

        A shell that is terminated leaves the trainer behind, which has yet to hear of it.
        """
        orphans = subreaper.children_in_our_session() - {self.pid}
        for pid in orphans if number == signal.SIGKILL else orphans - self._signalled:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        self._signalled |= orphans
        return bool(orphans)

    def reap_orphans(self, daemon: int | None) -> None:
        while (pid := subreaper.ended_child()) and pid not in (self.pid, daemon):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
