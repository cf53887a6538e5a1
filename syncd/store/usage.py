"""Which trials a store's bytes belong to, and what a prune would give back."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass

from syncd.base import paths
from syncd.store.entries import Content, Directory, Extent, File
from syncd.store.errors import NoSnapshotError
from syncd.store.retention import Retention
from syncd.store.store import Store


@dataclass(frozen=True, slots=True)
class TrialUsage:
    """The last three are stored bytes. A piece that is shared counts once, where it lasts most."""

    trial: str

    files: int = 0
    """Files and links in the newest snapshot, and `size` is their bytes."""

    size: int = 0

    live: int = 0
    """Needed by the newest snapshot."""

    retained: int = 0
    """Needed only by older snapshots that the retention keeps."""

    reclaimable: int = 0
    """Needed only by snapshots that a prune would remove."""


@dataclass(frozen=True, slots=True)
class Usage:
    trials: list[TrialUsage]

    stored: int
    """All packs. Beyond the trials' bytes they hold tables, and what no snapshot names."""


def measure(store: Store, retention: Retention) -> Usage:
    history, head = store._history, store.snapshot()
    removed = store.prune(retention, dry_run=True).removed
    older = [info.id for info in store.snapshots() if info.id < head.id]
    columns = {head.id: "live"} | {n: "retained" for n in older if n not in removed}
    columns |= {n: "reclaimable" for n in older if n in removed}
    counted: set[Extent] = set()
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for number, column in columns.items():
        with contextlib.suppress(NoSnapshotError):  # pruned meanwhile
            snapshot = history.read_ancestor(head, number)
            trials = snapshot.trials()
            for path, entry in snapshot.all_entries():
                if isinstance(entry, Directory):
                    continue
                total = totals[next((p for p in paths.ancestors(path) if p in trials), "")]
                content = entry.content if isinstance(entry, File) else Content()
                extents = content.needs
                total[column] += sum(extent.length for extent in {*extents} - counted)
                counted.update(extents)
                if number == head.id:
                    total.update(files=1, size=content.size)
    stored = sum(pack.size for pack in history.backend.list("packs"))
    return Usage([TrialUsage(name, **totals[name]) for name in sorted(totals)], stored)
