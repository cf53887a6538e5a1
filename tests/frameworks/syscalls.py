"""Turns strace's log into the changes that a process made to files."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.frameworks.trace import is_within

_CALLS = (
    "open|openat|close|write|writev|pwrite64|pwritev|lseek|sendfile|copy_file_range|ftruncate|"
    "mkdir|mkdirat|rename|renameat|renameat2|unlink|unlinkat|rmdir|symlink|symlinkat|link|linkat"
)
# With -xx all strings and paths are in hexadecimal, so none can be mistaken for syntax.
STRACE = ["strace", "-f", "--seccomp-bpf", "-y", "-xx", "-s", "1000000", "-e", "signal=none"]
STRACE += ["-e", "status=successful", "-e", f"trace=/^({_CALLS})$"]

_CALL = re.compile(r"\d+ +(\w+)\((.*)\) += (\d+)(?:<(.*?)>)?")
_DESCRIPTOR = re.compile(r"(\d+)<(.*?)>")  # "(deleted)" comes after it
_PATH = re.compile(r'(?:<([^>]*)>, )?"(.*?)"')


@dataclass(eq=False)
class Opening:
    """A file from its open to its close."""

    path: str
    appends: bool
    data: bytearray = field(default_factory=bytearray)
    offset: int = 0

    def put(self, data, at=None):
        start = self.offset if at is None else at
        self.data += bytes(max(0, start - len(self.data)))
        self.data[start : start + len(data)] = data
        self.offset += len(data) if at is None else 0


def _bytes(text):
    return bytes.fromhex(text.replace("\\x", ""))


def _text(text):
    return os.fsdecode(_bytes(text))


def _moved(path, old, new):
    return new + path.removeprefix(old) if is_within(path, old) else path


class Changes:
    """`events` has (verb, Opening, its length by then) or (verb, path...), with absolute paths."""

    def __init__(self, log, directory):
        self.events = []
        self._directory = directory
        self._open, self._contents = {}, {}
        joined = re.sub(r" <unfinished \.\.\.>\n(?:\d+ +<\.\.\. \w+ resumed>)?", "", log)
        for match in filter(None, map(_CALL.match, joined.splitlines())):
            name, arguments, result, path = match.groups()
            if name in {"open", "openat"}:
                self._opened(arguments, int(result), _text(path))
            elif re.match("mkdir|rename|unlink|rmdir|symlink|link", name):
                self._named(re.sub("at2?$", "", name), arguments)
            else:
                self._used(name, arguments, int(result))

    def _opened(self, flags, number, path):
        if "O_WRONLY" in flags or "O_RDWR" in flags:
            is_new = "O_TRUNC" in flags or path not in self._contents
            opening = self._open[number, path] = Opening(path, appends=not is_new)
            self._contents[path] = opening.data
            self.events.append(("create" if is_new else "append", opening, 0))

    def _named(self, verb, arguments):
        found = [(_text(base), _text(name)) for base, name in _PATH.findall(arguments)]
        paths = [os.path.normpath(os.path.join(b or self._directory, name)) for b, name in found]
        if verb == "symlink":
            paths = [paths[1], found[0][1]]
        elif verb == "unlink":
            self._contents.pop(paths[0], None)
        elif verb == "rename":
            self._contents.pop(paths[1], None)
            self._contents = {_moved(p, *paths): data for p, data in self._contents.items()}
            self._open = {(n, _moved(p, *paths)): file for (n, p), file in self._open.items()}
        self.events.append(("rmdir" if "AT_REMOVEDIR" in arguments else verb, *paths))

    def _used(self, name, arguments, result):
        keys = [(int(number), _text(path)) for number, path in _DESCRIPTOR.findall(arguments)]
        keys = keys[::-1] if name == "copy_file_range" else keys
        if not keys or not (opening := self._open.get(keys[0])):
            return
        last_number = arguments.rpartition(" ")[2]
        if name == "close":
            self.events.append(("close", self._open.pop(keys[0]), 0))
        elif name == "lseek":
            opening.offset = 0 if opening.appends else result
        elif name == "ftruncate":
            if not opening.data and int(last_number):
                self.events.append(("resize", opening, 0))
        elif result:
            if len(keys) == 2:
                source = self._contents.get(keys[1][1]) or Path(keys[1][1]).read_bytes()
                data = source[opening.offset :]
            else:
                data = b"".join(map(_bytes, re.findall('"(.*?)"', arguments)))
            opening.put(data[:result], int(last_number) if name.startswith("pwrite") else None)
            self.events.append(("write", opening, len(opening.data)))
