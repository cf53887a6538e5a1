"""The parent process, as its child sees it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from syncd.base.threads import spawn
from syncd.process.wire import HEARTBEAT_SECONDS, decode, encode


class Parent:
    """Takes over standard input and output, and sends heartbeats. Any thread may send."""

    def __init__(self) -> None:
        self.is_gone = threading.Event()
        # Libraries print to descriptor 1, and their workers would keep both pipes open.
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._lock = threading.Lock()
        spawn("heartbeat", self._beat, decode(self._input.readline(), int))

    def messages(self, kind: Any) -> Iterator[Any]:
        """Those of this type, until the pipe closes."""
        yield from filter(None, (decode(line, kind) for line in self._input))
        self.is_gone.set()

    def send(self, message: object) -> None:
        self._write(encode(message))

    def _write(self, line: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # `is_gone` tells
            self._output.write(line)
            self._output.flush()

    def _beat(self, parent: int | None) -> None:
        # The pipe stays open if the parent has forked, as for a data loader's workers.
        while os.getppid() == parent and not self.is_gone.wait(HEARTBEAT_SECONDS / 2):
            self._write(b"\n")
        self.is_gone.set()
