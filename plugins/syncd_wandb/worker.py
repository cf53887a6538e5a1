"""The process that holds the W&B SDK for all runs of a project: `python -m syncd_wandb.worker`."""

import contextlib
import inspect
import os
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from syncd.base import spawn
from syncd.errors import TrackerError
from syncd.metrics import Checkpoint, RunLostError
from syncd.process import Parent
from syncd_wandb import artifacts
from syncd_wandb.server import Server, is_core_dead
from syncd_wandb.session import Session, StuckError
from syncd_wandb.wire import Project, Reply, Request

_REGISTRAR = "syncd-register"
_MOST_OPEN_RUNS = 128
_MOST_CLOSED_AT_ONCE = 2  # each takes three queries
_IDLE_SECONDS = 600.0
_LEAST_IDLE_SECONDS = 10.0
_MOST_MEMORY = 768 * 1024 * 1024
_MOST_DISK = 512 * 1024 * 1024
_HOUSEKEEPING_SECONDS = 10.0


class Runs:
    """The requests that concern no single run."""

    def __init__(self, project: Project) -> None:
        self.server = Server(project)
        self.sessions: dict[str, Session] = {}

    def check(self) -> None:
        self.server.check()

    def open(self, key: str, name: str) -> tuple[str, str]:
        run = self.server.find_or_create(key)
        self.sessions.setdefault(run.id, Session(self.server, run.id, name))
        return run.id, run.url

    def survey(self, run_ids: list[str]) -> None:
        found = self.server.fetch_many(run_ids)
        for run_id in run_ids:
            if session := self.sessions.get(run_id):
                session.surveyed = found.get(run_id)

    def register(self, checkpoint: Checkpoint, name: str, run_ids: list[str]) -> tuple[str, bool]:
        """Returns the URL of the artifact's run, and whether that is one of those given."""
        artifact = artifacts.reference(name, checkpoint)
        found = self.server.fetch_many(run_ids) if run_ids else {}
        run = next((found[run_id] for run_id in run_ids if run_id in found), None)
        owner = run or self.server.find_or_create(_REGISTRAR)  # W&B has no artifact without a run
        artifacts.save(self.server, owner.id, artifact)
        return owner.url, run is not None

    def abandon(self, run_id: str) -> None:
        if session := self.sessions.pop(run_id, None):
            with session.lock:
                session.drop()

    def close(self) -> None:
        for thread in [spawn("close", self._rest, session) for session in self._writing()]:
            thread.join()

    def rest_idle_runs(self) -> None:
        """An open run costs a thread, sockets and heartbeats. It opens again when it is needed."""
        newest_first = sorted(self._writing(), key=lambda session: -session.used_at)
        oldest = list(enumerate(newest_first))[-_MOST_CLOSED_AT_ONCE:]
        for rank, session in oldest:
            limit = _IDLE_SECONDS if rank < _MOST_OPEN_RUNS else _LEAST_IDLE_SECONDS
            with session.lock:
                if time.monotonic() - session.used_at > limit:
                    self._rest(session)

    def explain(self, cause: Exception) -> TrackerError:
        """Ends the worker if the fault is that of all its runs."""
        if isinstance(cause, StuckError) or is_core_dead(cause):
            _end(f"wandb-core has failed: {cause!r}")
        return self.server.translate(cause)

    def _writing(self) -> list[Session]:
        return [session for session in list(self.sessions.values()) if session.may_write()]

    def _rest(self, session: Session) -> None:
        try:
            session.rest()
        except Exception as cause:  # noqa: BLE001 - the next round tries again
            if isinstance(self.explain(cause), RunLostError):
                self.abandon(session.id)


def main() -> NoReturn:
    parent = Parent()  # whatever the SDK prints now goes to the log
    _keep_api_files_here()
    spawn("parent", _follow, parent)
    runs = Runs(next(parent.messages(Project)))
    spawn("housekeeping", _keep_house, runs)
    for request in parent.messages(Request):
        spawn("request", _answer, runs, request, parent)  # the daemon makes only a few at once
    _follow(parent)


def _answer(runs: Runs, request: Request, parent: Parent) -> None:
    try:
        session = runs.sessions.get(request.run or "")
        if request.run and session is None:
            raise RunLostError(f"the run {request.run} was abandoned")
        method = getattr(session or runs, request.method)
        parameters = inspect.signature(method).parameters.values()
        arguments = [
            msgspec.convert(argument, parameter.annotation)
            for argument, parameter in zip(request.arguments, parameters, strict=True)
        ]
        with session.lock if session else contextlib.nullcontext():
            result = method(*arguments)
        parent.send(Reply(request.number, result, runs.server.queries))
    except Exception as cause:  # noqa: BLE001 - the daemon decides what to do about it
        error = runs.explain(cause)
        told = (type(error).__name__, error.problem, error.remedy)
        pause = getattr(error, "retry_after", 0.0)
        parent.send(Reply(request.number, None, runs.server.queries, told, pause))


def _keep_api_files_here() -> None:
    # The SDK's read API makes a directory for each run under the temporary directory.
    tempfile.tempdir = os.getcwd()


def _follow(parent: Parent) -> NoReturn:
    parent.is_gone.wait()
    _end("the daemon has ended")


def _keep_house(runs: Runs) -> NoReturn:
    while True:
        time.sleep(_HOUSEKEEPING_SECONDS)
        try:
            runs.rest_idle_runs()
        except StuckError as error:
            _end(str(error))
        if _memory(os.getpid()) > _MOST_MEMORY or _disk() > _MOST_DISK:
            _end("it grew too large")


def _memory(process: int) -> int:
    """The resident bytes of a process and its children; 0 where there is no /proc."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(_memory, children))


def _disk() -> int:
    try:
        return sum(path.lstat().st_size for path in Path().rglob("*.*"))
    except OSError:
        return 0  # a run's files were removed meanwhile, so the next look will tell


def _end(reason: str) -> NoReturn:
    """Leave without the SDK's exit hooks, which would flush and finish every open run."""
    os.write(2, f"{reason}\n".encode())
    os._exit(0)


if __name__ == "__main__":
    main()
