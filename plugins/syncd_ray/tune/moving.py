"""Mends the paths that Ray does not, when a sweep is restored in another directory."""

import io
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.experiment import Trial

from syncd.store import TEMPORARY_PREFIX

_SEARCH_STATES = ("basic-variant-state-*.json", "search_gen_state-*.json")


def repoint_checkpoint(trial: Trial, root: Path) -> None:
    """Ray mends the paths of a trial's own checkpoints, not a donor's."""
    if checkpoint := trial.checkpoint:
        here = root.joinpath(*Path(checkpoint.path).parts[-2:])
        if here.is_dir():
            checkpoint.path = str(here)


def repoint_search(root: Path) -> None:
    """Trials that are yet to be made take their place from the search's state, which is a pickle.

    `Tuner.restore` is about to load the same file.
    """
    for pattern in _SEARCH_STATES:
        if newest := max(root.glob(pattern), default=None):
            pickler = _Repointer(mended := io.BytesIO(), root)
            pickler.dump(cloudpickle.loads(newest.read_bytes()))
            if pickler.has_moved:
                partial = newest.with_name(TEMPORARY_PREFIX + newest.name)
                partial.write_bytes(mended.getvalue())
                partial.replace(newest)


class _Repointer(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, root: Path) -> None:
        super().__init__(file)
        self.has_moved = False
        self._root = root

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "StorageContext" and value.experiment_fs_path != str(self._root):
            value.storage_fs_path = str(self._root.parent)
            value.experiment_dir_name = self._root.name
            self.has_moved = True
        return super().reducer_override(value)
