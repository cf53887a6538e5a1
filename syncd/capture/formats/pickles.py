"""The check of pickles, by a walk over their opcodes that builds no objects."""

import pickletools
import re
from collections.abc import Iterator

from syncd.capture.formats.inspection import CUT_SHORT, UNCHECKED, WHOLE, Contents, Inspection

STARTS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
SUFFIXES = (".pkl", ".pickle", ".dill")
MOST_OPCODES = 1_000_000

_OPCODES = {ord(op.code): (op.name, op.arg.n if op.arg else 0) for op in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# Of the opcodes that take text, protocol 2 and later use only these.
_TEXTS = {"GLOBAL": re.compile(rb"[\w.]+\n[\w.]+\n"), "INT": re.compile(rb"-?\d+\n")}
_LONGEST_TEXT = 512
_LONGEST_FRAME = 1 << 32
_LONGEST_STRING = 1 << 40
_STOP = b"."
_CONVINCING_BITS = 32
_JOBLIB, _JOBLIB_REACH = b"joblib.numpy_pickle", 4096
_OLD_TORCH = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OLD_TORCH_PICKLES = 5


class Walk:
    """A walk over the opcodes from `at` to `end`, which seeks over their arguments."""

    def __init__(self, contents: Contents, at: int, end: int) -> None:
        self.at = at
        self.ran_out = False
        """The bytes ended where the pickle did not."""
        self._contents = contents
        self._end = end
        self._steps_left = MOST_OPCODES

    def opcodes(self, *, skip_frames: bool = False) -> Iterator[tuple[str, int, int]]:
        """The name of each, and the offset and length of its argument, up to the next STOP.

        It ends early at anything that is no opcode.
        """
        while self._steps_left and (opcode := self._next()):
            self._steps_left -= 1
            name, at, length = opcode
            self.at = at + length
            if name == "FRAME":
                frame = self._contents.number(at, length)
                if frame >= _LONGEST_FRAME:
                    return
                # A STOP can only be the last byte of its frame.
                if skip_frames and self._contents.read(self.at + frame - 1, 1) != _STOP:
                    self.at += frame
            yield opcode
            if name == "STOP":
                return

    def _next(self) -> tuple[str, int, int] | None:
        head = self._contents.read(self.at, 9) if self.at < self._end else b""
        if not head:
            self.ran_out = True
            return None
        if head[0] not in _OPCODES:
            return None
        name, length = _OPCODES[head[0]]
        at = self.at + 1
        if length == pickletools.UP_TO_NEWLINE:
            return self._text(name, at)
        if length < 0:
            width = _LENGTH_WIDTHS[length]
            at, length = at + width, int.from_bytes(head[1 : 1 + width], "little")
        return (name, at, length) if length < _LONGEST_STRING else None

    def _text(self, name: str, at: int) -> tuple[str, int, int] | None:
        if name not in _TEXTS:
            return None
        text = self._contents.read(at, _LONGEST_TEXT)
        if found := _TEXTS[name].match(text):
            return name, at, found.end()
        self.ran_out = len(text) < _LONGEST_TEXT and text.count(b"\n") < 2
        return None


def inspect(contents: Contents, at: int = 0, *, is_certain: bool = False) -> Inspection:
    """Checks the pickles that follow each other from `at`. Only a lone one can be proved whole."""
    walk = Walk(contents, at, contents.size)
    is_old_torch = _OLD_TORCH in contents.read(at, 24)
    count = 0
    while True:
        has_ended, is_convincing = _walk_one(contents, walk)
        if not has_ended:
            break
        count += 1
        if is_old_torch:
            if count == _OLD_TORCH_PICKLES:
                return UNCHECKED  # raw storages follow
        elif walk.at == contents.size:
            return WHOLE if count == 1 else UNCHECKED
        elif not contents.read(walk.at, 2).startswith(STARTS):
            return UNCHECKED
    # Raw bytes inside the stream can pass for a long string, so a final STOP has the last word.
    if contents.read(contents.size - 1, 1) == _STOP:
        return UNCHECKED
    if not (is_convincing or is_certain or is_old_torch):
        return UNCHECKED
    return CUT_SHORT if walk.ran_out or _is_at_joblib_array(contents, walk.at) else UNCHECKED


def _walk_one(contents: Contents, walk: Walk) -> tuple[bool, bool]:
    """Whether the next pickle ends, and whether chance could hardly have made what was seen."""
    name, bits, puts = "", 0, 0
    for name, at, length in walk.opcodes(skip_frames=True):
        if bits >= _CONVINCING_BITS or at + length > contents.size:
            continue
        if name in {"FRAME", "GLOBAL"} or (name == "BINUNICODE" and length < 256):
            bits += 32
        elif name == "BINPUT" and contents.number(at, 1) in {puts, puts + 1}:
            bits, puts = bits + 16, puts + 1
    return name == "STOP", bits >= _CONVINCING_BITS


def _is_at_joblib_array(contents: Contents, at: int) -> bool:
    """The walk cannot pass joblib's raw bytes, but such a file too must end with a STOP."""
    start = max(0, at - _JOBLIB_REACH)
    before = contents.read(start, at - start)
    return before.endswith(b"b") and _JOBLIB in before
