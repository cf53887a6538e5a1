"""One W&B run inside the worker. It is open in the SDK only while there is something to write."""

import json
import shutil
import tempfile
import threading
import time
from typing import Any

import msgspec
import wandb

from syncd.metrics import Checkpoint, Claim, Details, Extras, Receipt, Row, RowRefusedError, RunView
from syncd_wandb import artifacts
from syncd_wandb.extras import Summary, publish
from syncd_wandb.history import ATTEMPT, ROW, History
from syncd_wandb.media import as_value
from syncd_wandb.server import Server, is_failed_query

_RECORD = "_syncd"
_RESERVED = frozenset({"", "_step", "_runtime", "_timestamp", "_wandb", ROW, ATTEMPT, _RECORD})
_LARGEST_ROW = 9_000_000  # the SDK silently drops a row of ten million bytes
_WAIT_SECONDS = 30

# The queries that the SDK makes for each. A test counts them.
_TO_OPEN, _TO_CONFIGURE, _TO_CLOSE, _TO_NOTE = 3, 1, 2, 8

_SETTINGS = {
    # Nothing about this machine or this program: the trainer may be on another host altogether.
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "program": "syncd",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    # The journal is the spool.
    "symlink": False,
    "x_skip_transaction_log": True,
    "x_file_stream_retry_wait_min_seconds": 0.5,
    "x_file_stream_retry_wait_max_seconds": 4,
    "finish_timeout": _WAIT_SECONDS,
    "finish_timeout_raises": True,
    "init_timeout": _WAIT_SECONDS,
    "stop_fn": lambda: None,  # the Stop button would interrupt the worker, and so every run
}
_opening = threading.Lock()


class StuckError(Exception):
    """The SDK may go on writing to a run that it should have dropped."""


class _Record(msgspec.Struct):
    """What syncd keeps in the run's config."""

    claim: Claim | None = None
    fingerprint: str = ""
    paused: bool = False

    axes: dict[str, str] = {}
    """The x-axis of each key or pattern. Opening a run forgets the axes that it had."""


