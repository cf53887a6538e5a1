"""The HTTP server of `--listen`."""

import errno
import logging
import socket
import socketserver
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from syncd.base.threads import spawn
from syncd.errors import UsageError

log = logging.getLogger(__name__)

Page = Callable[[], tuple[HTTPStatus, str]]

_POLL_SECONDS = 0.25
_REMEDIES = {
    errno.EADDRINUSE: "give --listen another port, or stop what has this one",
    errno.EACCES: "give --listen a port above 1023",
}


class Endpoint(socketserver.ThreadingTCPServer):
    """Has its port once it is made, and answers between `start` and `close`."""

    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False

    def __init__(self, address: tuple[str, int]) -> None:
        host, port = address
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.pages: Mapping[str, Page] = {}
        self._host = f"[{host}]" if ":" in host else host
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            remedy = _REMEDIES.get(error.errno or 0, "give --listen an address of this machine")
            problem = f"cannot listen on {self._host}:{port}: {error.strerror}"
            raise UsageError(problem, remedy) from None

    def start(self, pages: Mapping[str, Page]) -> None:
        self.pages = pages
        spawn("http", self.serve_forever, _POLL_SECONDS)
        log.info("serving %s on http://%s:%d", ", ".join(pages), self._host, self.server_address[1])

    def close(self) -> None:
        if self.pages:
            self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a request failed", exc_info=True)  # noqa: LOG014 - called in an except block


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 10

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers())

    def do_HEAD(self) -> None:
        self._send_headers()

    def version_string(self) -> str:
        return "syncd"

    def log_message(self, *_: object, **__: object) -> None:
        """Probes come every few seconds, and would drown the log."""

    def _send_headers(self) -> bytes:
        pages = self.server.pages
        page = pages.get(self.path.partition("?")[0])
        status, text = page() if page else (HTTPStatus.NOT_FOUND, f"try {', '.join(pages)}\n")
        body = text.encode(errors="backslashreplace")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body
