"""Checks that the store still has what it was given. The sync index is only a cache."""

import logging
import time

from syncd.base.paths import parent_of
from syncd.base.words import count, listed
from syncd.capture.root import Root
from syncd.snapshotter.index import SyncIndex
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import Snapshot, Writer

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1800.0
_MOST_PACKS_IN_A_GRACE = 5000  # five requests
_NAMES_SHOWN = 3


class Audit:
    """For the loop's thread. Any may read `problems`."""

    def __init__(self, root: Root, writer: Writer, index: SyncIndex) -> None:
        self._root = root
        self._writer = writer
        self._index = index
        self._known = index.last_commit()
        self._refreshed_at = time.monotonic()
        self._has_asked = self._has_read_rows = False
        self._failures = writer.failures
        self._rolled_back: list[str] = []
        self._damaged: list[str] = []

    @property
    def problems(self) -> list[str]:
        losses = {
            "the store went back to an earlier state": self._rolled_back,
            "packs are missing from the store or cut short": self._damaged,
        }
        return [
            f"{cause}, and this disk no longer has {listed(paths, _NAMES_SHOWN)}; "
            "run `syncd verify`, and find out what deletes objects there"
            for cause, paths in losses.items()
            if paths
        ]

    @property
    def is_due(self) -> bool:
        """The store has failed since it was last asked, and an outage may have cost it packs."""
        return self._writer.failures != self._failures

    def freshen(self, *, has_failed: bool) -> None:
        """Others may have pruned the snapshot that we know."""
        if has_failed or time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._writer.refresh()
            self._refreshed_at = time.monotonic()

    def ask_the_store(self, prefix: str, *, is_wanted: bool, is_urgent: bool) -> bool:
        """At the first pass, and when it is wanted. Tells whether packs are newly missing."""
        writer, before = self._writer, len(self._writer.lost)
        if self._has_asked and not is_wanted:
            return False
        if self._has_asked:
            writer.refresh()
            writer.restore_identity()
        if not (is_urgent or self._has_read_rows):
            writer.expect_files(prefix)
            self._has_read_rows = True
        if not is_urgent or len(writer.head.packs()) <= _MOST_PACKS_IN_A_GRACE:
            writer.look_for_lost_packs()
        self._has_asked, self._refreshed_at = True, time.monotonic()
        self._failures = writer.failures
        if missing := len(writer.lost) - before:
            log.warning("the store has lost %s; sending again what is here", count(missing, "pack"))
        return bool(missing)

    def changed_by_others(self, lineage: Lineage) -> set[str] | None:
        """The trials that commits not ours have changed since the last call; None for any."""
        assert lineage.stored
        stored, (number, token) = lineage.stored, self._known
        head, known = stored.snapshot, stored.snapshot.ancestor(number)
        if (number, token) == _identity(head):
            return set()
        news = [head.ancestor(n) for n in range(number + 1, head.id + 1)] if known else [None]
        if number > head.id or (known and known.token != token):
            log.warning("the store has lost snapshot %d; sending again what is here", number)
            self._note_what_is_gone(lineage)
            news = [None]
        self._known = _identity(head)
        self._index.note_commit(*self._known)
        if None in news:
            return None
        theirs = (each for each in news if each and each.writer != self._writer.name)
        return {stored.local(trial) for each in theirs for trial in each.trials}

    def note_commit(self, stored: Stored) -> None:
        """What is still damaged after a commit, the disk could not mend."""
        head = stored.snapshot
        if head.ancestor(self._known[0]) and _identity(head) != self._known:
            self._index.note_commit(*_identity(head))
        damaged = []
        if stored.lost and not stored.lost.isdisjoint(head.packs()):
            entries = ((stored.local(name), entry) for name, entry in head.walk(stored.prefix))
            damaged = [path for path, entry in entries if stored.has_lost({path: entry})]
            damaged = [path for path in damaged if not self._root.may_exist(path)]
            if not stored.lost.isdisjoint(extent.pack for extent in head.table.extents()):
                damaged.append("the list of its files")
        self._damaged = damaged

    def _note_what_is_gone(self, lineage: Lineage) -> None:
        """What is in neither place, but for what its trainer deleted on purpose."""
        assert lineage.stored
        rows = ((path, seen) for path, seen in self._index.all() if not lineage.stored.has(path))
        gone = {path: seen for path, seen in rows if not self._root.may_exist(path)}
        for path, seen in sorted(gone.items()):
            view = lineage.views.get(seen.trial)
            is_replaced = view and (not seen.checkpoint_kind or any(view.checkpoints()))
            if not is_replaced and parent_of(path) not in gone:
                self._rolled_back.append(path)
        self._index.update({}, forgotten=gone)


def _identity(snapshot: Snapshot) -> tuple[int, str]:
    return snapshot.id, snapshot.manifest.summary.token
