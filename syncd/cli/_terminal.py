"""How commands talk: results on stdout, and colours and progress bars only on a terminal."""

import json
import logging
import os
import shutil
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from syncd.base.log_output import is_log_json, printable
from syncd.base.threads import spawn
from syncd.config.units import format_size

log = logging.getLogger(__name__)

Colour = Literal["red", "green", "yellow", "dim"]
Line = tuple[str, Colour | None]

_COLOUR_CODES = {"red": 31, "green": 32, "yellow": 33, "dim": 2}
_PROGRESS_LINE_SECONDS = 10.0
_PROGRESS_BAR_SECONDS = 0.2


def open_closed_streams() -> None:
    """Some launchers close them. The next file that we opened would then get our output."""
    for descriptor, name, mode in ((0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))


def say(line: str = "") -> None:
    sys.stdout.write(printable(line) + "\n")


def print_json(value: object, *, indent: int | None = 2) -> None:
    import msgspec

    # The standard encoder, because it can write the names that are not UTF-8.
    sys.stdout.write(json.dumps(msgspec.to_builtins(value), indent=indent) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: str = "") -> None:
    """Plain columns that are never cut or wrapped. `right` names those to align right."""
    for line in format_table(header, rows, right):
        say(line)


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right: str = ""
) -> list[str]:
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*table, strict=True)]
    pads = [str.rjust if title in right.split() else str.ljust for title in header]
    return [
        "  ".join(
            pad(cell, width + len(cell) - width_of(cell))
            for cell, pad, width in zip(row, pads, widths, strict=True)
        ).rstrip()
        for row in table
    ]


def width_of(text: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def terminal_width() -> int | None:
    """None if the output goes to a file or a pipe, where nothing is to be wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str, width: int | None, indent: str = "", first: str | None = None) -> list[str]:
    """Paths and URLs stay in one piece, so that they can be copied."""
    return textwrap.wrap(
        printable(text),
        width or sys.maxsize,
        initial_indent=indent if first is None else first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def coloured(line: str, colour: Colour | None) -> str:
    """For a line that is printable already. Only a terminal gets colours."""
    is_wanted = os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
    if colour and is_wanted and sys.stdout.isatty():
        return f"\x1b[{_COLOUR_CODES[colour]}m{line}\x1b[0m"
    return line


def fitted(
    top: list[Line], body: list[Line], bottom: list[Line], width: int | None, height: int | None
) -> list[str]:
    """The three parts, coloured, with as much of the body as fits a screen of that `height`."""

    def rows(lines: Sequence[Line]) -> int:
        return sum(max(1, -(-width_of(line) // width)) if width else 1 for line, _ in lines)

    if height and rows(body) > (room := height - rows(top) - rows(bottom) - 2):
        body = body[: max(0, room)]
        while body and rows(body) >= room:
            body.pop()
        body.append(("... more in `syncd status`", "dim"))
    blank: list[Line] = [("", None)]
    lines = [*top, *blank, *body, *(blank if body else ()), *bottom]
    return [coloured(line, colour) for line, colour in lines]


@contextmanager
def showing_progress(verb: str, measure: Callable[[], tuple[int, int]]) -> Iterator[None]:
    """`measure` gives the bytes done and the bytes in all, and is called from another thread."""
    over = threading.Event()
    show = _show_a_bar if sys.stderr.isatty() and not is_log_json() else _log_lines
    thread = spawn("progress", show, verb, measure, over)
    try:
        yield
    finally:
        over.set()
        thread.join()


def _log_lines(verb: str, measure: Callable[[], tuple[int, int]], over: threading.Event) -> None:
    earlier = 0
    while not over.wait(_PROGRESS_LINE_SECONDS):
        done, total = measure()
        if earlier < done < total:
            log.info("%s: %s of %s", verb, format_size(done), format_size(total))
        earlier = done


def _show_a_bar(verb: str, measure: Callable[[], tuple[int, int]], over: threading.Event) -> None:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(verb, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(verb, visible=False)
    with bar:
        while not over.wait(_PROGRESS_BAR_SECONDS):
            done, total = measure()
            bar.update(task, completed=done, total=total, visible=done < total, refresh=True)
