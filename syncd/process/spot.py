"""Hears a cloud's notice that it is about to take this machine back."""

import contextlib
import http.client
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import urlsplit

from syncd.base.threads import repeat
from syncd.errors import SyncdError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 2.0
_LONGEST_REPLY = 1 << 20
_FAILURES_TO_WARN = 3
_LEAST_SECONDS = 5.0


class Notice(NamedTuple):
    cause: str
    """As in "AWS will terminate this machine"."""

    deadline: float
    """As `time.monotonic` counts."""

    @property
    def seconds(self) -> float:
        """The time that is left. A machine that is overdue still runs, so it gets a last try."""
        return max(_LEAST_SECONDS, self.deadline - time.monotonic())


def watch_for_notice(
    cloud: str, endpoint: str | None, on_notice: Callable[[Notice], None], until: threading.Event
) -> None:
    """Poll the metadata server of `aws`, `gcp` or `azure`, or the one at `endpoint`, on a thread.

    Returns at once. `on_notice` is called from that thread, once. Polling ends then, or when
    `until` is set. A server that fails is logged and asked again, and is never taken for a notice.
    """
    server, failures = metadata_server(cloud, endpoint), 0

    def poll() -> float:
        nonlocal failures
        try:
            notice, failures = server.ask(), 0
        except SyncdError as error:
            if (failures := failures + 1) == _FAILURES_TO_WARN:
                log.warning("%s", error)
            return 1.0
        if notice:
            on_notice(notice)
        return threading.TIMEOUT_MAX if notice else server.period

    repeat("spot", poll, until, 0)


class _Reply(NamedTuple):
    status: int
    body: str
    date: str | None

    def text(self) -> str:
        if self.status != http.client.OK:
            raise ValueError(f"it answered with the status {self.status}")
        return self.body.strip()

    def deadline(self, moment: datetime) -> float:
        """By the server's clock, which has whole seconds, since ours may be off."""
        now = parsedate_to_datetime(self.date).timestamp() + 1 if self.date else time.time()
        return time.monotonic() + moment.timestamp() - now


class MetadataServer:
    default_endpoint = "http://169.254.169.254"
    period = 1.0

    def __init__(self, endpoint: str | None) -> None:
        self.endpoint = endpoint or self.default_endpoint

    def ask(self) -> Notice | None:
        """Raises `SyncdError` if there is no telling."""
        try:
            return self._ask()
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = str(error)
        except (LookupError, TypeError, AttributeError):
            cause = "its answer is not that cloud's"
        raise SyncdError(
            f"cannot ask {self.endpoint} for a spot notice: {cause}",
            "check that --spot names this machine's cloud, and that its metadata can be reached",
        )

    def _ask(self) -> Notice | None:
        raise NotImplementedError

    def _request(
        self,
        path: str,
        headers: Mapping[str, str],
        method: str = "GET",
        timeout: float = _TIMEOUT_SECONDS,
    ) -> _Reply:
        """Past any proxy and with no redirect, since only this machine's own server knows."""
        url = urlsplit(self.endpoint)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(url.netloc, timeout=timeout)) as connection:
            connection.request(method, url.path.rstrip("/") + path, headers=headers)
            reply = connection.getresponse()
            return _Reply(
                reply.status, reply.read(_LONGEST_REPLY).decode(), reply.getheader("Date")
            )


class _Aws(MetadataServer):
    period = 2.0
    _token: str | None = None

    def _ask(self) -> Notice | None:
        if self._token is None or (reply := self._action()).status == http.client.UNAUTHORIZED:
            self._token = self._new_token()
            reply = self._action()
        if reply.status == http.client.NOT_FOUND:
            return None
        notice = json.loads(reply.text())
        deadline = reply.deadline(datetime.fromisoformat(notice["time"]))
        return Notice(f"AWS will {notice['action']} this machine", deadline)

    def _action(self) -> _Reply:
        headers = {"X-aws-ec2-metadata-token": self._token} if self._token else {}
        return self._request("/latest/meta-data/spot/instance-action", headers)

    def _new_token(self) -> str:
        """Empty if there is none, as in a container beyond the hop limit. IMDSv1 needs none."""
        with contextlib.suppress(TimeoutError, ValueError):
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            return self._request("/latest/api/token", lifetime, "PUT").text()
        return ""


class _Gcp(MetadataServer):
    default_endpoint = "http://metadata.google.internal"
    _NOTICE_SECONDS = 30.0
    _calm_at: float | None = None

    def _ask(self) -> Notice | None:
        asked_at = time.monotonic()
        path = "/computeMetadata/v1/instance/preempted"
        answer = self._request(path, {"Metadata-Flavor": "Google"}).text()
        if not {"TRUE": True, "FALSE": False}[answer]:
            self._calm_at = asked_at
            return None
        # It names no time, so count from the last moment at which there was no notice.
        deadline = (self._calm_at or asked_at) + self._NOTICE_SECONDS
        return Notice("Google Cloud is preempting this machine", deadline)


class _Azure(MetadataServer):
    _SECONDS_TO_WAKE = 130.0  # the first request turns the service on
    _name = ""
    _is_awake = False

    def _ask(self) -> Notice | None:
        headers = {"Metadata": "true"}
        if not self._is_awake:
            path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
            reply = self._request(path, headers)
            self._name = "" if reply.status == http.client.NOT_FOUND else reply.text().lower()
        timeout = _TIMEOUT_SECONDS if self._is_awake else self._SECONDS_TO_WAKE
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        reply = self._request(path, headers, timeout=timeout)
        events = json.loads(reply.text())["Events"]
        self._is_awake = True
        deadlines = [
            # One that has started has no time. None is approved, since that would hasten it.
            reply.deadline(parsedate_to_datetime(at)) if (at := event.get("NotBefore")) else 0.0
            for event in events
            if event["EventType"] in ("Preempt", "Terminate")
            # The machines of a scale set see each other's events.
            and (not self._name or self._name in map(str.lower, event["Resources"]))
        ]
        return Notice("Azure will evict this machine", min(deadlines)) if deadlines else None


def metadata_server(cloud: str, endpoint: str | None) -> MetadataServer:
    """Makes no request."""
    return {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}[cloud](endpoint)
