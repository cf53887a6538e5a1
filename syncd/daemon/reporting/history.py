"""What the store holds of each trial: its last snapshot, and the checkpoint to resume from."""

from collections.abc import Mapping
from typing import NamedTuple

from syncd.base.paths import parent_of
from syncd.capture.recognition import Kinds
from syncd.daemon.reporting.report import SafeCheckpoint
from syncd.snapshotter.lineage import Contents, Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import Snapshot


class Held(NamedTuple):
    snapshot: int | None = None
    """None if every snapshot that changed the trial has been pruned."""

    time: float | None = None
    checkpoint: SafeCheckpoint | None = None


class TrialHistory:
    """One thread follows the head, which may cost a request. Any may read `held`."""

    def __init__(self, kinds: Kinds) -> None:
        self.held: Mapping[str, Held] = {}
        self.head: Snapshot | None = None
        self._kinds = kinds
        self._contents: Contents = {}

    def follow(self, head: Snapshot) -> None:
        known = self.head.id if self.head else 0
        news = [head.ancestor(n) for n in range(known + 1, head.id + 1)] if known else []
        has_gap = not news or None in news
        held = {} if head.id < known else dict(self.held)
        changed = set(head.trials()) if has_gap else set()
        for summary in head.chain().values() if has_gap else filter(None, news):
            held.update(dict.fromkeys(summary.trials, Held(summary.id, summary.time)))
            changed.update(summary.trials)
        stored = Stored(head, "")
        lineage = Lineage(self._kinds, stored, contents=self._contents)
        for name in changed:
            directories = set(map(parent_of, stored.checkpoints(name)))
            best = lineage.choose(lineage.heads(name, directories, lambda _: True))
            newest = best and SafeCheckpoint(best.path, best.step, int(best.snapshot))
            held[name] = held.get(name, Held())._replace(checkpoint=newest)
        self.held, self.head = held, head
