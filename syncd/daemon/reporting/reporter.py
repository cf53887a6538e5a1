"""Runs all the ways in which a daemon tells about itself."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from syncd.base.ticker import Ticker
from syncd.capture.survey import describe_files, describe_left_out
from syncd.daemon.components import Components
from syncd.daemon.flush import flush
from syncd.daemon.reporting.flush_requests import FlushServer
from syncd.daemon.reporting.health import Health
from syncd.daemon.reporting.prometheus import exposition
from syncd.daemon.reporting.systemd import Systemd
from syncd.daemon.reporting.writer import ReportWriter
from syncd.status import Status, present_status_of

if TYPE_CHECKING:
    from syncd.daemon.reporting.endpoint import Endpoint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_HEARTBEAT_SECONDS = 2.0
_CLOSE_SECONDS = 0.3


class Reporter:
    """Nothing is written or opened before `start`, which needs the state directory's lock."""

    def __init__(self, parts: Components) -> None:
        self._components = parts
        self._made_at = time.monotonic()
        self._endpoint: Endpoint | None = None
        self._running: _Running | None = None

    def listen(self) -> None:
        """Take the port of `--listen` ahead of `start`, so that one in use costs nothing."""
        if self._components.settings.listen and not self._endpoint:
            from syncd.daemon.reporting.endpoint import Endpoint

            self._endpoint = Endpoint(self._components.settings.listen)

    def start(self) -> None:
        self.listen()
        views = self._components.scanner.views.values()
        log.info("found %s in %s", describe_files(views), self._components.settings.root)
        for line in describe_left_out(views):
            log.info("%s", line)
        health = Health(self._components, first_scan=time.monotonic() - self._made_at)
        self._running = _Running(self._components, health)
        self._running.start(self._endpoint)

    def status(self) -> Status:
        return present_status_of(self._components)

    def close(self) -> None:
        running, endpoint = self._running, self._endpoint
        self._running = self._endpoint = None
        if running:
            running.close()
        if endpoint:
            endpoint.close()


class _Running:
    def __init__(self, parts: Components, health: Health) -> None:
        self._components = parts
        self._health = health
        self._writer = ReportWriter(parts, health)
        self._flushes = FlushServer(parts.state_dir, self._flush)
        self._systemd = Systemd()
        self._beat_at = 0.0
        self._why_stuck: str | None = None
        self._tickers = [
            Ticker("syncd-reporter", self._writer.tick),
            Ticker("syncd-heartbeat", self._heartbeat),
            Ticker("syncd-health", health.try_a_scan),
        ]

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
        for ticker in self._tickers:
            ticker.start()
        self._systemd.ready()

    def close(self) -> None:
        for ticker in self._tickers:
            ticker.stop()
        self._flushes.close(_CLOSE_SECONDS)
        self._writer.publish(has_ended=True)

    def _heartbeat(self) -> float:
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
                is_safe = self._writer.report.is_safe
                self._systemd.describe("all is safe" if is_safe else "not all is safe yet")
        return min(_POLL_SECONDS, self._systemd.period / 2)

    def _flush(self, time_is_up: Callable[[], bool]) -> Status:
        status = flush(self._components, time_is_up)
        self._writer.publish()  # so that `syncd status` agrees with the reply
        return status

    def _metrics(self) -> tuple[HTTPStatus, str]:
        is_healthy = not self._health.alarms()
        return HTTPStatus.OK, exposition(self._writer.report, is_healthy=is_healthy)

    def _why_not_ready(self) -> str | None:
        service = self._components.snapshots
        return "the store has not answered yet" if service and not service.snapshotter else None


def _probe(*faults: str | None) -> tuple[HTTPStatus, str]:
    text = "".join(f"{fault}\n" for fault in faults if fault)
    return (HTTPStatus.SERVICE_UNAVAILABLE, text) if text else (HTTPStatus.OK, "ok\n")
