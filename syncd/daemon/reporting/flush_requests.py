"""`syncd flush` and the daemon talk through files, which need no shared process or network.

The command creates `flush-TOKEN` in the state directory, and the daemon answers with
`flush-TOKEN.reply`. Removing the request withdraws it.
"""

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from syncd.base.records import read_record, write_record
from syncd.base.threads import spawn
from syncd.base.timing import Deadline
from syncd.errors import UsageError
from syncd.status import Status

log = logging.getLogger(__name__)

# A request that ends so is a final one. A daemon that does not know that still flushes.
_FINAL = "f" * 8
_REQUEST = re.compile(r"flush-[0-9a-f]{16}")
_REPLY = ".reply"
_ABANDONED_SECONDS = 3600.0


class FlushRequest:
    """The command's side. The request stands inside a `with` block."""

    def __init__(self, state_dir: Path, *, is_final: bool) -> None:
        self._path = state_dir / f"flush-{secrets.token_hex(4)}{_FINAL if is_final else '0' * 8}"

    def __enter__(self) -> Self:
        try:
            self._path.touch()
        except OSError as error:
            raise UsageError(
                f"cannot ask for a flush in {self._path.parent}: {error.strerror}",
                "run this as a user who can write there",
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        _remove(self._path, self._path.with_suffix(_REPLY))

    def reply(self) -> Status | None:
        return read_record(self._path.with_suffix(_REPLY), Status)


class FlushServer:
    """The daemon's side. `flush` is told whether the request is a final one."""

    def __init__(self, state_dir: Path, flush: Callable[[Deadline, bool], Status]) -> None:
        self._directory = state_dir
        self._flush = flush
        self._serving: dict[str, tuple[Deadline, threading.Thread]] = {}

    def poll(self) -> None:
        try:
            names = set(os.listdir(self._directory))
        except OSError:
            return  # the report cannot be written either, and says so
        for withdrawn in self._serving.keys() - names:
            self._serving.pop(withdrawn)[0].shorten(0)
        for name in names:
            request = name.removesuffix(_REPLY)
            if not _REQUEST.fullmatch(request):
                continue
            if name != request:
                self._sweep(self._directory / name, is_withdrawn=request not in names)
            elif name not in self._serving and name + _REPLY not in names:
                self._serving[name] = (end := Deadline()), spawn("flush", self._serve, name, end)

    def close(self, patience: Deadline) -> None:
        """Those who are waiting get what has been reached."""
        for deadline, thread in [*self._serving.values()]:
            deadline.shorten(0)
            thread.join(patience.left)

    def _serve(self, name: str, deadline: Deadline) -> None:
        try:
            status = self._flush(deadline, name.endswith(_FINAL))
        except Exception as error:
            log.exception("a flush failed; please report this")
            status = Status(problems=(f"the flush failed with {error!r}",))
        try:
            write_record(self._directory / (name + _REPLY), status)
        except OSError as error:
            log.warning("cannot answer a flush in %s: %s", self._directory, error.strerror)

    def _sweep(self, reply: Path, *, is_withdrawn: bool) -> None:
        with suppress(OSError):
            if is_withdrawn or time.time() - reply.stat().st_mtime > _ABANDONED_SECONDS:
                reply.with_suffix("").unlink(missing_ok=True)
                reply.unlink()


def _remove(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):  # in a sticky directory, the other side removes its own
            path.unlink()
