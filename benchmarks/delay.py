"""A TCP relay that adds a round trip's delay to each connection and each reply, or limits the rate.

It moves bytes inside the kernel, so that it takes little of the cores from what is measured.
"""

import contextlib
import fcntl
import os
import socket
import threading
import time

_SLICE = 1 << 20


class _Link:
    """One direction of a line that all connections share."""

    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, size):
        if self._rate:
            with self._lock:
                self._free_at = end = max(self._free_at, time.monotonic()) + size / self._rate
            time.sleep(max(0, end - time.monotonic()))


@contextlib.contextmanager
def delayed(port, seconds, rate=None):
    """Gives the port that leads to `port`. `rate` is in bytes a second, each way."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        _start(_accept, listener, port, seconds, _Link(rate), _Link(rate))
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def _accept(listener, *line):
    with contextlib.suppress(OSError):
        while True:
            _start(_relay, listener.accept()[0], *line)


def _relay(client, port, seconds, up, down):
    time.sleep(seconds)
    has_asked = threading.Event()

    def delay_a_new_reply():
        if has_asked.is_set():
            has_asked.clear()
            time.sleep(seconds)

    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = _start(_pump, client, server, up, has_asked.set)
        _pump(server, client, down, delay_a_new_reply)
        requests.join()


def _pump(source, target, link, on_bytes):
    outlet, inlet = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _SLICE)
    with contextlib.suppress(OSError):
        while left := os.splice(source.fileno(), inlet, _SLICE):
            on_bytes()
            link.carry(left)
            while left:
                left -= os.splice(outlet, target.fileno(), left)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(outlet)
    os.close(inlet)


def _start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
