"""Finds rows of metrics in what a trainer prints."""

import contextlib
import functools
import re
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from syncd.base.redaction import is_secret_setting
from syncd.console.screen import ESCAPE, LONGEST_LINE
from syncd.errors import SyncdError

AUTO = "auto"

Values = dict[str, int | float | str]

_SECONDS_FOR_A_TEXT, _SECONDS_FOR_A_LINE = 1.0, 0.001
_SECONDS_FOR_A_BAR = 1.0

_NUMBER = r"[-+]?(?:(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,3})?|nan|inf)"
_GROUPED = r"[0-9]{1,3}(?:,[0-9]{3}){1,5}(?![0-9.])"
_IS_A_NUMBER = re.compile(f"{_GROUPED}|{_NUMBER}", re.IGNORECASE).fullmatch
_WRAPPER = r"(?:(?:tensor|np\.[a-z]+[0-9]*|array)\()?"
_COUNTERS = r"(?:global[_ ])?step|iter(?:ation)?|epoch"
_PAIR = re.compile(
    rf"(?<![\w./@-])(?:(?P<counter>{_COUNTERS})(?:: *|=| +)\[? *(?P<count>{_GROUPED}|[0-9]{{1,18}})"
    r"(?![\w.]\w|[a-z])"
    r"|(?P<key>(?:(?:train|val|valid|validation|eval|test) )?[^\W\d][\w./@-]{0,99})(?:=|: ) *"
    rf"{_WRAPPER}(?P<number>{_GROUPED}|{_NUMBER})(?![\w/-]|[.:]\w))",
    re.IGNORECASE,
)
_DICT = re.compile(r"""\{\s*["']""")
_ITEM = re.compile(
    rf"""["'](?P<key>[^"']{{1,100}})["']: *(?:(?P<opens>\{{)|(?P<quote>["']?){_WRAPPER}"""
    rf"(?P<number>{_NUMBER})(?:inity)?(?P=quote)(?=[,)}}]))|\}}",
    re.IGNORECASE,
)
_BAR = re.compile(r"\| *([0-9]{1,18})/[0-9]+ \[")
_AFTER_AN_INNER_BAR = "\x1b[A"
_LINE_END = re.compile(r"(\r+\n?|\n)")
_IS_A_COUNTER = re.compile(rf"(?:.*/)?(?:{_COUNTERS})", re.IGNORECASE).fullmatch


class Row(NamedTuple):
    values: Values
    time: float


class SlowPatternError(SyncdError):
    def __init__(self, pattern: str) -> None:
        super().__init__(
            f"--parse '{pattern}' is too slow, so no more rows are read from the console",
            "avoid a repeat within a repeat, as in (.*)* or (\\w+\\s*)+",
        )


def check_pattern(pattern: str) -> str:
    """Raises `ValueError` with what to give instead."""
    example = r"as in 'step (?P<step>\d+).*loss (?P<loss>\S+)'"
    try:
        if pattern != AUTO and not re.compile(pattern).groupindex.keys() - {"step"}:
            raise ValueError(f"give auto, or name a group for each metric, {example}")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{error}; give a regular expression of Python's, {example}") from None
    return pattern


@dataclass
class Bar:
    """Hugging Face prints no step. But it then draws its progress bar again, which has one."""

    count: int | None = None
    is_cleared: bool = False
    waiting: list[Row] = field(default_factory=list)
    """Each with the bar's count before it, should the bar not come back."""


