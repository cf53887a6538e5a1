"""The daemon's side of the W&B tracker. The SDK is imported only in the worker."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec

from syncd.errors import MissingExtraError, TrackerError, UsageError
from syncd.metrics import (
    Attempt,
    Checkpoint,
    Claim,
    Details,
    Extras,
    Receipt,
    Registration,
    Row,
    RunView,
    TrackerUrl,
)
from syncd_wandb.supervisor import Worker, post_interval
from syncd_wandb.wire import Project

_OPTIONS = ("uri", "group", "job_type", "notes", "tags")
_CLOSE_SECONDS = 4.0


class WandbTracker:
    """`wandb://ENTITY/PROJECT?uri=SERVER&group=...&job_type=...&notes=...&tags=A,B`."""

    query_interval = 1.25  # W&B asks for a second, and the SDK's own queries are estimated

    def __init__(self, url: TrackerUrl, directory: Path) -> None:
        self._project = _project(url)
        if find_spec("wandb") is None:
            raise MissingExtraError.of("wandb://", "wandb", "wandb")
        self._server = (url.options.get("uri") or os.getenv("WANDB_BASE_URL") or "").rstrip("/")
        if self._server and not re.fullmatch(r"https?://[^/@\s?]+[^@\s?]*", self._server):
            raise UsageError(
                f"{self._server} is not the address of a W&B server",
                "give it as https://HOST, and the key in WANDB_API_KEY",
            )
        self.location = f"wandb://{self._project.entity}/{self._project.name}"
        if self._server:
            self.location += f"?uri={self._server}"
        self._directory = directory
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._closed = False
        self._earlier_queries = 0

    @property
    def lag(self) -> float:
        return post_interval() + 2.0

    @property
    def queries(self) -> int:
        with self._lock:
            return self._earlier_queries + (self._worker.queries if self._worker else 0)

    def check(self) -> None:
        self._live_worker().call(None, "check")

    def open(self, key: str, name: str) -> "WandbRun":
        worker = self._live_worker()
        return WandbRun(worker, *worker.call(None, "open", key, name))

    def survey(self, run_ids: Sequence[str]) -> None:
        self._live_worker().call(None, "survey", run_ids)

    def register(self, checkpoint: Checkpoint, name: str, runs: Sequence[str]) -> Registration:
        if not re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII):
            raise UsageError(
                f"W&B takes no artifact {name!r}", "use letters, digits and - _ . only"
            )
        run_ids = [url.rpartition("/")[2] for url in runs]
        url, is_linked = self._live_worker().call(None, "register", checkpoint, name, run_ids)
        full_name = f"{self._project.entity}/{self._project.name}/{name}:latest"
        return Registration(full_name, url if is_linked else None)

    def find_rival(self, attempt: Attempt, root: Path) -> str | None:
        """The SDK makes a directory for each run, whose name tells whether it is online."""
        for place in {root, Path.cwd(), Path(os.getenv("WANDB_DIR") or root)}:
            for directory in (*place.glob("wandb/run-*"), *place.glob(".wandb/run-*")):
                if directory.stat().st_mtime >= attempt.started:
                    return str(directory)
        return None

    def environment(self, run_id: str) -> Mapping[str, str]:
        return {
            "WANDB_ENTITY": self._project.entity,
            "WANDB_PROJECT": self._project.name,
            "WANDB_RUN_ID": run_id,
            "WANDB_RESUME": "allow",
            **({"WANDB_BASE_URL": self._server} if self._server else {}),
        }

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if worker := self._worker:
            with contextlib.suppress(TrackerError):  # what it has not sent is still in the journal
                worker.call(None, "close", timeout=_CLOSE_SECONDS)
            worker.kill()

    def _live_worker(self) -> Worker:
        with self._lock:
            if self._closed:
                raise TrackerError("syncd is stopping")
            if self._worker is None or not self._worker.alive:
                self._earlier_queries += self._worker.queries if self._worker else 0
                self._worker = None
                try:
                    self._worker = Worker(self._project, self._directory, self._server)
                except OSError as error:
                    raise TrackerError(f"cannot start the W&B worker: {error}") from error
            return self._worker


class WandbRun:
    """Bound to one life of the worker, since rows that it had not sent die with it."""

    def __init__(self, worker: Worker, run_id: str, url: str) -> None:
        self.id = run_id
        self.url = url
        self._worker = worker

    def inspect(self) -> RunView:
        return msgspec.convert(self._worker.call(self.id, "inspect"), RunView)

    def recall(self) -> RunView | None:
        view = self._worker.call(self.id, "recall")
        return msgspec.convert(view, RunView) if view else None

    def read_back(self, start: int) -> Iterator[Receipt]:
        page: int | None = start
        while page is not None:
            receipts, page = self._worker.call(self.id, "read_back", page)
            yield from msgspec.convert(receipts, list[Receipt])

    def claim(self, claim: Claim) -> None:
        self._worker.call(self.id, "claim", claim)

    def send(self, rows: Sequence[Row]) -> int:
        return int(self._worker.call(self.id, "send", rows))

    def update(self, details: Details) -> None:
        self._worker.call(self.id, "update", details)

    def note(self, checkpoint: Checkpoint) -> None:
        self._worker.call(self.id, "note", checkpoint)

    def refer(self, checkpoint: Checkpoint, newest: Checkpoint) -> None:
        self._worker.call(self.id, "refer", checkpoint)

    def printed(self) -> Mapping[str, int]:
        return dict(self._worker.call(self.id, "printed"))

    def show(self, extras: Extras) -> None:
        self._worker.call(self.id, "show", extras)

    def abandon(self) -> None:
        if self._worker.alive:
            self._worker.call(None, "abandon", self.id)


def _project(url: TrackerUrl) -> Project:
    entity, _, name = url.path.removesuffix("/").partition("/")
    if not entity or not name or len(name) > 128 or re.search(r"[/\\#?%:]", entity + name):
        raise UsageError(
            f"wandb://{url.path} does not name a W&B project",
            "write it as wandb://ENTITY/PROJECT, with none of / \\ # ? % : in either name",
        )
    if unknown := [option for option in url.options if option not in _OPTIONS]:
        raise UsageError(
            f"wandb:// has no option {unknown[0]!r}", f"its options are {', '.join(_OPTIONS)}"
        )
    group, job_type, notes, tags = (url.options.get(option) for option in _OPTIONS[1:])
    return Project(entity, name, group, job_type, notes, tuple((tags or "").split(",")))
