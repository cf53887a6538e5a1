"""Ray's `experiment_state-*.json`. Each driver writes its own, and the greatest name counts."""

import fnmatch
import itertools
import shutil
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray.tune.experiment import Trial

import syncd
from syncd.base import Backoff, spawn

STATE_FILES = "experiment_state-*.json"

_LOOKS = Backoff(0.2, 30)


def newest_of(names: Iterable[str]) -> str | None:
    return max(fnmatch.filter(names, STATE_FILES), default=None)


def read_newest(filesystem: Any, experiment: str) -> bytes:
    """Empty if there is none."""
    entries = filesystem.get_file_info(fs.FileSelector(experiment, allow_not_found=True))
    if not (name := newest_of(entry.base_name for entry in entries)):
        return b""
    with filesystem.open_input_stream(f"{experiment}/{name}") as file:
        return bytes(file.read())


def unstage(trial: Trial) -> None:
    """Ray stages the states of earlier drivers too, and would copy them back every few seconds.

    Call before its first copy, which fails on a file that vanishes.
    """
    for state in _staging_of(trial).glob(STATE_FILES):
        state.unlink()


class Retirement:
    """Removes the states of earlier drivers, which keep their checkpoints in every snapshot.

    It waits until the store has this driver's, so that no snapshot is without one. The `surplus`
    checkpoints go then too, since the daemon passes on the deletion only of what it has seen.
    """

    def __init__(
        self, root: Path, trials: Sequence[Trial], url: str, surplus: Sequence[str]
    ) -> None:
        self._root, self._staging, self._url = root, _staging_of(trials[0]), url
        self._ids = [trial.trial_id.encode() for trial in trials]
        self._surplus = surplus
        self._is_hurried, self._is_over = threading.Event(), threading.Event()
        self._thread = spawn("retirement", self._run)

    @property
    def is_pending(self) -> bool:
        return self._thread.is_alive()

    def close(self, patience: float) -> None:
        self._is_hurried.set()
        self._thread.join(patience)
        self._is_over.set()

    def _run(self) -> None:
        for tries in itertools.count(1):
            if self._is_over.is_set() or self._try():
                return
            if self._is_hurried.wait(_LOOKS.pause(tries)):
                self._is_over.wait(_LOOKS.first)

    def _try(self) -> bool:
        try:
            if not (own := newest_of(path.name for path in self._staging.iterdir())):
                return False
            others = (path for path in self._root.glob(STATE_FILES) if path.name != own)
            if earlier := list(filter(self._is_of_this_sweep, others)):
                with syncd.Store(self._url) as store:
                    if not store.snapshot().lookup(own):
                        return False
            for path in earlier:
                path.unlink()
            for checkpoint in self._surplus:
                shutil.rmtree(checkpoint, ignore_errors=True)
        except (OSError, syncd.SyncdError):
            return False  # the daemon reports what is wrong with the store or the disk
        return True

    def _is_of_this_sweep(self, state: Path) -> bool:
        """Ray lets sweeps of one name share a directory, and another's state is all it has."""
        content = state.read_bytes()
        return any(trial_id in content for trial_id in self._ids)


def _staging_of(trial: Trial) -> Path:
    return Path(trial.local_path).parent
