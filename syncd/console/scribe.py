"""The process that writes a transcript from the frames that the relay sends it."""

import codecs
import contextlib
import json
import logging
import os
import select
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from syncd.base.linux import lower_priority
from syncd.base.log_output import start_logging
from syncd.base.timing import Deadline
from syncd.console import relay
from syncd.console.masking import Masker
from syncd.console.printed import Bar, Parser, Row, SlowPatternError, end_of_lines
from syncd.console.screen import LONGEST_LINE, Screen
from syncd.console.transcript import ROWS, TextWriter

log = logging.getLogger("syncd.console.scribe")

_TICK_SECONDS = 0.5
_AGE_SECONDS = 15.0
_PENDING_SECONDS = 60.0


class Orders(NamedTuple):
    directory: str
    log_format: str = "text"
    keeps_text: bool = True
    patterns: Sequence[str] = ()
    is_one_stream: bool = True

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "syncd.console.scribe", json.dumps(self)]


class TextScribe:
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
        with contextlib.suppress(OSError):
            os.utime(self._directory)  # a sign of life, also from a bar that ends no line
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
        """Write the unfinished lines too. A gap in the text says so itself, and fails nothing."""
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


class RowScribe:
    def __init__(self, orders: Orders) -> None:
        self._path = Path(orders.directory, ROWS)
        self._parser = Parser(orders.patterns, Bar(), is_in_order=orders.is_one_stream)
        self._masker = Masker(os.environ)
        self._unfinished = [b"", b""]
        self._is_parsing = self._is_whole = True

    def take(self, stream: int, data: bytes) -> None:
        data = self._unfinished[stream] + data
        end = end_of_lines(data)
        self._unfinished[stream] = data[end : end + 4 * LONGEST_LINE]
        try:
            if self._is_parsing:
                self._write(self._parser.parse(data[:end].decode(errors="replace")))
        except SlowPatternError as error:
            self._is_parsing = False
            self._fail(str(error))

    def skip(self, size: int) -> None:
        self._unfinished = [b"", b""]
        self._fail("the command prints faster than --parse reads, so rows are lost; print less")

    def tick(self) -> None:
        self._write(self._parser.overdue(self._unfinished))

    def finish(self) -> bool:
        """Tells whether every row was kept."""
        for stream in range(2):
            self.take(stream, b"\n")
        self._write(self._parser.overdue(is_last=True))
        return self._is_whole

    def _write(self, rows: list[Row]) -> None:
        lines = [json.dumps({"time": row.time, "values": self._masked(row)}) for row in rows]
        try:
            if lines:
                with open(self._path, "a") as file:
                    file.write("\n".join(lines) + "\n")
        except OSError as error:
            self._fail(f"cannot keep the printed rows in {self._path}: {error.strerror}")

    def _masked(self, row: Row) -> dict[str, object]:
        return {k: self._masker.mask(v) if isinstance(v, str) else v for k, v in row.values.items()}

    def _fail(self, message: str) -> None:
        if self._is_whole:
            log.error("%s", message)
        self._is_whole = False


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
    scribes: list[TextScribe | RowScribe] = [TextScribe(orders)] if orders.keeps_text else []
    scribes += [RowScribe(orders)] if orders.patterns else []
    with contextlib.suppress(EOFError):
        while True:
            for scribe in scribes:
                scribe.tick()
            if select.select([0], [], [], _TICK_SECONDS)[0]:
                _obey(scribes, *relay.FRAME.unpack(_read(relay.FRAME.size)))
    for scribe in scribes:
        scribe.finish()


def _obey(scribes: Sequence[TextScribe | RowScribe], kind: int, size: int) -> None:
    if kind == relay.SYNC:
        verdicts = [scribe.finish() for scribe in scribes]
        relay.write_all(1, relay.WHOLE if all(verdicts) else relay.INCOMPLETE)
    elif kind == relay.GAP:
        for scribe in scribes:
            scribe.skip(size)
    else:
        data = _read(size)
        for scribe in scribes:
            scribe.take(kind, data)


if __name__ == "__main__":
    main()
