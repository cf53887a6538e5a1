"""A child process, as its parent sees it."""

import contextlib
import os
import queue
import selectors
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import IO, Any

from syncd.base.threads import spawn
from syncd.base.timing import Timings
from syncd.process.wire import HEARTBEAT_SECONDS, decode, encode


class Child:
    """Runs `python -m module`, which makes a `Parent`. Any thread may send and kill."""

    def __init__(
        self,
        module: str,
        *,
        directory: str | os.PathLike[str],
        environment: Mapping[str, str],
        stderr: IO[bytes] | None = None,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=directory if os.path.isdir(directory) else None,
            env=environment,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        self.pid = self._process.pid
        self._is_hung = False
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(encode(os.getpid()))
        spawn("to-child", self._write, self._process.stdin)

    def send(self, message: object) -> None:
        """Never blocks."""
        self._outbox.put(encode(message))

    def messages(self, kind: Any, patience: int = Timings.missed_heartbeats) -> Iterator[Any]:
        """Those of this type, until the process ends or misses `patience` heartbeats in a row."""
        assert self._process.stdout
        missed, unread = 0, bytearray()
        with self._process.stdout as pipe, selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while missed < patience:
                if not selector.select(HEARTBEAT_SECONDS):
                    missed += 1
                    continue
                if not (data := os.read(pipe.fileno(), 1 << 16)):
                    return
                missed = 0
                unread += data
                if b"\n" in data:
                    *lines, unread = unread.split(b"\n")
                    yield from filter(None, (decode(line, kind) for line in lines))
        self._is_hung = True

    def kill(self) -> None:
        """End the process and its own children, without waiting."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):  # it has just ended
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> str:
        """Kill the process, wait for it, and tell how it ended."""
        self.kill()
        code = self._process.wait()
        self._outbox.put(b"")
        if self._is_hung:
            return "stopped answering"
        return f"was killed by signal {-code}" if code < 0 else f"ended with the code {code}"

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the reading side notices a death
            while line := self._outbox.get():
                pipe.write(line)
                pipe.flush()
