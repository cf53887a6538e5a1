"""Signals as events that tell where they came from, so that none reaches the command twice."""

import os
import signal
import sys
import time
from typing import NamedTuple

ENDING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
WARNING = frozenset({signal.SIGUSR1, signal.SIGUSR2})
"""What schedulers send some time before the end."""

# A terminal sends these to its whole foreground group, of which the command is a part.
_OF_A_TERMINAL = frozenset({signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH})
_SI_KERNEL = 0x80


class Signal(NamedTuple):
    number: int
    is_from_terminal: bool


class Signals:
    """Make it before any thread, since threads inherit the blocking that it rests on."""

    def __init__(self) -> None:
        self._numbers = {*ENDING, *WARNING, signal.SIGWINCH, signal.SIGALRM, signal.SIGCHLD}
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # as under nohup
            self._numbers.remove(signal.SIGHUP)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would discard exit codes
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)

    def next(self, timeout: float) -> Signal | None:
        """None after `timeout`, or as soon as a child has ended."""
        if sys.platform == "linux":
            info = signal.sigtimedwait(self._numbers, timeout)
            # Python returns garbage if the time ran out while we were stopped, as by Ctrl-Z.
            if not info or info.si_signo not in self._numbers:
                return None
            number, may_be_typed = info.si_signo, info.si_code == _SI_KERNEL
        else:
            if not signal.sigpending() & self._numbers:
                time.sleep(timeout)
                return None
            number, may_be_typed = signal.sigwait(self._numbers), _is_in_foreground()
        if number == signal.SIGCHLD:
            return None
        return Signal(number, may_be_typed and number in _OF_A_TERMINAL)


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
