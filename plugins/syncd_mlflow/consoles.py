"""Keeps each console as an artifact. MLflow cannot append to one, so a local copy replaces it."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from syncd import redact
from syncd.base import Deadline, spawn
from syncd.metrics import Printed
from syncd_mlflow.names import legal_name

log = logging.getLogger(__name__)

_HEAD, _TAIL, _LARGEST = 256 * 1024, 1024 * 1024, 2 * 1024 * 1024
_BYTES_A_SECOND = 200_000
_RETRY_SECONDS = 30.0
_CLOSE_SECONDS = 4.0


class Consoles:
    """Those of all runs of a tracker. A thread uploads them, so that no row waits for that."""

    def __init__(self, directory: Path, upload: Callable[[str, str, str], None]) -> None:
        self._directory = directory / "consoles"
        self._upload = upload
        self._changed = threading.Condition()
        self._ends: dict[str, dict[str, int]] = {}
        self._due: dict[Path, float] = {}
        self._thread: threading.Thread | None = None
        self._is_closing = self._has_failed = False

    def printed(self, run: str) -> dict[str, int]:
        """Only what this process has a copy of, so after a restart each is written anew."""
        with self._changed:
            return dict(self._ends.get(run, {}))

    def add(self, run: str, printed: Printed) -> None:
        file = self._directory / run / f"{legal_name(printed.console.replace('/', '.'))}.log"
        with self._changed:
            if self._thread is None:
                shutil.rmtree(self._directory, ignore_errors=True)
                self._thread = spawn("consoles", self._serve)
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with file.open("ab") as copy:
                copy.write(printed.text.encode(errors="replace"))
                size = copy.tell()
            if size > _LARGEST:
                file.write_bytes(_without_the_middle(file.read_bytes()))
            self._ends.setdefault(run, {})[printed.console] = printed.end
            self._due.setdefault(file, time.monotonic() + size / _BYTES_A_SECOND)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _serve(self) -> None:
        while file := self._next():
            try:
                with tempfile.TemporaryDirectory(dir=self._directory) as scratch:
                    with self._changed:
                        still = shutil.copy(file, scratch)
                    self._upload(file.parent.name, still, "console")
                self._has_failed = False
            except Exception as error:  # noqa: BLE001 - each artifact store has its own errors
                if not self._has_failed:
                    log.info("MLflow lacks the console %s: %s", file.name, redact(str(error)))
                self._has_failed = True
                with self._changed:
                    if not self._is_closing:
                        self._due[file] = Deadline(_RETRY_SECONDS).at

    def _next(self) -> Path | None:
        with self._changed:
            while True:
                file = min(self._due, key=self._due.__getitem__, default=None)
                wait = self._due[file] - time.monotonic() if file else None
                if self._is_closing or (wait is not None and wait <= 0):
                    self._due.pop(file or Path(), None)
                    return file
                self._changed.wait(wait)


def _without_the_middle(text: bytes) -> bytes:
    head, tail = text[:_HEAD].rpartition(b"\n")[0], text[-_TAIL:].partition(b"\n")[2]
    return b"%s\n[syncd: lines left out; see `syncd logs`]\n%s" % (head, tail)
