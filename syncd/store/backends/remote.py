"""A store behind any fsspec filesystem. Every request has a time-out."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, wait
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

from syncd.base import priority
from syncd.base.threads import in_thread, spawn
from syncd.store.backends.protocol import DeniedError, Listed, RefusedError
from syncd.store.limits import Limits

Result = TypeVar("Result")

_TIME_TO_CONNECT = 30  # seconds more, for imports and the search for credentials
_GREATEST_SLOWDOWN = 64
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "modified", "updated", "created")


class RemoteBackend:
    """Uses only what every fsspec filesystem has. Subclasses know one cloud each."""

    creates_atomically = False
    takes_a_loop = False
    """Requests of low priority can then have a connection of their own, on a loop of theirs."""

    credentials_remedy = "check the credentials for this store, and what they allow"

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits) -> None:
        self._url = url
        # Cached listings show deleted objects and hide new ones.
        self._options = {**options, "skip_instance_cache": True, "use_listings_cache": False}
        self._limits = limits
        self._connections: dict[bool, tuple[Any, str]] = {}  # by whether it is of low priority
        self._connecting = threading.Lock()
        self._slowdown = 1

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        start, end = span or (None, None)
        size = span[1] - span[0] if span else 0
        return bytes(self._request("cat_file", name, size, start=start, end=end))

    def write(self, name: str, data: bytes) -> None:
        self._make_folder(name)
        self._request("pipe_file", name, len(data), data)

    def create(self, name: str, data: bytes) -> bool:
        self._make_folder(name)
        try:
            self._request("pipe_file", name, len(data), data, mode="create")
        except FileExistsError:
            return False
        return True

    def list(self, folder: str, after: str = "") -> list[Listed]:
        try:
            details = self._request("ls", folder, 0, detail=True)
        except FileNotFoundError:
            return []
        found = (
            Listed(item["name"].rpartition("/")[2], item["size"], _time_of(item))
            for item in details
            if item["type"] == "file"
        )
        return [item for item in found if item.name > after]

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request("rm_file", name, 0)

    def close(self) -> None:
        # Requests in flight keep the filesystem alive; its finalizer then closes the sockets.
        self._connections = {}

    def _open(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        """The filesystem, and the store's path in it."""
        from fsspec.core import url_to_fs

        filesystem, root = url_to_fs(self._url, **options)
        return filesystem, root

    def _make_folder(self, name: str) -> None:
        self._request("makedirs", name.rpartition("/")[0], 0, exist_ok=True)

    def _translate(self, error: Exception) -> Exception:
        """The error in the terms of `Backend`. Any other is taken to be passing."""
        if isinstance(error, PermissionError):
            return self._denied(error)
        if isinstance(error, NotImplementedError):
            return RefusedError("this filesystem cannot do that", "choose another kind of store")
        return error

    def _denied(self, cause: object) -> DeniedError:
        return DeniedError(f"access denied ({cause})", self.credentials_remedy)

    def _connected(self) -> tuple[Any, str]:
        is_low = self.takes_a_loop and priority.is_in_background()
        if connection := self._connections.get(is_low):
            return connection
        with self._connecting:
            if (connection := self._connections.get(is_low)) is None:
                options = self._options | ({"loop": _low_loop(os.getpid())} if is_low else {})
                try:
                    opening = in_thread("request", lambda: self._open(options))
                    connection = self._wait(opening, 0, _TIME_TO_CONNECT)
                except (TypeError, ValueError, KeyError) as error:
                    remedy = f"check the URL and its options; {self.credentials_remedy}"
                    raise RefusedError(str(error), remedy) from error
                self._connections[is_low] = connection
            return connection

    def _request(self, method: str, name: str, size: int, *arguments: Any, **options: Any) -> Any:
        filesystem, root = self._connected()
        path = f"{root.rstrip('/')}/{name}".removesuffix("/")
        if filesystem.async_impl:
            request = getattr(filesystem, f"_{method}")(path, *arguments, **options)
            return self._await(filesystem, request, size)
        call = getattr(filesystem, method)
        return self._call(lambda: call(path, *arguments, **options), size)

    def _call(self, request: Callable[[], Result], size: int = 0) -> Result:
        return self._wait(in_thread("request", request), size)

    def _await(
        self, filesystem: Any, request: Coroutine[Any, Any, Result], size: int = 0
    ) -> Result:
        from fsspec.asyn import get_loop

        loop = filesystem.loop or get_loop()
        return self._wait(asyncio.run_coroutine_threadsafe(request, loop), size)

    def _wait(self, future: Future[Result], size: int, extra: float = 0) -> Result:
        slowdown, started = self._slowdown, time.monotonic()
        transfer = slowdown * size / self._limits.slowest_rate
        seconds = self._limits.timeout + transfer + extra
        try:
            # A fixed time-out would let no chunk through a slow line, ever.
            if not wait([future], seconds).done:
                if transfer > 1:
                    self._slowdown = min(2 * slowdown, _GREATEST_SLOWDOWN)
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            result = future.result()
            if transfer > 1 and time.monotonic() - started < transfer / 8:
                self._slowdown = max(slowdown // 2, 1)
            return result
        except Exception as error:
            if (translated := self._translate(error)) is error:
                raise
            raise translated from error
        finally:
            future.cancel()
            del future  # or the error's traceback and the future keep each other, and the data


@cache
def _low_loop(process: int) -> asyncio.AbstractEventLoop:
    """Its thread inherits the caller's priority. A forked process needs another."""
    loop = asyncio.new_event_loop()
    spawn("background-io", loop.run_forever)
    return loop


def _time_of(details: Mapping[str, Any]) -> float:
    for value in map(details.get, _TIME_FIELDS):
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return 0  # no clock: nothing grows old, so prune deletes no pack
