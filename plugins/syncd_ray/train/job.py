"""One run of Ray Train's controller, with its daemon."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyarrow import fs

import syncd
from syncd.errors import UsageError
from syncd.metrics import State
from syncd_ray import markers, media, private, summary
from syncd_ray.files import RESULTS, Facts, Results, write_facts
from syncd_ray.log import Once, log
from syncd_ray.options import Options
from syncd_ray.plain import plain

if TYPE_CHECKING:
    from syncd.status import Status

_CHECKPOINT = "checkpoint_dir_name"


class TrainJob:
    """Only the constructor and `open` raise. After them, no failure of syncd reaches Train."""

    def __init__(self, options: Options, context: Any) -> None:
        self._options = options
        self._storage = storage = context.run_config.storage_context
        self._is_local = isinstance(storage.storage_filesystem, fs.LocalFileSystem)
        self._scratch: Path | None = None
        self.root = self._choose_root()
        name = storage.experiment_dir_name
        self._facts = Facts(name, name, "running", config=plain(context.train_loop_config or {}))
        self._results = Results(self.root)
        self.guard = Once().guard
        self._checkpoints: Any = None
        """Train's checkpoint manager, from the first start of the workers on."""

        self._reached = dict(_checkpoints_in(self.root / RESULTS))
        self._iteration = self._since_start = 0
        settings = {"experiment": None if options.to else name, **options.daemon}
        self.daemon = syncd.DaemonProcess(
            self.root, **settings | {"to": options.to, "track": options.track, "single_run": True}
        )

    def open(self) -> None:
        write_facts(self.root, self._facts)
        self._results.flush()
        self.daemon.start()
        self.daemon.begin_attempt(self.root)

    def start(self) -> None:
        """The workers are about to be given their checkpoint."""
        self._since_start = 0

    def find_checkpoints(self, worker_group: Any) -> None:
        with self.guard("find the checkpoint that the workers start from"):
            self._checkpoints = private.checkpoint_manager_of(worker_group)
            latest = self._checkpoints.latest_checkpoint_result
            self._iteration = self._iteration_of(latest.checkpoint) if latest else 0

    def add_report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        """Train calls this only once every worker has reported, so all shards are written."""
        self._iteration += 1
        self._since_start += 1
        name = self._name(checkpoint) if checkpoint else None
        row = {"training_iteration": self._iteration, "timestamp": time.time()}
        with self.guard("write a result"):
            ours = {"iterations_since_restore": self._since_start, _CHECKPOINT: name}
            row |= plain(metrics, self._save_media) | ours
            self._results.append(row)
        if name:
            self._reached[name] = self._iteration
            with self.guard("mark a checkpoint as whole"):
                self._mark(checkpoint, row)

    def poll(self) -> None:
        if self._results.unwritten:
            with self.guard("write a result"):
                self._results.flush()

    def close(self, state: State) -> None:
        with self.guard("record the end of the job"):
            self._facts.state = state
            self._results.flush()
            write_facts(self.root, self._facts)
        with self.guard("make the last pass"):
            log.info("syncd: making the last pass")
            self.daemon.announce(self.root, state)
            status = self._finish(self.daemon.settings.grace if state == "paused" else None)
            if lost := self._results.lost + self._results.unwritten:
                status = summary.with_problem(status, f"{lost} results could not be written")
            summary.report(status, self._options.to, self.root)
            if self._scratch and status.is_safe:
                shutil.rmtree(self._scratch)

    def _choose_root(self) -> Path:
        if self._is_local:
            return Path(self._storage.experiment_fs_path).resolve()
        if self._options.to:
            raise UsageError(
                "to= needs a local storage_path, since Ray itself writes to this one",
                "give storage_filesystem=syncd_ray.local_first(STORE), or leave out to=",
            )
        self._scratch = Path(tempfile.mkdtemp(prefix="syncd-train-")).resolve()
        return self._scratch

    def _mark(self, checkpoint: Any, row: dict[str, Any]) -> None:
        if self._options.to or not self._is_local:
            markers.write(checkpoint.filesystem, checkpoint.path, markers.Marker(row))

    def _iteration_of(self, checkpoint: Any) -> int:
        """By the log of results, or by its marker if that log went with an earlier node."""
        if (name := self._name(checkpoint)) in self._reached:
            return self._reached[name]
        marker = markers.read(checkpoint.filesystem, checkpoint.path)
        return int(marker.result["training_iteration"]) if marker else 0

    def _finish(self, grace: float | None) -> "Status":
        return self.daemon.stop(grace)

    def _name(self, checkpoint: Any) -> str:
        return str(checkpoint.path).removeprefix(f"{self._storage.experiment_fs_path}/")

    def _save_media(self, value: Any) -> str | None:
        with self.guard(f"keep a {type(value).__name__} of a result"):
            return media.save(value, self.root, self._options.media)
        return None


def _checkpoints_in(results: Path) -> Iterator[tuple[str, int]]:
    """Each with its iteration, which Train itself does not record."""
    with contextlib.suppress(FileNotFoundError), results.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if name := (row := json.loads(line))[_CHECKPOINT]:
                    yield name, int(row["training_iteration"])
