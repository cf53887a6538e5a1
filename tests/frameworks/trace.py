"""Reads a trace: what a trainer did in its output directory, one line for each operation.

Operations. A replay stops after each. An open file goes by the path that it was opened with;
if another that is still open goes by that, `#2` is added.

    mkdir PATH, rmdir PATH, unlink PATH, rename PATH NEW, symlink PATH TARGET, close PATH
    create PATH [FORMAT SIZE]   open it empty; it is to get about SIZE bytes of that format
    append PATH [FORMAT SIZE]   the same, but keep what it has
    write PATH N/M              the bytes of that format up to this share of them
    write PATH "TEXT"           this text, in JSON's quotes; $ROOT is the root's absolute path
    resize PATH                 set its length to that of the format's bytes, before they are there

Marks. They say what the operations so far mean, and only the oracle reads them.

    saved N PATH...     save N is finished: these paths, as they are now, even if absent.
                        The first is the one to resume from.
    exported PATH...    the same for what is not meant to be resumed from, such as a final model
    stub PATH           rotation has left this of a save, and leaves it for good
    names PATH SAVE     this pointer, as it is now, names the save whose path is or starts with SAVE
    unmarked PATH...    nothing on the disk tells a part of this first save from all of it
    exit                the trainer ends well
"""

from pathlib import Path
from typing import NamedTuple

TRACES = Path(__file__).with_name("traces")
MARKS = {"saved", "exported", "stub", "names", "unmarked", "exit"}


class Line(NamedTuple):
    number: int
    verb: str
    rest: str

    @property
    def is_mark(self):
        return self.verb in MARKS

    def __str__(self):
        return f"line {self.number} ({f'{self.verb} {self.rest}'.strip()[:100]})"


def trace_names():
    return sorted(path.stem for path in TRACES.glob("*.trace"))


def read_trace(name):
    return parse((TRACES / f"{name}.trace").read_text())


def parse(text):
    return [
        Line(number, *line.partition(" ")[::2])
        for number, line in enumerate(text.splitlines(), 1)
        if line and not line.startswith("#")
    ]


def is_within(path, place):
    return path == place or path.startswith(f"{place}/")
