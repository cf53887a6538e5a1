"""Passes what only a supervisor knows about trials on to the two pipelines."""

import os
from collections.abc import Mapping
from pathlib import Path

from syncd.daemon.components import Components
from syncd.errors import UsageError
from syncd.metrics import State

TrialDirectory = str | os.PathLike[str]

_STATES = ("running", "paused", "finished", "failed")


class Attempts:
    """An attempt is counted by the runs and takes the stored trial over, each in its own time."""

    def __init__(self, parts: Components) -> None:
        self._components = parts

    def count(self, trial: TrialDirectory) -> None:
        self._components.scanner.scan()  # so that it follows the rows of files that are new
        self._components.metrics.begin_attempt(self._name(trial))

    def is_counted(self, trial: TrialDirectory) -> bool:
        return self._components.metrics.has_heard(self._name(trial))

    def take_over(self, trial: TrialDirectory) -> None:
        if self._components.snapshots:
            self._components.snapshots.take_over(self._directory(trial))

    def is_taken_over(self, trial: TrialDirectory) -> bool:
        if not (service := self._components.snapshots):
            return True
        if not (writer := service.writer):
            return False
        record = writer.head.trial(self._name(trial))
        owner = record.owners.get(self._components.settings.node_rank) if record else None
        return owner is not None and owner.writer == writer.name

    def announce(self, trial: TrialDirectory, state: State) -> None:
        if state not in _STATES:
            raise UsageError(f"{state!r} is not a state", f"give one of {', '.join(_STATES)}")
        self._components.scanner.scan()
        self._components.metrics.announce(self._name(trial), state)

    def annotate(self, trial: TrialDirectory, notes: Mapping[str, str]) -> None:
        if (service := self._components.snapshots) and service.snapshotter:
            service.snapshotter.annotate(self._directory(trial), notes)

    def _name(self, trial: TrialDirectory) -> str:
        return self._components.stored_name(self._directory(trial))

    def _directory(self, trial: TrialDirectory) -> str:
        root = self._components.settings.root
        path = Path(root, trial).resolve()
        if not path.is_relative_to(root):
            raise UsageError(f"the trial {path} is not in {root}", "give a directory of the root")
        return "" if path == root else str(path.relative_to(root))
