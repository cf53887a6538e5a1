"""Readiness and watchdog notices, as sd_notify(3) describes them."""

import logging
import math
import os
import socket
import time

log = logging.getLogger(__name__)


class Systemd:
    """Does nothing unless NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self.period = _watchdog_seconds() / 3 if address else math.inf
        """How often `beat` has to be called."""
        self._last_beat = time.monotonic()
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def beat(self) -> None:
        if time.monotonic() - self._last_beat >= self.period / 2:
            self._last_beat = time.monotonic()
            self._send("WATCHDOG=1")

    def describe(self, status: str) -> None:
        """Set the line that `systemctl status` shows."""
        if status != self._status:
            self._status = status
            self._send(f"STATUS={status}")

    def _send(self, notice: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(notice.encode(), self._address)
        except OSError as error:
            level = logging.WARNING if notice == "READY=1" else logging.DEBUG
            log.log(level, "cannot send %s to NOTIFY_SOCKET: %s", notice, error)


def _watchdog_seconds() -> float:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    # Under `syncd run` the service's main process is our parent.
    is_ours = os.environ.get("WATCHDOG_PID", "") in ("", str(os.getpid()), str(os.getppid()))
    is_set = microseconds.isdecimal() and int(microseconds) > 0
    return int(microseconds) / 1e6 if is_ours and is_set else math.inf
