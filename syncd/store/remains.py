"""What is left of a pruned snapshot: those of its checkpoints that the store still has."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from syncd.base import paths
from syncd.base.words import listed
from syncd.store import kept
from syncd.store.draft import Draft
from syncd.store.entries import Directory, Entry
from syncd.store.errors import NoSnapshotError
from syncd.store.format import Manifest
from syncd.store.history import History
from syncd.store.records import Checkpoint, Summary, TrialRecord
from syncd.store.snapshot import Snapshot

_NAMES_SHOWN = 3
_TRIES = 20

_Found = dict[tuple[str, str], tuple[Checkpoint, Snapshot]]
"""By trial and path, with the files."""


class Remains(Snapshot):
    """It cannot pass for a whole snapshot: any question beyond its checkpoints is an error."""

    def __init__(self, history: History, manifest: Manifest, checkpoints: set[str]) -> None:
        super().__init__(history.pages, manifest)
        self.checkpoints = checkpoints
        self._url = history.url

    def __repr__(self) -> str:
        return f"<Remains of snapshot {self.id}>"

    def lookup(self, path: str) -> Entry | None:
        if not (entry := super().lookup(path)):
            self._require_known(path)
        return entry

    def list(self, path: str = "") -> dict[str, Entry]:
        self._require_known(path)
        return super().list(path)

    def walk(self, path: str = "") -> Iterator[tuple[str, Entry]]:
        self._require_known(path)
        return super().walk(path)

    def refusal(self, remedy: str) -> NoSnapshotError:
        left = listed(sorted(self.checkpoints), _NAMES_SHOWN)
        problem = f"snapshot {self.id} of {self._url} was pruned"
        return NoSnapshotError(f"{problem}, and only checkpoints are left of it: {left}", remedy)

    def _require_known(self, path: str) -> None:
        is_a_leaf = not isinstance(super().lookup(path), Directory | None)
        if not is_a_leaf and self.checkpoints.isdisjoint((path, *paths.ancestors(path))):
            raise self.refusal(
                "ask for one of those by its path, or take a whole one from `syncd snapshots`"
            )


def unguarded(snapshot: Snapshot) -> Snapshot:
    """For code that lists a checkpoint's folder only to find the other files of its save."""
    return Snapshot(snapshot.table.pages, snapshot.manifest)


def remains_of(history: History, number: int) -> Remains:
    """Raises NoSnapshotError if nothing is left."""
    found = _Found()
    for _ in range(_TRIES):
        with contextlib.suppress(NoSnapshotError):  # a prune has just moved versions
            found = _find(history, number)
            break
    if not found:
        raise history.no_snapshot(number)
    draft, records = Draft(history.empty, number), defaultdict[str, dict[str, Checkpoint]](dict)
    for (trial, path), (checkpoint, files) in found.items():
        records[trial][path] = checkpoint
        for inner, entry in files.all_entries():
            draft.put(inner, entry)
    for trial, checkpoints in records.items():
        draft.set_trial(trial, TrialRecord(checkpoints=checkpoints))
    summary = Summary(number, f"{history.head.manifest.summary.token}-{number}")
    return Remains(history, draft.manifest(summary), {path for _, path in found})


def _find(history: History, number: int) -> _Found:
    later = [summary.id for summary in history.on_chain() if summary.id > number]
    if not later:
        return {}
    head, found = history.head, _Found()
    # If any later snapshot has a version of that time, the next one does.
    following = history.read_ancestor(head, later[0])
    cutter = kept.Cutter(following)
    for trial, record in following.trials().items():
        for path, checkpoint in record.checkpoints.items():
            if checkpoint.snapshot <= number:
                found[trial, path] = checkpoint, cutter.cut(path)
    for version in kept.versions(head):
        if version.was_in(number):
            found[version.trial, version.path] = version.checkpoint, kept.files_of(head, version)
    return found
