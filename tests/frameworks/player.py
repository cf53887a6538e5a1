"""Carries a trace's operations out in a directory, with real descriptors."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from fractions import Fraction

from tests.frameworks.formats import content, start_of

_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE


@dataclass
class _OpenFile:
    path: str
    descriptor: int
    offset: int
    planned: bytes


class Player:
    def __init__(self, root, *, called=None, keeps_time=True):
        """With `keeps_time`, each operation gets a later mtime than the one before.

        `called` is what `$ROOT` in a text becomes, if not the root.
        """
        root.mkdir(parents=True, exist_ok=True)
        self.root = root
        self._called = str(called or root)
        self._keeps_time = keeps_time
        self._files = {}
        self._last_tick = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._files:
            os.close(self._files.popitem()[1].descriptor)

    @property
    def open_paths(self):
        return [file.path for file in self._files.values()]

    def play(self, line):
        while self._keeps_time and time.clock_gettime_ns(_CLOCK_OF_FILES) <= self._last_tick:
            time.sleep(0.001)
        path, _, rest = line.rest.partition(" ")
        match line.verb:
            case "mkdir" | "rmdir" | "unlink":
                getattr(os, line.verb)(self.root / path)
            case "symlink":
                os.symlink(rest, self.root / path)
            case "rename":
                self._rename(path, rest)
            case "create" | "append":
                self._open(path, rest, line)
            case "write":
                self._write(self._files[path], rest)
            case "resize":
                os.ftruncate(self._files[path].descriptor, len(self._files[path].planned))
            case "close":
                os.close(self._files.pop(path).descriptor)
            case _:
                raise ValueError(f"{line} is no operation")
        self._last_tick = time.time_ns()

    @contextlib.contextmanager
    def dead(self):
        """The disk as a killed trainer leaves it. Opening the files again changes no times."""
        for file in self._files.values():
            os.close(file.descriptor)
        try:
            yield
        finally:
            for file in self._files.values():
                file.descriptor = os.open(self.root / file.path, os.O_WRONLY)

    def _open(self, path, plan, line):
        assert path not in self._files, f"{line}: it is open already"
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if line.verb == "create" else 0)
        name, path = path, path.partition("#")[0]
        descriptor = os.open(self.root / path, flags, 0o644)
        kind, _, size = plan.partition(" ")
        planned = content(kind, int(size), line.number) if plan else b""
        self._files[name] = _OpenFile(path, descriptor, os.fstat(descriptor).st_size, planned)

    def _write(self, file, what):
        if what.startswith('"'):
            data = json.loads(what).replace("$ROOT", self._called).encode()
            file.offset += os.pwrite(file.descriptor, data, file.offset)
        else:
            data = start_of(file.planned, int(Fraction(what) * len(file.planned)))
            os.pwrite(file.descriptor, data, file.offset)

    def _rename(self, old, new):
        os.rename(self.root / old, self.root / new)
        for file in self._files.values():
            if f"{file.path}/".startswith(f"{old}/"):
                file.path = new + file.path.removeprefix(old)
