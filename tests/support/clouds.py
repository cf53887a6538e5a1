"""Stand-ins on loopback: the clouds' metadata servers as documented, and a webhook."""

import contextlib
import json
import threading
import time
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, text = self.server.mock.answer(self.command, self.path, self.headers, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = answer  # noqa: N815

    def date_time_string(self, timestamp=None):
        return formatdate(time.time() + self.server.mock.skew, usegmt=True)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(mock):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock, mock.address = mock, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()


class Metadata:
    """All three clouds at once. `skew` is how far its clock is ahead."""

    def __init__(self, skew=0):
        self.skew, self.token, self.fault, self._end = skew, "first", None, None

    def options(self, cloud):
        return ["--spot", cloud, "--spot-endpoint", f"http://{self.address}"]

    def give_notice(self, seconds):
        self._end = time.time() + self.skew + seconds

    def answer(self, method, path, headers, _):
        if self.fault:
            return self.fault
        match method, path.partition("?")[0]:
            case "PUT", "/latest/api/token" if headers["X-aws-ec2-metadata-token-ttl-seconds"]:
                return (200, self.token) if self.token else (403, "")
            case "GET", "/latest/meta-data/spot/instance-action":
                if headers["X-aws-ec2-metadata-token"] != self.token:
                    return 401, ""
                at = f"{datetime.fromtimestamp(self._end or 0, UTC):%Y-%m-%dT%H:%M:%SZ}"
                return 200 if self._end else 404, json.dumps({"action": "terminate", "time": at})
            case "GET", "/computeMetadata/v1/instance/preempted" if headers["Metadata-Flavor"]:
                return 200, "TRUE" if self._end else "FALSE"
            case "GET", "/metadata/instance/compute/name" if headers["Metadata"]:
                return 200, "set_1"
            case "GET", "/metadata/scheduledevents" if headers["Metadata"]:
                return 200, json.dumps({"DocumentIncarnation": 1, "Events": self._events()})
        return 400, ""

    def _events(self):
        events = [("Preempt", "set_2"), ("Freeze", "set_1")]
        events += [("Preempt", "set_1")] if self._end else []
        at = formatdate(self._end, usegmt=True)
        return [{"EventType": kind, "Resources": [vm], "NotBefore": at} for kind, vm in events]


class Webhook:
    skew = 0

    def __init__(self, status=200):
        self.messages, self._status = [], status

    @property
    def url(self):
        return f"json://{self.address}/s3cr3t-path"

    @property
    def news(self):
        return [each["title"].partition(":")[0].removeprefix("Job ") for each in self.messages]

    def answer(self, _method, _path, _headers, body):
        self.messages.append(json.loads(body))
        return self._status, ""
