"""One writer's way into a store: upload bytes, then commit entries that name them."""

import logging
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from syncd.base.priority import Background
from syncd.store import trash
from syncd.store.bases import Bases
from syncd.store.changes import Change, Commit, Rejection, apply
from syncd.store.coder import Compress
from syncd.store.draft import Draft
from syncd.store.entries import Content, Extent, Source, version_of
from syncd.store.format import to_bytes
from syncd.store.history import History
from syncd.store.identity import Identity, creates_only_if_absent, join_experiment, restore_identity
from syncd.store.pending import PendingPacks
from syncd.store.snapshot import Snapshot
from syncd.store.uploader import Uploader

log = logging.getLogger(__name__)


class Writer:
    """Thread-safe. `Store.writer` makes one."""

    def __init__(
        self,
        history: History,
        name: str,
        experiment: str | None,
        state_dir: Path | None,
        compress: Compress,
        bases: Bases | None,
    ) -> None:
        self.name = name
        identity = join_experiment(history.backend, history.url, experiment)
        self.experiment, history.declared_version = identity.experiment, identity.version
        self.takes_several_writers = creates_only_if_absent(history.backend)
        if not self.takes_several_writers:
            history.take_turns()
            log.warning(
                "%s cannot create an object only if it is absent, so it takes one writer at a time",
                history.url,
            )
        self._history = history
        head = history.refresh()
        self._joined_at, self._purges = head.id, head.manifest.purges
        # A copy of a store has the same experiment, but not the packs that came later.
        memo = f"uploads-{version_of(to_bytes(self.experiment.id), to_bytes(history.url))}.db"
        self._pending = PendingPacks(state_dir / memo if state_dir else None)
        self._pending.keep_only(lambda packs: trash.intact(history, packs))
        self.limits = history.limits
        self.background = Background()
        self.lost: set[bytes] = set()
        """The packs that were found missing or short. Their bytes are sent again."""
        self._uploader = Uploader(
            history, self._pending, self.background, self.lost, compress, bases
        )
        self._committing = threading.RLock()
        self._ends: dict[bytes, int] = {}
        """The least length that each pack is known to need."""

    @property
    def head(self) -> Snapshot:
        """The newest snapshot that is known without a request. Its id is 0 in an empty store."""
        return self._history.head

    @property
    def failures(self) -> int:
        """Requests that have failed so far, even if they went through when repeated."""
        return self._history.backend.failures

    @property
    def committed_bytes(self) -> int:
        """Of the packs that it has seen a need for, which is all of a store that it has begun."""
        with self._committing:
            return sum(self._ends.values()) + sum(e.length for e in self.head.table.extents())

    def refresh(self) -> Snapshot:
        return self._history.refresh()

    def older(self, number: int) -> Snapshot:
        return self._history.read_ancestor(self.head, number)

    def expect_files(self, path: str) -> None:
        """Learn how long the packs of the files below a path must be. This reads their rows."""
        self._expect(self.head.extents_below(path))

    def look_for_lost_packs(self) -> None:
        """Compare the packs that the head names, or that wait for a commit, with a listing."""
        head, sent = self.head, self._uploader.sent_packs()
        if not (named := head.packs()) and not sent:
            return
        self._expect([*head.table.extents(), *self._pending.extents()])
        listed = trash.stored_packs(self._history.backend.list("packs"))
        with self._committing:
            # A crash of a disk, or a copy that was cut short, leaves short or empty files.
            whole = {
                p: item.size for p, item in listed.items() if item.size >= self._ends.get(p, 1)
            }
            self._ends = {pack: whole[pack] for pack in named & whole.keys()}
        self._pending.keep_only(lambda packs: packs - (sent - whole.keys()))
        if missing := named - whole.keys():  # unless the head was pruned meanwhile
            self.lost |= missing & self.refresh().packs()

    def restore_identity(self) -> None:
        """No snapshot can be read without `format.json`, so it is written again if it is gone."""
        history = self._history
        restore_identity(history.backend, history.url, Identity(self.experiment, history.version))

    def upload(
        self,
        source: Source,
        *,
        previous: Content | None = None,
        append: bool = False,
        series: str = "",
    ) -> Content:
        """Send the bytes that the store lacks. Small pieces wait for the commit that names them.

        `append` asserts that the source starts with `previous`, which is then not read again.
        `series` is a name that the file shares with its like in earlier and later saves.
        """
        return self._uploader.upload(source, previous or Content(), append=append, series=series)

    def commit(self, changes: Sequence[Change]) -> Commit:
        """Put all acceptable changes in one new snapshot.

        After a StoreError the snapshot may or may not exist; the same call is safe to repeat.
        """
        if not changes:
            return Commit(self.head, created=False, rejected={})
        rejected: dict[int, Rejection] = {}

        def edit(draft: Draft) -> None:
            if draft.purges != self._purges:  # a purge deletes packs without the usual delay
                self._pending.discard_offered()
                self._purges = draft.purges
            draft.joined_at = self._joined_at
            rejected.clear()
            is_own, held_up = self._pending.__contains__, set()
            for position, change in enumerate(changes):
                if change.follows and change.trial in held_up:
                    rejected[position] = Rejection.TOO_EARLY
                elif rejection := apply(change, draft, self.name, is_own, self.lost):
                    rejected[position] = rejection
                    if not change.follows and rejection is not Rejection.DISPLACED:
                        held_up.add(change.trial)

        named = [[*change.extents()] for change in changes]

        def accepted() -> list[Extent]:
            return [e for at, extents in enumerate(named) if at not in rejected for e in extents]

        def packs() -> set[bytes]:
            return {extent.pack for extent in accepted()}

        self._uploader.flush(packs())
        with self._committing:
            snapshot, created = self._history.commit(
                self.name, edit, offer=lambda: self._pending.offer(packs())
            )
            self._pending.discard(extents := accepted())
            self._expect(extents)
        return Commit(snapshot, created, rejected)

    def close(self) -> None:
        self._pending.close()

    def _expect(self, extents: Iterable[Extent]) -> None:
        with self._committing:
            for extent in extents:
                if (end := extent.offset + extent.length) > self._ends.get(extent.pack, 0):
                    self._ends[extent.pack] = end
