"""The client behind `syncd status` and `syncd flush`. It reads the report and the root."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from syncd.base.paths import join
from syncd.base.records import read_record
from syncd.base.timing import Deadline, Timings
from syncd.config.units import format_age
from syncd.daemon.reporting.coverage import Comparer
from syncd.daemon.reporting.flush_requests import FlushRequest
from syncd.daemon.reporting.report import MOST_LISTED, REPORT_FILE, Report, TrialReport
from syncd.daemon.state import locked_since, state_directory
from syncd.errors import UsageError
from syncd.status import Status, Waiting

DaemonState = Literal["running", "starting", "stuck", "stopped", "dead", "absent"]

_LISTEN_SECONDS = 0.5
_POLL_SECONDS = 0.05


class Heartbeat(Struct, frozen=True):
    state: DaemonState

    heard_at: float | None = None
    """Its last sign of life."""

    pid: int | None = None
    host: str | None = None

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "starting", "stuck")

    def describe(self, state_dir: str) -> str:
        """Worded to follow "the daemon is"."""
        age = format_age(time.time() - (self.heard_at or 0))
        process = f"pid {self.pid} on {self.host}"
        return {
            "running": f"running ({process})",
            "starting": f"starting (since {age})",
            "stuck": f"stuck, last heard from {age} ({process}); restart it",
            "stopped": f"not running: it stopped {age}",
            "dead": f"not running: it died about {age}, without a last pass; start it again",
            "absent": f"not running, and none has left a report in {state_dir}; "
            "start `syncd watch`, or give the --state that it has",
        }[self.state]


class StatusView(Struct, frozen=True, kw_only=True):
    """What `syncd status --json` prints."""

    safe: bool
    daemon: Heartbeat
    root: str
    state_dir: str
    store: str | None = None
    snapshot: int | None = None
    upload: tuple[int, int] = (0, 0)
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rests_on_settle_time: bool = False
    trials: tuple[TrialReport, ...] = ()


class StatusClient:
    """Looking only reads files, so a daemon that is stuck cannot hold it up."""

    def __init__(self, root: Path, state: Path | None, timings: Timings = Timings()) -> None:  # noqa: B008
        self._timings = timings
        self.root = root
        self.state_dir = state_directory(root, state)
        self._upload = (0, 0)
        if not os.path.isdir(root) and not os.path.exists(self.state_dir / REPORT_FILE):
            raise UsageError(f"the root {root} is not a directory", "give the one that is watched")

    def look(self) -> StatusView:
        heartbeat, report = self.listen()
        status, trials = self._compare(heartbeat, report)
        return StatusView(
            safe=status.is_safe and heartbeat.state in ("running", "stopped"),
            daemon=heartbeat,
            root=str(self.root),
            state_dir=str(self.state_dir),
            store=report.store if report else None,
            snapshot=status.snapshot,
            upload=report.upload if report and heartbeat.state == "running" else (0, 0),
            problems=status.problems,
            warnings=status.warnings,
            rests_on_settle_time=status.rests_on_settle_time,
            trials=trials,
        )

    def flush(self, timeout: float | None = None, *, is_final: bool = False) -> Status:
        """Have the daemon flush. Without its answer, the verdict is that of `look`."""
        cause = None
        if self.listen()[0].is_alive:
            with FlushRequest(self.state_dir, is_final=is_final) as request:
                cause = self._wait(request, Deadline(timeout))
                if (reply := request.reply()) is not None:
                    return reply
        heartbeat, report = self.listen()
        status, _ = self._compare(heartbeat, report)
        if status.is_safe and heartbeat.state in ("running", "stopped") and not cause:
            return status
        cause = cause or f"the daemon is {heartbeat.describe(str(self.state_dir))}"
        return replace(status, problems=(cause, *status.problems))

    def _compare(
        self, heartbeat: Heartbeat, report: Report | None
    ) -> tuple[Status, tuple[TrialReport, ...]]:
        """The report, with what has changed in the root since."""
        if report is None:
            return Status(), ()
        comparer = Comparer(self.root)
        trials = _with_changes(report, comparer.changes(report), heartbeat)
        unreadable = comparer.unreadable().items()
        problems = [
            *report.problems,
            *(f"cannot look for changes in {p}: {why}" for p, why in unreadable),
        ]
        if not os.path.isdir(self.root) and report.coverage:
            problems.append(f"cannot look for changes in {self.root}, which is gone")
        return replace(report, trials=trials, problems=tuple(problems)).status(), trials

    def upload_progress(self) -> tuple[int, int]:
        return self._upload

    def listen(self) -> tuple[Heartbeat, Report | None]:
        path = self.state_dir / REPORT_FILE
        try:
            # The lock first: a daemon writes its last report before it lets go.
            locked = locked_since(self.state_dir)
            report = read_record(path, Report)
            heard_at = path.stat().st_mtime if report else 0.0
        except OSError as error:
            raise UsageError(
                f"cannot read the state in {self.state_dir}: {error.strerror}",
                "run this as the daemon's user, with the daemon's --state",
            ) from None
        if locked is not None and heard_at < locked:
            return Heartbeat("starting", locked), report
        if report and not self._is_root_of(report):
            raise UsageError(
                f"the state in {self.state_dir} is that of {report.root}, not of {self.root}",
                "give that root, or the --state of this one",
            )
        if report is None:
            return Heartbeat("absent"), None
        state: DaemonState = "running" if time.time() - heard_at < self._timings.silent else "stuck"
        if report.has_ended or locked is None:
            state = "stopped" if report.has_ended else "dead"
        return Heartbeat(state, heard_at, report.pid, report.host), report

    def _is_root_of(self, report: Report) -> bool:
        with suppress(OSError):
            if self.root.stat().st_ino == report.root_inode:
                return True
        return str(self.root) == report.root

    def _wait(self, request: FlushRequest, deadline: Deadline) -> str | None:
        """Returns why no reply is to be expected, unless the daemon's state tells that."""
        listened_at = time.monotonic()
        while request.reply() is None:
            if deadline.is_over():
                return "the flush did not end within --timeout"
            if time.monotonic() - listened_at >= _LISTEN_SECONDS:
                heartbeat, report = self.listen()
                listened_at, self._upload = time.monotonic(), report.upload if report else (0, 0)
                silence = time.time() - (heartbeat.heard_at or 0)
                if not heartbeat.is_alive or (
                    heartbeat.state == "stuck" and silence > self._timings.without_progress
                ):
                    break
            time.sleep(_POLL_SECONDS)
        return None


def _with_changes(
    report: Report, changes: dict[str, list[str]], heartbeat: Heartbeat
) -> tuple[TrialReport, ...]:
    since = "the last pass" if heartbeat.is_alive else "the daemon ended"
    trials = {trial.name: trial for trial in report.trials}
    for directory, paths in changes.items():
        name = join(report.trial or "", directory)
        trial = trials.get(name, TrialReport(name=name))
        told = tuple(f"{item.path}/" for item in trial.waiting)
        news = [
            Waiting(name, path, f"has changed since {since}")
            for path in paths
            if not f"{path}/".startswith(told)
        ]
        trials[name] = replace(
            trial,
            state="waiting" if trial.state == "safe" else trial.state,
            waiting=(*trial.waiting, *news)[:MOST_LISTED],
            waiting_count=trial.waiting_count + len(news),
        )
    return tuple(trials[name] for name in sorted(trials))
