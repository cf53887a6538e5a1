"""Turns what was written for a terminal into the lines that it would leave there."""

import re

LONGEST_LINE = 10_000

ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]{0,4}[0-~])"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,64}m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TOKEN = re.compile(rf"({ESCAPE.pattern}|\x08+|[\x00-\x08\x0a-\x1f\x7f-\x9f])")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[ -/])?\Z")
_MOVE = re.compile(r"\x1b\[([0-9]{0,4})([ABEFGK])")
_HEIGHT = 100


class Screen:
    """A line is given out once the cursor has left it for good, so a bar leaves its last state."""

    def __init__(self) -> None:
        self._rows = [""]
        self._cursor = 0
        self._is_at_start = True
        self._unfinished = ""
        self._reach = self._recent_reach = 0
        """How far the cursor has been seen to go back up, as it does for several bars."""

    @property
    def pending(self) -> list[str]:
        """The lines that may yet change."""
        return [row.rstrip() for row in self._rows if row.strip()]

    def feed(self, text: str) -> list[str]:
        text, self._unfinished = self._unfinished + text, ""
        if "\x1b" in text:
            if found := _UNFINISHED.search(text, max(0, len(text) - 2100)):
                text, self._unfinished = text[: found.start()], found[0]
            text = _COLOUR.sub("", text)
        if self._cursor == len(self._rows) - 1 and not _CONTROL.search(text):  # the common case
            first, *others = text.split("\n")
            self._write(first)
            if others:
                self._rows += others
                self._cursor, self._is_at_start = len(self._rows) - 1, not others[-1]
        else:
            for number, token in enumerate(_TOKEN.split(text)):
                (self._obey if number % 2 else self._write)(token)
        return self._take(self._cursor - self._reach)

    def age(self) -> list[str]:
        """Call it now and then. Lines are no longer held for bars that have not moved since."""
        self._reach, self._recent_reach = self._recent_reach, 0
        return self._take(self._cursor - self._reach)

    def finish(self) -> list[str]:
        lines = self._take(self._cursor) + self.pending
        self._rows, self._is_at_start = [""], True
        return [_cut(line) for line in lines]

    def _take(self, count: int) -> list[str]:
        lines = self._rows[: max(0, count)]
        del self._rows[: len(lines)]
        self._cursor -= len(lines)
        return lines if max(map(len, lines), default=0) <= LONGEST_LINE else [*map(_cut, lines)]

    def _write(self, text: str) -> None:
        if text:
            before = "" if self._is_at_start else self._rows[self._cursor]
            self._rows[self._cursor] = (before + text)[: LONGEST_LINE + 1]
            self._is_at_start = False

    def _obey(self, code: str) -> None:
        if code == "\n":
            self._move(1)
        elif code == "\r":
            self._is_at_start = True
        elif code[0] == "\b":
            self._rows[self._cursor] = self._rows[self._cursor][: -len(code)]
        elif move := _MOVE.fullmatch(code):
            count, letter = min(int(move[1] or 0), _HEIGHT), move[2]
            if letter == "G":
                self._is_at_start |= count <= 1
            elif letter != "K":
                self._move(max(count, 1) * (-1 if letter in "AF" else 1))
            elif count or self._is_at_start:
                self._rows[self._cursor] = ""

    def _move(self, down: int) -> None:
        self._cursor, self._is_at_start = self._cursor + down, True
        if self._cursor < 0:  # into lines that were given out
            self._rows[:0] = [""] * -self._cursor
            self._cursor = 0
        self._rows += [""] * (self._cursor + 1 - len(self._rows))
        if down < 0:
            del self._rows[self._cursor + _HEIGHT + 1 :]
            self._recent_reach = max(self._recent_reach, len(self._rows) - 1 - self._cursor)
            self._reach = max(self._reach, self._recent_reach)


def _cut(line: str) -> str:
    return line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]} [syncd: line cut]"