class Session:
    def __init__(self, server: Server, run_id: str, name: str) -> None:
        self.id = run_id
        self.lock = threading.RLock()
        self.used_at = 0.0
        self.surveyed: Any = None
        self._server = server
        self._name = name
        self._details: Details | None = None
        self._record = _Record()
        self._history = History(server.spend)
        self._shown: Any = None
        self._summary: Summary | None = None
        self._run: Any = None
        self._directory: str | None = None

    def may_write(self) -> bool:
        """Whether the SDK holds the run."""
        return self._run is not None

    def inspect(self) -> RunView:
        return self._view_of(self._server.fetch(self.id))

    def recall(self) -> RunView | None:
        shown, self.surveyed = self.surveyed, None
        return self._view_of(shown) if shown else None

    def _view_of(self, shown: Any) -> RunView:
        self._shown = shown
        self._history.see(shown)
        record = _record_of(self._shown)
        if not self.may_write():
            self._record = record
        state = self._shown.state
        return RunView(
            claim=record.claim,
            length=self._history.length,
            ended=state if state in {"finished", "failed"} else None,
            fingerprint=record.fingerprint,
            stored=self._history.stored,
            counted=self._history.is_counted,
        )

    def read_back(self, start: int) -> tuple[list[Receipt], int | None]:
        return self._history.read_back(start)

    def claim(self, claim: Claim) -> None:
        # Not through the SDK's run, which fixes its offsets when it opens, while the previous
        # sender may still be writing.
        shown = self._server.fetch(self.id)
        self._server.spend(1)
        self._record.claim = claim
        if self._run is not None:
            self._configure()
        earlier = _record_of(shown).claim
        if earlier and earlier.sender != claim.sender:
            self._history.take_over()
            self._summary = None
        shown.config[_RECORD] = msgspec.to_builtins(self._record)
        shown._summary = {}  # or `update` would write the summary that it read over a newer one
        shown.update()

    def send(self, rows: list[Row]) -> int:
        for taken, row in enumerate(rows):
            values = {_name(key): _value(value) for key, value in row.values.items()}
            if (size := len(json.dumps(values))) > _LARGEST_ROW:
                if taken:
                    return taken
                raise RowRefusedError(f"it has {size:,} bytes, and W&B takes {_LARGEST_ROW:,}")
            run, axis = self._open(), _name(row.step_key)
            values |= {_name(key): as_value(media) for key, media in row.media.items()}
            self._plot_against(axis, values)
            ours = {ROW: f"{row.id:x}", ATTEMPT: row.attempt, "_timestamp": row.time}
            run.log({axis: row.step} | values | ours, step=row.position, commit=True)
            self._history.expect(row)
        return len(rows)

    def update(self, details: Details) -> None:
        self._details = details
        self._record.fingerprint = details.fingerprint
        self._record.paused = details.state == "paused"
        if details.step_key and self._run is None:
            self._record.axes.setdefault("*", _name(details.step_key))
        if details.state in {"finished", "failed"}:
            # Whether closing a run ends it is fixed when it is opened.
            self._close()
            self._open(ending=True)
            self._close(exit_code=int(details.state == "failed"))
        elif self._run is None or self._shown.state in {"finished", "failed"}:
            self._close()
            self._open()
        else:
            self._configure()
            for label, value in self._labels().items():
                if label in {"name", "notes", "tags"} and value not in (
                    None, getattr(self._run, label)
                ):  # fmt: skip
                    setattr(self._run, label, value)

    def note(self, checkpoint: Checkpoint) -> None:
        artifact = artifacts.reference(f"checkpoint-{self.id}", checkpoint)
        self._server.spend(_TO_NOTE)
        self._open().log_artifact(artifact)
        try:
            artifact.wait(timeout=_WAIT_SECONDS)
        except Exception as error:
            if not is_failed_query(error):  # that is only the look-up which follows a good save
                raise

    def refer(self, checkpoint: Checkpoint) -> None:
        artifact = artifacts.reference(f"checkpoint-{self.id}", checkpoint)
        artifacts.save(self._server, self.id, artifact)

    def printed(self) -> dict[str, int]:
        return self._our_summary().printed

    def show(self, extras: Extras) -> None:
        summary = self._our_summary()
        changes = summary.changes(extras)
        if self._run is None and self._shown.state in {"finished", "failed"} and not extras.is_last:
            if changes:  # opening the run would make it a running one
                self._server.spend(1)
                summary.write(self._server.fetch(self.id), changes)
            return
        if self._run is None and not (changes or extras.printed):
            return  # samples are not worth the queries
        run = self._open()
        summary.write(run, changes)
        for sample in extras.samples:
            publish(run, sample)
        for printed in extras.printed:
            summary.print(run, printed)

    def _our_summary(self) -> Summary:
        self._summary = self._summary or Summary(self._shown.summary_metrics)
        return self._summary

    def rest(self) -> None:
        """Close the run without ending it."""
        with self.lock:
            if self._run is None:
                return
            if _record_of(self._server.fetch(self.id)).claim != self._record.claim:
                self.drop()  # closing would write our config and summary over the new sender's
            else:
                self._run.mark_preempting()  # or W&B would call the silence a crash
                self._close()

    def drop(self) -> None:
        """Have the SDK forget the run and what it has not sent. It has no public way to."""
        if self._directory is None:
            return
        run, library = self._run, wandb.setup()
        try:
            if run is not None:
                library.remove_active_run(run)
                run._run_status_checker.join()
                run._run_messages.stop(timeout=0)
                run._unregister_telemetry_import_hooks(self.id)
            library.assert_service().inform_finish(self.id)
        except Exception as error:
            raise StuckError(f"cannot drop the run {self.id}: {error!r}") from error
        self._forget()
        self._summary = None

    def _open(self, *, ending: bool = False) -> Any:
        self.used_at = time.monotonic()
        if self._run is None:
            self._server.spend(_TO_OPEN + _TO_CONFIGURE)
            self._directory = tempfile.mkdtemp(prefix="run-")
            project = self._server.project
            try:
                with _opening:
                    self._run = wandb.init(
                        entity=project.entity,
                        project=project.name,
                        id=self.id,
                        resume="allow",
                        reinit="create_new",
                        dir=self._directory,
                        config=self._config(),
                        allow_val_change=True,
                        settings=wandb.Settings(**_SETTINGS, x_update_finish_state=ending),
                        **self._labels(),
                    )
            except Exception:
                self.drop()  # or the id would stay in use
                raise
            for key, axis in self._record.axes.items():
                self._run.define_metric(key, step_metric=axis, step_sync=False)
        return self._run

    def _close(self, exit_code: int = 0) -> None:
        if self._run is not None:
            self._server.spend(_TO_CLOSE)
            try:
                self._run.finish(exit_code=exit_code)
            finally:
                self._forget()

    def _forget(self) -> None:
        shutil.rmtree(self._directory or "", ignore_errors=True)
        self._run = self._directory = None

    def _configure(self) -> None:
        self._server.spend(_TO_CONFIGURE)
        self._run.config.update(self._config(), allow_val_change=True)

    def _config(self) -> dict[str, Any]:
        config = self._details.config if self._details else {}
        settings = {_name(key): _value(value) for key, value in config.items()}
        return settings | {_RECORD: msgspec.to_builtins(self._record)}

    def _labels(self) -> dict[str, Any]:
        project, details = self._server.project, self._details or Details(self._name)
        tags = [_value(tag)[:64] for tag in (*project.tags, *details.tags) if tag]
        group = project.group or details.group
        return {
            "name": _value(details.name)[-128:],
            "group": _value(group)[:128] if group else None,
            "job_type": project.job_type,
            "notes": _value("\n\n".join(filter(None, (project.notes, details.notes))) or None),
            # Tags that people have added in W&B stay.
            "tags": tuple(dict.fromkeys([*(self._shown.tags or ()), *tags])) or None,
        }

    def _plot_against(self, axis: str, values: dict[str, Any]) -> None:
        """The first axis serves every key, except those that come with another."""
        first, is_changed = self._record.axes.get("*"), False
        for key in ["*"] if first is None else values if axis != first else ():
            if key != axis and key not in self._record.axes and (key == "*" or "*" not in key):
                self._record.axes[key] = axis
                self._run.define_metric(key, step_metric=axis, step_sync=False)
                is_changed = True
        if is_changed:
            self._configure()


def _record_of(run: Any) -> _Record:
    try:
        return msgspec.convert(run.config.get(_RECORD), _Record)
    except msgspec.ValidationError:
        return _Record()


def _name(key: str) -> str:
    return f"trainer/{key}" if key in _RESERVED else str(_value(key))


def _value(value: Any) -> Any:
    """Text that is not UTF-8, and integers beyond 64 bits, do not get through wandb-core."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and abs(value) >= 2**63:
        return float(str(value))
    return value
