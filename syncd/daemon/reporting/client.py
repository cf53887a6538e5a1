"""The client behind `syncd status` and `syncd flush`. It reads the report and the root."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from syncd.capture.root import join
from syncd.config.units import format_age
from syncd.daemon.reporting.coverage import Comparer
from syncd.daemon.reporting.flush_requests import FlushRequest
from syncd.daemon.reporting.report import MOST_LISTED, REPORT_FILE, Report, TrialReport, read_record
from syncd.daemon.state import locked_since, state_directory
from syncd.errors import UsageError
from syncd.snapshotter import Waiting
from syncd.status import Status

DaemonState = Literal["running", "starting", "stuck", "stopped", "dead", "absent"]

_SILENT_SECONDS = 10.0
_PATIENCE_SECONDS = 120.0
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
    rests_on_settle_time: bool = False
    trials: tuple[TrialReport, ...] = ()


class StatusClient:
    """Looking only reads files, so a daemon that is stuck cannot hold it up."""

    def __init__(self, root: Path, state: Path | None) -> None:
        self.root = root
        self.state_dir = state_directory(root, state)
        self._upload = (0, 0)
        if not os.path.isdir(root) and not os.path.exists(self.state_dir / REPORT_FILE):
            raise UsageError(f"the root {root} is not a directory", "give the one that is watched")

    def look(self) -> StatusView:
        heartbeat, report = self.listen()
        view = StatusView(
            safe=False, daemon=heartbeat, root=str(self.root), state_dir=str(self.state_dir)
        )
        if report is None:
            return view
        comparer = Comparer(self.root)
        trials = _with_changes(report, comparer.changes(report), heartbeat)
        problems = [*report.problems]
        problems += [
            f"cannot look for changes in {path}: {error}"
            for path, error in comparer.unreadable().items()
        ]
        if not os.path.isdir(self.root) and report.coverage:
            problems.append(f"cannot look for changes in {self.root}, which is gone")
        is_safe = replace(report, trials=trials, problems=tuple(problems)).is_safe
        return replace(
            view,
            safe=is_safe and heartbeat.state in ("running", "stopped"),
            store=report.store,
            snapshot=report.snapshot,
            upload=report.upload if heartbeat.state == "running" else (0, 0),
            problems=tuple(problems),
            rests_on_settle_time=report.rests_on_settle_time,
            trials=trials,
        )

    def flush(self, timeout: float | None = None) -> Status:
        """Have the daemon flush. Without its answer, the verdict is that of `look`."""
        end = math.inf if timeout is None else time.monotonic() + timeout
        cause = None
        if self.listen()[0].is_alive:
            with FlushRequest(self.state_dir) as request:
                cause = self._wait(request, end)
                if (reply := request.reply()) is not None:
                    return reply
        view = self.look()
        if not view.safe and not cause:
            cause = f"the daemon is {view.daemon.describe(view.state_dir)}"
        return Status(
            snapshot=view.snapshot,
            waiting=tuple(item for trial in view.trials for item in trial.waiting),
            runs={trial.name: list(trial.runs) for trial in view.trials},
            problems=(cause, *view.problems) if cause and not view.safe else (),
            rests_on_settle_time=view.rests_on_settle_time,
        )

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
        state: DaemonState = "running" if time.time() - heard_at < _SILENT_SECONDS else "stuck"
        if report.has_ended or locked is None:
            state = "stopped" if report.has_ended else "dead"
        return Heartbeat(state, heard_at, report.pid, report.host), report

    def _is_root_of(self, report: Report) -> bool:
        with suppress(OSError):
            if self.root.stat().st_ino == report.root_inode:
                return True
        return str(self.root) == report.root

    def _wait(self, request: FlushRequest, end: float) -> str | None:
        """Returns why no reply is to be expected, unless the daemon's state tells that."""
        listened_at = time.monotonic()
        while request.reply() is None:
            if time.monotonic() >= end:
                return "the flush did not end within --timeout"
            if time.monotonic() - listened_at >= _LISTEN_SECONDS:
                heartbeat, report = self.listen()
                listened_at, self._upload = time.monotonic(), report.upload if report else (0, 0)
                silence = time.time() - (heartbeat.heard_at or 0)
                if not heartbeat.is_alive or (
                    heartbeat.state == "stuck" and silence > _PATIENCE_SECONDS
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
