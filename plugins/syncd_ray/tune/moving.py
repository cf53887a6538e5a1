"""Mends the paths that Ray does not, when a sweep is restored in another directory."""

import io
from pathlib import Path
from typing import Any

from ray import cloudpickle

from syncd.store import TEMPORARY_PREFIX

_SEARCH_STATES = ("basic-variant-state-*.json", "search_gen_state-*.json")


def repoint_search(root: Path, filesystem: Any, experiment: str) -> None:
    """Trials that are yet to be made take their place from the search's state, which is a pickle.

    `root` has the files. `Tuner.restore` is about to load them from `experiment` in `filesystem`.
    """
    for pattern in _SEARCH_STATES:
        if newest := max(root.glob(pattern), default=None):
            pickler = _Repointer(mended := io.BytesIO(), filesystem, experiment)
            pickler.dump(cloudpickle.loads(newest.read_bytes()))
            if pickler.has_moved:
                partial = newest.with_name(TEMPORARY_PREFIX + newest.name)
                partial.write_bytes(mended.getvalue())
                partial.replace(newest)


class _Repointer(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, filesystem: Any, experiment: str) -> None:
        super().__init__(file)
        self.has_moved = False
        self._filesystem, self._path = filesystem, Path(experiment)

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "StorageContext" and (
            Path(value.experiment_fs_path) != self._path
            or value.storage_filesystem.type_name != self._filesystem.type_name
        ):
            value.storage_filesystem = value.syncer.storage_filesystem = self._filesystem
            value.storage_fs_path = str(self._path.parent)
            value.experiment_dir_name = self._path.name
            self.has_moved = True
        return super().reducer_override(value)
