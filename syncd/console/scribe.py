"""The process that writes a transcript from the frames that the relay sends it."""

import codecs
import json
import logging
import os
import select
import sys
from pathlib import Path
from typing import NamedTuple

from syncd.base.linux import lower_priority
from syncd.base.log_output import start_logging
from syncd.base.timing import Deadline
from syncd.console import relay
from syncd.console.masking import Masker
from syncd.console.screen import Screen
from syncd.console.transcript import TextWriter

log = logging.getLogger("syncd.console.scribe")

_TICK_SECONDS = 0.5
_AGE_SECONDS = 15.0
_PENDING_SECONDS = 60.0


class Orders(NamedTuple):
    directory: str
    log_format: str = "text"
    is_one_stream: bool = True

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "syncd.console.scribe", json.dumps(self)]


class Scribe:
    def __init__(self, orders: Orders) -> None:
        self._directory = Path(orders.directory)
        self._text = TextWriter(self._directory)
        self._masker = Masker(os.environ)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._screens = [Screen(), Screen()]
        self._aging, self._showing = Deadline(_AGE_SECONDS), Deadline(_PENDING_SECONDS)
        self._shown: list[str] = []
        self._has_failed = False

    def take(self, stream: int, data: bytes) -> None:
        self._write(self._screens[stream].feed(self._decoders[stream].decode(data)))

    def skip(self, size: int) -> None:
        self.finish()
        self._write([f"[syncd: {size:,} bytes are left out, which came too fast to be kept]"])

    def tick(self) -> None:
        if self._aging.is_over():
            self._aging = Deadline(_AGE_SECONDS)
            self._write([line for screen in self._screens for line in screen.age()])
        if self._showing.is_over():  # a bar can take hours, and a hung trainer never ends its line
            self._showing = Deadline(_PENDING_SECONDS)
            pending = [line for screen in self._screens for line in screen.pending]
            self._write([line for line in pending if line not in self._shown])
            self._shown = pending

    def finish(self) -> bool:
        """Write the unfinished lines too. Tells whether every row was kept."""
        self._write([line for screen in self._screens for line in screen.finish()])
        return True

    def _write(self, lines: list[str]) -> None:
        try:
            if lines:
                self._text.write(self._masker.mask("\n".join(lines)).encode() + b"\n")
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot keep the console in %s: %s", self._directory, error.strerror)
            self._has_failed = True


def _read(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := os.read(0, size - len(data))):
            raise EOFError
        data += more
    return bytes(data)


def main() -> None:
    lower_priority()
    orders = Orders(*json.loads(sys.argv[1]))
    start_logging(orders.log_format)
    scribe = Scribe(orders)
    try:
        while True:
            scribe.tick()
            if not select.select([0], [], [], _TICK_SECONDS)[0]:
                continue
            kind, size = relay.FRAME.unpack(_read(relay.FRAME.size))
            if kind == relay.SYNC:
                relay.write_all(1, relay.WHOLE if scribe.finish() else relay.INCOMPLETE)
            elif kind == relay.GAP:
                scribe.skip(size)
            else:
                scribe.take(kind, _read(size))
    except EOFError:
        scribe.finish()


if __name__ == "__main__":
    main()
