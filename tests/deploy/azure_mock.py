"""A mock of Azure Resource Manager, Batch and Key Vault, for the real SDKs on loopback."""

import contextlib
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

TOKEN = "token-of-az-login"

_ACCOUNT = "/subscriptions/sub/resourceGroups/group/providers/Microsoft.Batch/batchAccounts/lab"


class Azure(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.authority = trustme.CA()  # the SDKs send a token only over TLS
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.pools, self.jobs, self.tasks = {}, {}, {}
        self.job_conflict = "JobExists"
        self.secrets = {}

    def answer(self, request, body):
        if secret := self.secrets.get(request.removeprefix("GET /secrets/")):
            return 200, {"value": secret}
        if request == f"GET {_ACCOUNT}":
            return 200, {"properties": {"accountEndpoint": self.address}}
        if found := re.fullmatch(f"PUT {_ACCOUNT}/pools/(.+)", request):
            self.pools[found[1]] = body
            return 200, body
        if request == "POST /jobs" and body["poolInfo"]["poolId"] in self.pools:
            if body["id"] in self.jobs:
                return 409, _batch_error(self.job_conflict)
            self.jobs[body["id"]] = body
            return 201, None
        if request in (f"POST /jobs/{job}/addtaskcollection" for job in self.jobs):
            return 200, {"value": [self._add(task) for task in body["value"]]}
        return 404, {"error": {"code": "ResourceNotFound", "message": f"no {request}"}}

    def _add(self, task):
        if self.tasks.setdefault(task["id"], task) is task:
            return {"taskId": task["id"], "status": "success"}
        return {"taskId": task["id"], "status": "clienterror", "error": _batch_error("TaskExists")}


def _batch_error(code):
    return {"code": code, "message": {"lang": "en-US", "value": code}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 401, None
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            request = f"{self.command} {self.path.partition('?')[0]}"
            status, answer = self.server.answer(request, text and json.loads(text))
        content = json.dumps(answer).encode() if answer else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_azure():
    with Azure() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
