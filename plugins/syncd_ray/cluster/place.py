"""The settings of `local_first`, and where things are on a node's disk."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ray

import syncd
from syncd.errors import UsageError
from syncd.store import Experiment, Snapshot

EXPERIMENT_NOTE = "ray experiment"
"""The root's note of the name that Ray knows the experiment by."""

_MOST_RESERVED_BYTES = 10 << 30


@dataclass(frozen=True)
class Place:
    store: str
    local_dir: str | None
    keep_local: int

    @property
    def key(self) -> str:
        return _digest(self.store)

    def folder(self) -> Path:
        """On the caller's node."""
        return self._top() / this_node()

    def make(self, directory: Path) -> None:
        """One in the folder."""
        try:
            self._top().mkdir(0o777 if self.local_dir else 0o700, parents=True, exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"local_first cannot write in {self._top()}: {error.strerror}",
                "give it a local_dir that is writable and has space on every node",
            ) from None

    def part(self, part_id: str) -> Path:
        """Holds what one process has written of one save, under its path in the experiment."""
        return self.folder() / "parts" / part_id

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        self.make(self._top())
        return tempfile.TemporaryDirectory(prefix="scratch-", dir=self._top())

    def describe_part(self, node: str, part_id: str) -> str:
        return f"{self._top()}/{node}/parts/{part_id}"

    def root(self, experiment: Experiment) -> Path:
        """The driver's own files. A store that was emptied does not get the old ones again."""
        return self.folder() / f"root-{_digest(self.store + experiment.id)}"

    def is_short_of_space(self) -> bool:
        folder = self.folder()
        disk = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents))))
        return disk.free < min(disk.total // 10, _MOST_RESERVED_BYTES)

    def open_store(self) -> syncd.Store:
        """Shared by the process, since Ray unpickles a filesystem with every checkpoint."""
        return _store(self.store, os.getpid())

    def reopen_store(self) -> None:
        """A notebook may have emptied it since its last run."""
        _store.cache_clear()

    def check_name(self, snapshot: Snapshot, name: str) -> None:
        """Another experiment would resume from this one's checkpoints."""
        root = snapshot.trial("")
        if root and (held := root.notes.get(EXPERIMENT_NOTE, name)) != name:
            raise UsageError(
                f"{self.store} holds the experiment {held}, not {name}",
                f'give RunConfig(name="{held}") to go on with it, or give local_first a new store',
            )

    def _top(self) -> Path:
        if self.local_dir:
            return Path(self.local_dir).expanduser()
        # /tmp is often in memory.
        temporary = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
        return Path(temporary, f"syncd-ray-{os.getuid()}")


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def lineage(path: str) -> list[str]:
    """From the top down to the path itself."""
    names = path.split("/") if path else []
    return ["/".join(names[:length]) for length in range(1, len(names) + 1)]


@cache
def _store(url: str, _pid: int) -> syncd.Store:
    return syncd.Store(url)


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=6).hexdigest()
