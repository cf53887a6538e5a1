"""Tells the trackers of committed checkpoints, by URLs that outlast rotation."""

import contextlib

from syncd.base.paths import parent_of
from syncd.capture.recognition import Kinds
from syncd.errors import SyncdError
from syncd.metrics import MetricsPipeline
from syncd.snapshotter.lineage import Contents, Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import Snapshot, Store
from syncd.store.filesystem import url_of


class References:
    def __init__(self, metrics: MetricsPipeline, kinds: Kinds) -> None:
        self._metrics = metrics
        self._kinds = kinds
        self._contents: Contents = {}
        self._stored: Stored | None = None
        self._ranked: set[str] = set()

    def note(self, store: Store, head: Snapshot, trial: str, path: str, step: int | None) -> None:
        """The trial and the path are named as in the store."""
        if self._stored is None or self._stored.snapshot is not head:
            self._stored, self._ranked = Stored(head, ""), set()
        stored = self._stored

        def url(checkpoint: str) -> str:
            record = stored.trial(trial).checkpoints.get(checkpoint)
            return url_of(store, checkpoint, record.snapshot if record else None)

        if trial not in self._ranked:
            self._ranked.add(trial)
            lineage = Lineage(self._kinds, stored, contents=self._contents)
            folders = set(map(parent_of, stored.checkpoints(trial)))
            with contextlib.suppress(SyncdError):  # a pointer is unreadable; the next save tells
                if best := lineage.choose(lineage.heads(trial, folders, lambda _: True)):
                    self._metrics.note_newest(trial, best.path, url(best.path), best.step)
        self._metrics.note_checkpoint(trial, path, url(path), step)
