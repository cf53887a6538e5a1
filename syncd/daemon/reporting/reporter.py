"""Runs all the ways in which a daemon tells about itself."""

import logging
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from syncd.base.threads import repeat
from syncd.base.timing import Deadline
from syncd.daemon.reporting.flush_requests import FlushServer
from syncd.daemon.reporting.health import Health
from syncd.daemon.reporting.prometheus import exposition
from syncd.daemon.reporting.systemd import Systemd
from syncd.daemon.reporting.writer import ReportWriter
from syncd.status import Status

if TYPE_CHECKING:
    from syncd.daemon.reporting.endpoint import Endpoint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_HEARTBEAT_SECONDS = 2.0
_CLOSE_SECONDS = 0.3


class Reporter:
    """It needs the state directory's lock. `flush` is told whether the flush is a final one."""

    def __init__(
        self,
        writer: ReportWriter,
        health: Health,
        flush: Callable[[Deadline, bool], Status],
        is_ready: Callable[[], bool],
    ) -> None:
        self._writer = writer
        self._health = health
        self._flush = flush
        self._is_ready = is_ready
        self._flushes = FlushServer(writer.state_dir, self._serve_a_flush)
        self._systemd = Systemd()
        self._is_closed = threading.Event()
        self._beat_at = 0.0
        self._why_stuck: str | None = None

    def start(self, endpoint: "Endpoint | None") -> None:
        if endpoint:
            endpoint.start(
                {
                    "/metrics": self._metrics,
                    "/healthz": lambda: _probe(*self._health.alarms()),
                    "/livez": lambda: _probe(self._health.why_stuck()),
                    "/readyz": lambda: _probe(self._why_not_ready()),
                }
            )
        repeat("report", self._writer.tick, self._is_closed, _POLL_SECONDS)
        repeat("heartbeat", self._beat, self._is_closed, 0)
        self._systemd.ready()

    def close(self) -> None:
        self._is_closed.set()
        self._flushes.close(Deadline(_CLOSE_SECONDS))
        self._writer.publish(has_ended=True)

    def _beat(self) -> float:
        """Never waits for the root, the store or a tracker."""
        self._flushes.poll()
        earlier, self._why_stuck = self._why_stuck, self._health.why_stuck()
        if self._why_stuck and not earlier:
            log.error("syncd is stuck: %s; check the root's filesystem", self._why_stuck)
        if not self._why_stuck:
            self._systemd.beat()
            if time.monotonic() - self._beat_at >= _HEARTBEAT_SECONDS:
                self._beat_at = time.monotonic()
                self._writer.beat()
                self._systemd.describe(
                    "all is safe" if self._writer.is_safe else "not all is safe yet"
                )
        return min(_POLL_SECONDS, self._systemd.period / 2)

    def _serve_a_flush(self, deadline: Deadline, is_final: bool) -> Status:
        status = self._flush(deadline, is_final)
        self._writer.publish()  # so that `syncd status` agrees with the reply
        return status

    def _metrics(self) -> tuple[HTTPStatus, str]:
        return HTTPStatus.OK, exposition(self._writer.report, is_healthy=not self._health.alarms())

    def _why_not_ready(self) -> str | None:
        return None if self._is_ready() else "the store has not answered yet"


def _probe(*faults: str | None) -> tuple[HTTPStatus, str]:
    text = "".join(f"{fault}\n" for fault in faults if fault)
    return (HTTPStatus.SERVICE_UNAVAILABLE, text) if text else (HTTPStatus.OK, "ok\n")
