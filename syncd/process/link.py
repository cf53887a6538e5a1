"""One life of a daemon's process, as its supervisor sees it."""

import contextlib
import os
import queue
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO

from syncd.process.wire import HEARTBEAT_SECONDS, Message, decode, encode

# Counted in missed beats and not by the clock, which goes on while a job is suspended.
MOST_MISSED_HEARTBEATS = 60


class Link:
    def __init__(self, directory: str, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "syncd.daemon.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=directory if os.path.isdir(directory) else None,
            env=environment,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        self.pid = self._process.pid
        self._is_hung = False
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        pipe = self._process.stdin
        threading.Thread(target=self._write, args=(pipe,), name="syncd-orders", daemon=True).start()

    def send(self, message: Message) -> None:
        """Never blocks."""
        self._outbox.put(encode(message))

    def messages(self) -> Iterator[Message]:
        """Ends when the process has, or has hung."""
        assert self._process.stdout
        missed, unread = 0, bytearray()
        with self._process.stdout as pipe, selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while missed < MOST_MISSED_HEARTBEATS:
                if not selector.select(HEARTBEAT_SECONDS):
                    missed += 1
                    continue
                if not (data := os.read(pipe.fileno(), 1 << 16)):
                    return
                missed = 0
                unread += data
                if b"\n" in data:
                    *lines, unread = unread.split(b"\n")
                    yield from filter(None, (decode(bytes(line)) for line in lines))
        self._is_hung = True

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):  # it has just ended
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> str:
        """End what is left of it, and tell how it ended."""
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
