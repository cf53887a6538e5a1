"""Which trials a store's bytes belong to, and what a prune would give back."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from syncd.base import paths
from syncd.store import policy
from syncd.store.entries import Content, Directory, File
from syncd.store.errors import NoSnapshotError
from syncd.store.history import History
from syncd.store.prune import foretold
from syncd.store.prune_plan import Plan
from syncd.store.retention import Retention
from syncd.store.scores import Ranker, Scores
from syncd.store.snapshot import Snapshot
from syncd.store.store import Store


@dataclass(frozen=True, slots=True)
class TrialUsage:
    """From `live` on, stored bytes. A piece that is shared counts once, where it lasts most."""

    trial: str

    files: int = 0
    """Files and links in the newest snapshot, and `size` is their bytes."""

    size: int = 0

    live: int = 0
    """Needed by the newest snapshot."""

    retained: int = 0
    """Needed only by older snapshots and checkpoint versions that the retention keeps."""

    reclaimable: int = 0
    """Needed only by those that a prune would remove."""

    saved: int = 0
    """How much larger the live and retained pieces would be without coding."""


@dataclass(frozen=True, slots=True)
class Usage:
    trials: list[TrialUsage]

    stored: int
    """All packs. Beyond the trials' bytes they hold tables, and what no snapshot names."""

    reclaimable: int
    """What a prune that skips the hour would free. It includes what earlier prunes released."""


def measure(store: Store, given: Retention | None = None, rank: Ranker | None = None) -> Usage:
    history = store._history
    store.snapshot()  # raises if there is none
    retention = policy.in_force(history, given)
    scores, lists = Scores(retention.keep_best, rank), history.backend.list("trash")
    plan = Plan(history, retention, scores, lists, time.time(), at_once=True)
    counted: set[tuple[bytes, int]] = set()
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for column, snapshot, owner in _most_lasting_first(history, plan):
        trials = snapshot.trials()
        for path, entry in snapshot.all_entries():
            if isinstance(entry, Directory):
                continue
            total = totals[next((p for p in paths.ancestors(path) if p in trials), owner)]
            content = entry.content if isinstance(entry, File) else Content()
            for extent in content.needs:
                if extent.place not in counted:
                    counted.add(extent.place)
                    total[column] += extent.length
                    total["saved"] += extent.size - extent.length if column != "reclaimable" else 0
            if column == "live":
                total.update(files=1, size=content.size)
    return Usage(
        [TrialUsage(name, **totals[name]) for name in sorted(totals)],
        plan.size_of(plan.stored),
        foretold(plan, scores, at_once=True).freed,
    )


def _most_lasting_first(history: History, plan: Plan) -> Iterator[tuple[str, Snapshot, str]]:
    """Each with its column, and the trial that has the files which no trial of its own does."""
    yield "live", plan.head, ""
    older = [number for number in plan.stays if number != plan.head.id]
    for column, versions, numbers in (
        ("retained", plan.versions, older),
        ("reclaimable", plan.dropped, plan.removed),
    ):
        yield from ((column, files, version.trial) for version, files in versions.items())
        for number in numbers:
            with contextlib.suppress(NoSnapshotError):  # pruned meanwhile
                yield column, history.read_ancestor(plan.head, number), ""