class Parser:
    """A pattern of the user's can run for ever, so with one it needs its process's main thread.

    `is_in_order` says that bars and rows come in one stream, and so in the order of their printing.
    """

    def __init__(self, patterns: Sequence[str], bar: Bar, *, is_in_order: bool = True) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns if pattern != AUTO]
        self._is_auto = AUTO in patterns
        self._bar, self._is_in_order = bar, is_in_order
        self._matching = ""

    def parse(self, text: str) -> list[Row]:
        """`text` ends where `end_of_lines` says. Raises `SlowPatternError`."""
        rows: list[Row] = []
        parts, now = _LINE_END.split(text), time.time()
        with self._time_limit(_SECONDS_FOR_A_TEXT + _SECONDS_FOR_A_LINE * (len(parts) // 2)):
            for piece, end in zip(parts[::2], parts[1::2], strict=False):
                line = ESCAPE.sub("", piece[:LONGEST_LINE])
                if values := self._match(line):
                    rows.append(Row(values, now))
                elif not self._is_auto or piece.endswith(_AFTER_AN_INNER_BAR):
                    continue
                elif bar := _BAR.search(line):
                    rows += self._note_bar(int(bar[1]))
                elif "\n" in end:
                    rows += self._guess(line, now)
                elif line.isspace():
                    self._bar.is_cleared = True
        return rows

    def overdue(self, unfinished: Sequence[bytes] = (), *, is_last: bool = False) -> list[Row]:
        """The rows that have waited long enough for their bar. Nothing ends one until it moves."""
        bar = self._bar
        if not bar.waiting or not (
            is_last or time.time() - bar.waiting[0].time > _SECONDS_FOR_A_BAR
        ):
            return []
        for text in (line.decode(errors="replace") for line in unfinished):
            if (drawn := _BAR.search(text)) and not text.endswith(_AFTER_AN_INNER_BAR):
                row = bar.waiting[-1]
                bar.waiting[-1] = Row({**row.values, "step": int(drawn[1])}, row.time)
        rows, bar.waiting, bar.is_cleared = bar.waiting, [], False
        return rows

    def _match(self, line: str) -> Values:
        values: Values = {}
        for pattern in self._patterns:
            self._matching = pattern.pattern
            if found := pattern.search(line):
                groups = ((key, (text or "").strip()) for key, text in found.groupdict().items())
                values |= {key: _value(text) for key, text in groups if text}
        return _without_secrets(values) if values.keys() - {"step"} else {}

    def _guess(self, line: str, now: float) -> list[Row]:
        bar, opening = self._bar, _DICT.search(line)
        values = _pairs(line[: opening.start()] if opening else line)
        values = _without_secrets(values | (_items(line, opening.start()) if opening else {}))
        counters = {key for key in values if _IS_A_COUNTER(key)}
        # A line of whole numbers alone, like "seed: 42", is more likely a setting.
        is_row = opening or counters or any(isinstance(v, float) for v in values.values())
        if not (is_row and values.keys() - counters):
            return []
        may_have_a_bar = bar.is_cleared or not self._is_in_order
        if opening and counters <= {"epoch"} and bar.count is not None and may_have_a_bar:
            bar.waiting.append(Row({"step": bar.count, **values}, now))
            return []
        return [Row(values, now)]

    def _note_bar(self, count: int) -> list[Row]:
        bar = self._bar
        rows = [bar.waiting.pop(0)] if bar.is_cleared and bar.waiting else []
        bar.count, bar.is_cleared = count, False
        return [Row({**row.values, "step": count}, row.time) for row in rows]

    @contextlib.contextmanager
    def _time_limit(self, seconds: float) -> Iterator[None]:
        """Of CPU time, so that a busy machine is not taken for a slow pattern."""

        def give_up(*_: object) -> None:
            raise SlowPatternError(self._matching)

        if not self._patterns:
            yield
            return
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def end_of_lines(data: bytes) -> int:
    """Where the last whole line, or state of a bar, ends. A last return may be half of a CRLF."""
    end = len(data.rstrip(b"\r"))
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, end)) + 1


def _pairs(text: str) -> Values:
    return {
        (found["counter"] or "").lower().replace(" ", "_")
        or found["key"].replace(" ", "_"): _value(found["count"] or found["number"])
        for found in _PAIR.finditer(text)
    }


def _items(line: str, start: int) -> Values:
    """The numbers of a dict as Python or JSON prints it, by flat name."""
    values: Values = {}
    folders: list[str] = []
    for item in _ITEM.finditer(line, start):
        if item["opens"]:
            folders.append(item["key"])
        elif item["key"]:
            values["/".join([*folders[:8], item["key"]])] = _value(item["number"])
        elif folders:
            folders.pop()
    return values if "}" in line else {}


def _value(text: str) -> int | float | str:
    if not _IS_A_NUMBER(number := text.rstrip(",;")):
        return text
    number = number.replace(",", "")
    return int(number) if number.lstrip("+-").isdecimal() else float(number)


def _without_secrets(values: Values) -> Values:
    return {key: value for key, value in values.items() if not _is_secret(key)}


_is_secret = functools.lru_cache(maxsize=1024)(is_secret_setting)
