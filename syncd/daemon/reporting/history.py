"""What the store holds of each trial: its last snapshot and its newest checkpoint."""

from collections.abc import Mapping
from typing import NamedTuple

from syncd.capture.recognition import series_of
from syncd.daemon.reporting.report import SafeCheckpoint
from syncd.store import Checkpoint, Snapshot


class Held(NamedTuple):
    snapshot: int | None = None
    """None if every snapshot that changed the trial has been pruned."""

    time: float | None = None
    checkpoint: SafeCheckpoint | None = None


class TrialHistory:
    """One thread follows the head, which may cost a request. Any may read `held`."""

    def __init__(self) -> None:
        self.held: Mapping[str, Held] = {}
        self.head = 0

    def follow(self, head: Snapshot) -> None:
        if head.id == self.head:
            return
        held = dict(self.held)
        news = [head.ancestor(n) for n in range(self.head + 1, head.id + 1)] if self.head else []
        has_gap = not news or None in news
        changed = set(head.trials()) if has_gap else set()
        for summary in head.chain().values() if has_gap else filter(None, news):
            held.update(dict.fromkeys(summary.trials, Held(summary.id, summary.time)))
            changed.update(summary.trials)
        for name in changed:
            record = head.trial(name)
            newest = _newest(head, record.checkpoints) if record else None
            held[name] = held.get(name, Held())._replace(checkpoint=newest)
        self.held, self.head = held, head.id


def _newest(head: Snapshot, checkpoints: Mapping[str, Checkpoint]) -> SafeCheckpoint | None:
    """The highest step of the series that was saved last."""

    def saved_at(path: str) -> int:
        return entry.mtime_ns if (entry := head.lookup(path)) else 0

    in_order = sorted(checkpoints, key=lambda path: checkpoints[path].step or 0)
    rivals = {series_of(path): path for path in in_order}.values()
    if not rivals:
        return None
    path = max(rivals, key=saved_at) if len(rivals) > 1 else in_order[-1]
    return SafeCheckpoint(path, checkpoints[path].step, checkpoints[path].snapshot)
