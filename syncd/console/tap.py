"""The relay, as `syncd run` sees it."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Mapping

from syncd.base.threads import spawn
from syncd.base.timing import Backoff
from syncd.console import relay
from syncd.console.scribe import Orders

log = logging.getLogger(__name__)

_RESTARTS = Backoff(0.05, 2)


class Tap:
    """Stands between one command and our stdout and stderr. Raises `OSError` if it cannot.

    Standard input and the controlling terminal stay the command's own, and with them Ctrl-C,
    Ctrl-Z and the rest of job control.
    """

    def __init__(self, orders: Orders, environment: Mapping[str, str]) -> None:
        self.is_forwarded = threading.Event()
        """After `finish`: all that the command printed has reached its destination."""
        self.is_recorded = threading.Event()
        """After `finish`: the transcript has all that it is going to get."""
        self.is_whole = False
        """With `is_recorded`: it lacks no row."""
        # One channel keeps the order of the two streams, if they lead to the same place.
        is_shared = os.path.sameopenfile(1, 2)
        channels = {stream: _channel(stream) for stream in ((1,) if is_shared else (1, 2))}
        self.streams = {1: channels[1][1], 2: channels[1 if is_shared else 2][1]}
        """The descriptors that the command is to get as its 1 and 2."""
        self._routes = {ours: stream for stream, (ours, _) in channels.items()}
        self._orders, self._environment = orders._replace(is_one_stream=is_shared), environment
        self._is_finishing = False
        spawn("relay", self._keep, self._start())

    def release(self) -> None:
        """Call it once the command has its streams."""
        for descriptor in set(self.streams.values()):
            os.close(descriptor)

    def finish(self) -> None:
        """The command has ended. What it left behind may print on."""
        self._is_finishing = True
        with contextlib.suppress(OSError):  # the relay has noticed by itself
            self._control.send(b".")

    def _start(self) -> subprocess.Popen[bytes]:
        self._control, theirs = socket.socketpair()
        plan = json.dumps([[*self._routes.items()], theirs.fileno(), os.getpgrp()])
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-IS", relay.__file__, plan, *self._orders.command()],
                stdin=subprocess.DEVNULL,
                env=self._environment,
                pass_fds=[*self._routes, theirs.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C and Ctrl-Z
            )

    def _keep(self, process: subprocess.Popen[bytes]) -> None:
        """We hold the channels open too, so the command does not notice a relay's death."""
        deaths = 0
        while not (verdict := self._listen()) and not self.is_forwarded.is_set():
            deaths += 1
            log.warning("the relay of the command's output has died; starting it again")
            process.wait()
            time.sleep(_RESTARTS.pause(deaths))
            with contextlib.suppress(OSError):  # the next round tries again
                process = self._start()
            if self._is_finishing:
                self.finish()
        self.is_whole = verdict == relay.WHOLE and not deaths
        self.is_recorded.set()
        for descriptor in self._routes:
            os.close(descriptor)
        process.wait()

    def _listen(self) -> bytes:
        with self._control as control, contextlib.suppress(OSError):
            while (news := control.recv(1)) == relay.FORWARDED:
                self.is_forwarded.set()
            return news
        return b""


def _channel(stream: int) -> tuple[int, int]:
    """Our end and the command's: a pseudo-terminal for a terminal, and else a pipe."""
    if not os.isatty(stream):
        ours, theirs = os.pipe()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # the user's allowance is used up
                fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, relay.PIPE_BYTES)
        return ours, theirs
    ours, theirs = os.openpty()
    with contextlib.suppress(termios.error):
        modes = termios.tcgetattr(stream)
        modes[1] &= ~termios.OPOST  # or both terminals would add a return to each line
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
    relay.copy_size(stream, ours)
    return ours, theirs
