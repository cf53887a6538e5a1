"""A user's patterns in a process of their own, since no thread can be stopped in a match."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence

from msgspec import Struct

from syncd.console.printed import AUTO, Bar, Parser, Row, SlowPatternError
from syncd.errors import SyncdError
from syncd.process import Child, Parent


class _Request(Struct):
    patterns: list[str]
    text: str
    bar: Bar


class _Answer(Struct):
    rows: list[Row]
    bar: Bar
    error: tuple[str, str] | None = None


class ParserProcess:
    """Any thread may parse. The process starts when it is first needed, and ends with us."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [*patterns]
        self._lock = threading.Lock()
        self._child: tuple[Child, Iterator[_Answer]] | None = None
        self._error: tuple[str, str] | None = None

    def parse(self, text: str, bar: Bar) -> tuple[list[Row], Bar]:
        """As `Parser.parse`. Patterns that were too slow once are not tried again."""
        if self._patterns == [AUTO]:
            return Parser(self._patterns, bar).parse(text), bar
        with self._lock:
            if not self._error:
                answer = self._ask(_Request(self._patterns, text, bar))
                self._error = answer.error
            if self._error:
                raise SyncdError(*self._error)
            return answer.rows, answer.bar

    def _ask(self, request: _Request) -> _Answer:
        if not self._child:
            child = Child(__name__, directory=os.getcwd(), environment=os.environ)
            weakref.finalize(self, child.close)
            self._child = child, child.messages(_Answer)
        child, answers = self._child
        child.send(request)
        if answer := next(answers, None):
            return answer
        self._child = None
        raise SyncdError(f"the process that matches --parse {child.close()}")


def main() -> None:
    # A scheduler signals every process of a job, and the last rows are read after that.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    parent = Parent()
    for request in parent.messages(_Request):
        try:
            rows = Parser(request.patterns, request.bar).parse(request.text)
            parent.send(_Answer(rows, request.bar))
        except SlowPatternError as error:
            parent.send(_Answer([], request.bar, (error.problem, error.remedy)))


if __name__ == "__main__":
    main()
