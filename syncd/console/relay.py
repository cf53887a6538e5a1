"""Copies a command's output to where it went before, and offers it to the scribe.

It is run as a script, and imports only the standard library, since the command waits for it.
"""

import collections
import contextlib
import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from typing import Any

FRAME = struct.Struct("<BQ")
"""A kind and a size. The kinds 0 and 1 are the streams, and their bytes follow."""
GAP, SYNC = 2, 3

# What `syncd run` is told once the command has ended: the first, and then one of the others.
FORWARDED, WHOLE, INCOMPLETE = b"f", b"w", b"i"

PIPE_BYTES = 1 << 20
BACKLOG_BYTES = 32 << 20

# A reader that is woken for every line costs the writer more than the line does.
_PIPE_REST, _TERMINAL_REST, _SCRIBE_REST = 0.005, 0.0005, 0.05
_FLOOD_BYTES = 16 << 10
_RESIZE_SECONDS = 0.2
_OUTPUT_MODES = 1


class Terminal:
    """Keeps a pseudo-terminal like the real one: its size one way, and its modes the other."""

    def __init__(self, ours: int, real: int, group: int) -> None:
        self._ours, self._real, self._group = ours, real, group
        self._modes = termios.tcgetattr(ours)

    def mirror(self) -> None:
        with contextlib.suppress(OSError, termios.error):  # it has been hung up
            if (modes := termios.tcgetattr(self._ours)) != self._modes:  # as curses sets them
                self._modes, wanted = modes, [*modes]
                wanted[_OUTPUT_MODES] |= termios.OPOST
                termios.tcsetattr(self._real, termios.TCSANOW, wanted)
            if copy_size(self._real, self._ours):
                os.killpg(self._group, signal.SIGWINCH)  # the terminal's own came too early


def copy_size(source: int, target: int) -> bool:
    """Tells whether that changed anything."""
    size, before = (fcntl.ioctl(end, termios.TIOCGWINSZ, bytes(8)) for end in (source, target))
    fcntl.ioctl(target, termios.TIOCSWINSZ, size)
    return size != before


class Backlog:
    """What the scribe has yet to take. The oldest goes when it is full, so `add` never waits."""

    def __init__(self, command: list[str], control: int) -> None:
        self._command, self._control = command, control
        self._frames: collections.deque[tuple[int, bytes]] = collections.deque()
        self._size = self._lost = 0
        self._is_closed = False
        self._is_whole = True
        self._changed = threading.Condition()
        threading.Thread(target=self._serve).start()

    def add(self, kind: int, data: bytes = b"") -> None:
        with self._changed:
            self._frames.append((kind, data))
            self._size += len(data)
            while self._size > BACKLOG_BYTES:
                if (oldest := self._frames.popleft())[0] == SYNC:
                    self._frames.append(oldest)
                self._size -= len(oldest[1])
                self._lost += len(oldest[1])
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                pipe = subprocess.PIPE
                with subprocess.Popen(self._command, stdin=pipe, stdout=pipe) as scribe:
                    self._feed(scribe.stdin, scribe.stdout)
                return
            if self._is_closed and not self._is_whole:
                return
            self._is_whole = False
            time.sleep(1)

    def _feed(self, scribe: Any, answers: Any) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._frames or self._is_closed)
                if not self._frames:
                    return
                kind, data = self._frames.popleft()
                self._size -= len(data)
                lost, self._lost = self._lost, 0
            scribe.write(FRAME.pack(GAP, lost) if lost else b"")
            scribe.write(FRAME.pack(kind, len(data)) + data)
            if kind == SYNC:
                scribe.flush()
                is_whole = answers.read(1) == WHOLE and self._is_whole
                write_all(self._control, WHOLE if is_whole else INCOMPLETE)
            elif not self._frames:
                scribe.flush()
                time.sleep(_SCRIBE_REST)


def write_all(descriptor: int, data: bytes) -> None:
    """A destination that is gone, as a closed terminal is, must not end the training."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return


def read_all(descriptor: int) -> bytes | None:
    """What is there now, which may be nothing. None once every writer has closed it."""
    data = bytearray()
    try:
        while len(data) < PIPE_BYTES and (more := os.read(descriptor, 1 << 16)):
            data += more
    except BlockingIOError:
        return bytes(data)
    except OSError:  # how a pseudo-terminal says that it has ended
        pass
    return bytes(data) or None


def relay(routes: dict[int, int], control: int, group: int, scribe: list[str]) -> None:
    """`routes` leads from each source to 1 or 2. A byte on `control` says the command has ended."""
    terminals = [Terminal(ours, real, group) for ours, real in routes.items() if os.isatty(ours)]
    backlog, has_synced, moved = Backlog(scribe, control), False, 0
    poll = select.poll()
    for descriptor in (*routes, control):
        poll.register(descriptor, select.POLLIN)
    while routes:
        ready = dict(poll.poll(1000 * _RESIZE_SECONDS if terminals else None))
        has_ended = control in ready and _is_asked(control, poll)
        if moved < _FLOOD_BYTES:
            time.sleep(_TERMINAL_REST if terminals else _PIPE_REST)
        # Read from last to first, so that no line of stdout comes after a later one of stderr.
        found = {source: read_all(source) for source in reversed(routes)}
        for terminal in terminals:
            terminal.mirror()
        for source, destination in [*routes.items()]:
            if data := found[source]:
                backlog.add(destination - 1, data)
                write_all(destination, data)
            elif data is None:
                poll.unregister(source)
                del routes[source]
        if (has_ended or not routes) and not has_synced:
            has_synced = True
            write_all(control, FORWARDED)
            backlog.add(SYNC)
        moved = sum(len(data or b"") for data in found.values())
    backlog.close()


def _is_asked(control: int, poll: "select.poll") -> bool:
    """False if `syncd run` was killed instead."""
    poll.unregister(control)
    return bool(read_all(control))


def main() -> None:
    # A scheduler signals every process of a job, and the command prints as it saves.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    pairs, control, group = json.loads(sys.argv[1])
    for descriptor in (*dict(pairs), control):
        os.set_blocking(descriptor, False)
    try:
        relay(dict(pairs), control, group, sys.argv[2:])
    except Exception:  # noqa: BLE001 - `syncd run` starts another, but only once this has ended
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    main()
