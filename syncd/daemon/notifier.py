"""Sends messages through Apprise. A URL is a secret, so only its scheme is ever shown."""

import logging
import re
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from syncd.base.log_output import printable
from syncd.base.redaction import redact
from syncd.base.threads import Pool
from syncd.base.timing import Backoff
from syncd.errors import UsageError

log = logging.getLogger(__name__)

Level = Literal["success", "warning", "failure"]

_TRIES = 3
_PAUSES = Backoff(1, 4)
_LONGEST_LINE = 300
_SCHEME = re.compile(r"\s*([A-Za-z0-9]{1,20})://")
# Chat services find mentions and disguised links even in plain text.
_MARKUP = re.compile(r"(?<!\w)@(?=\w)|<(?=[!#@]|\w+:)|\](?=\()")


class Notifier:
    """Each service has a thread, so one that hangs delays nothing but its own messages."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._services = [(*each, Pool("notify", 1)) for url in urls for each in _services(url)]
        self._unsent: set[object] = set()
        self._lock = threading.Lock()

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self._services]

    @property
    def is_idle(self) -> bool:
        return not self._unsent

    def send(self, level: Level, title: str, lines: Sequence[str]) -> None:
        """Does not wait, and does not fail."""
        message = {"title": _as_text(title), "body": "\n".join(map(_as_text, lines))}
        with self._lock:
            for name, service, pool in self._services:
                self._unsent.add(ticket := object())
                notify = partial(service.notify, **message, notify_type=level, body_format="text")
                pool.submit(partial(self._deliver, name, notify, ticket))

    def _deliver(self, name: str, notify: Any, ticket: object) -> None:
        for failures in range(_TRIES):
            time.sleep(_PAUSES.pause(failures) if failures else 0)
            try:
                if notify():
                    break
            except Exception as error:  # noqa: BLE001 - its text may hold the URL
                log.debug("notifying %s raised %s", name, type(error).__name__)
        else:
            log.warning("a message did not reach %s; try its URL with `apprise -vv -b test`", name)
        self._unsent.discard(ticket)


def _services(urls: str) -> list[tuple[str, Any]]:
    """One text may hold several URLs, as a variable has to."""
    try:
        from apprise import Apprise, AppriseAsset
    except ImportError:
        raise UsageError("--notify needs Apprise", "install syncd's extra `notify`") from None
    asset = AppriseAsset(async_mode=False, interpret_emojis=False)
    found: Any = Apprise(asset=asset)
    if not found.add(urls) or not len(found):
        scheme = f" that starts with {start[1]}://" if (start := _SCHEME.match(urls)) else ""
        raise UsageError(
            f"Apprise cannot use the --notify URL{scheme}",
            "`apprise --details` lists the forms; a plain webhook is jsons://HOST/PATH",
        )
    return [(str(service.service_name), Apprise(service, asset=asset)) for service in found]


def _as_text(line: str) -> str:
    return _MARKUP.sub("\\g<0>\u200b", printable(redact(line.expandtabs(4)))[:_LONGEST_LINE])
