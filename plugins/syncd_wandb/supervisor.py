"""Runs the worker process, and ends it when it hangs.

The SDK can hang, and grows with each run. Ending its process is the remedy for both, and the core
makes that safe.
"""

import contextlib
import itertools
import os
import queue
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from syncd.base import spawn
from syncd.errors import TrackerError
from syncd.metrics import RunLostError, TrackerBusyError
from syncd.process import Child
from syncd_wandb.wire import ERRORS, Project, Reply, Request

HUNG_AFTER = 120.0

_POST_INTERVAL = "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"

# The trainer's own settings, which would make every run the same run, or keep it from the server.
_INHERITED_BY_MISTAKE = frozenset(
    f"WANDB_{name}"
    for name in (
        "CONFIG_PATHS", "DISABLED", "FORK_FROM", "LAUNCH", "LAUNCH_CONFIG_PATH", "NAME", "RESUME",
        "RESUME_FROM", "RUN_ID", "SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH",
    )
)  # fmt: skip


def post_interval() -> int:
    """The seconds between a run's posts. With over 10, the core would take rows for lost."""
    given = os.getenv(_POST_INTERVAL, "")
    return min(max(int(given), 1), 10) if given.isdecimal() else 5


class Worker:
    """One life of the worker process. Calls may come from several threads at once."""

    def __init__(self, project: Project, directory: Path, server: str | None) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._log = directory / "worker.log"
        with self._log.open("ab") as log:
            self._child = Child(
                "syncd_wandb.worker",
                directory=directory,
                environment=_environment(directory, server),
                stderr=log,
            )
        self._child.send(project)
        self.alive = True
        self.queries = 0
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply | None]] = {}
        spawn("wandb", self._listen)

    def call(
        self, run: str | None, method: str, *arguments: object, timeout: float | None = None
    ) -> Any:
        number, reply = next(self._numbers), None
        inbox = self._waiting[number] = queue.SimpleQueue()
        self._child.send(Request(number, method, run, list(arguments)))
        with contextlib.suppress(queue.Empty):
            reply = inbox.get(timeout=timeout or HUNG_AFTER) if self.alive else None
        del self._waiting[number]
        if reply is None:
            self.kill()
            raise RunLostError(f"the W&B worker ended or hung{self._last_words()}")
        if reply.error:
            kind, problem, remedy = reply.error
            error = ERRORS.get(kind, TrackerError)(problem, remedy)
            if isinstance(error, TrackerBusyError):
                error.retry_after = reply.retry_after
            raise error
        return reply.result

    def kill(self) -> None:
        self.alive = False
        self._child.close()

    def _listen(self) -> None:
        for reply in self._child.messages(Reply):
            self.queries = max(self.queries, reply.queries)
            if inbox := self._waiting.get(reply.number):
                inbox.put(reply)
        self.kill()
        for inbox in list(self._waiting.values()):
            inbox.put(None)

    def _last_words(self) -> str:
        try:
            lines = self._log.read_text(errors="replace").splitlines()
        except OSError:
            return ""
        return f": {lines[-1][:300]}" if lines else ""


def _environment(directory: Path, server: str | None) -> Mapping[str, str]:
    places = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR")
    return {
        **{name: value for name, value in os.environ.items() if name not in _INHERITED_BY_MISTAKE},
        **dict.fromkeys(places, str(directory)),
        **({"WANDB_BASE_URL": server} if server else {}),
        _POST_INTERVAL: str(post_interval()),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "online",
        "WANDB_SILENT": "true",
    }
