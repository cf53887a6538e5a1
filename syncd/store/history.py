"""The numbered snapshots of a store: finding the head, and the protocol that extends it."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from syncd.base.timing import Backoff
from syncd.config.units import KIB
from syncd.errors import StoreError
from syncd.store import format as layout
from syncd.store.backends import Listed
from syncd.store.backends.retrying import RetryingBackend
from syncd.store.draft import Draft
from syncd.store.errors import DamageError, NoSnapshotError, RolledBackError
from syncd.store.format import Manifest
from syncd.store.limits import Limits
from syncd.store.pages import Pages
from syncd.store.records import Summary
from syncd.store.snapshot import Snapshot
from syncd.store.table import Fold, Table, fold

log = logging.getLogger(__name__)

# Every commit sends the recent rows again, and a fold sends whole pages. These balance the two.
_MOST_RECENT_ROWS = 512
_LARGEST_MANIFEST = 48 * KIB
_TRIM_EVERY = 256  # snapshots
_LONGEST_COMMIT = 600  # seconds
_LONGEST_PAUSE = 4


class History:
    def __init__(self, backend: RetryingBackend, url: str, limits: Limits) -> None:
        self.backend = backend
        self.url = url
        self.limits = limits
        self.pages = Pages(backend, limits)
        self.empty = Snapshot(self.pages, Manifest(Summary(), None, {}))
        self.head = self.empty
        """The newest sound snapshot that we know."""

        self.newest = 0
        """The highest number seen. It is above the head's only if that snapshot is damaged."""

        self.declared_version = 1
        """What `format.json` says."""

        self._head_object: Listed | None = None
        self._failures_at_survey = 0
        self._lock = threading.Lock()
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    @property
    def version(self) -> int:
        """The store's format. An upgrade shows in the head first."""
        return max(self.declared_version, self.head.manifest.version)

    def listing(self, start: int = 0) -> dict[int, Listed]:
        """The objects in `snapshots/` from a number on, in order. Some may be off the chain."""
        after = layout.snapshot_name(start - 1) if start > 1 else ""
        listed = sorted(self.backend.list("snapshots", after))
        return {n: item for item in listed if (n := layout.snapshot_number(item.name))}

    def refresh(self) -> Snapshot:
        self.survey(self.head.id)
        return self.head

    def survey(self, start: int = 0) -> tuple[Snapshot, dict[int, Listed]]:
        """A listing, and the newest sound snapshot in it, which becomes the head."""
        with self._lock:
            for _ in range(100):
                failures, listed = self.backend.failures, self.listing(start)
                if max(listed, default=0) < self.head.id or self._is_replaced(listed):
                    # Going on from an older state would leave our caller sure of lost files.
                    raise RolledBackError(
                        f"snapshot {self.head.id} has vanished from {self.url}, and none is newer",
                        "find out what deletes objects there, then open the store again",
                    )
                with contextlib.suppress(NoSnapshotError):  # pruned meanwhile, so there is a newer
                    self.head = self._newest_sound(listed)
                    self.newest, self._head_object = (
                        max(listed, default=0),
                        listed.get(self.head.id),
                    )
                    self._failures_at_survey = failures
                    return self.head, listed
        raise StoreError(f"{self.url} lists snapshots that cannot be read", "try again later")

    def read(self, number: int) -> Snapshot:
        """Whatever is stored under a number, on the chain or not."""
        try:
            manifest = layout.decode_manifest(self.backend.read(object_name(number)))
            if manifest.summary.id != number:
                raise DamageError(f"it calls itself snapshot {manifest.summary.id}")
        except FileNotFoundError:
            raise self.no_snapshot(number) from None
        except DamageError as error:
            raise self.damaged(number, error) from error
        return Snapshot(self.pages, manifest)

    def read_ancestor(self, head: Snapshot, number: int) -> Snapshot:
        """The snapshot with this number on the head's chain."""
        if number == head.id > 0:
            return head
        if number > 0:
            snapshot, summary = self.read(number), head.ancestor(number)
            if summary and summary.token == snapshot.manifest.summary.token:
                return snapshot
        raise self.no_snapshot(number)

    def on_chain(self) -> list[Summary]:
        """The snapshots that exist and count, oldest first."""
        head, listed = self.survey()
        summaries, earliest_later = [], math.inf
        for number, summary in reversed(head.chain().items()):
            if number not in listed:
                continue
            # A slow writer's stray is younger than its successors, so only such are read. One that
            # is damaged is listed all the same.
            with contextlib.suppress(NoSnapshotError):
                if listed[number].time > earliest_later:
                    with contextlib.suppress(DamageError):
                        self.read_ancestor(head, number)
                summaries.append(summary)
            earliest_later = min(earliest_later, listed[number].time)
        return summaries[::-1]

    def commit(
        self, writer: str, edit: Callable[[Draft], None], offer: Callable[[], None] = lambda: None
    ) -> tuple[Snapshot, bool]:
        """Edit the head and create the next snapshot. Returns it, or the head if nothing differs.

        `edit` runs again after each lost race. `offer` runs before each attempt to create.
        """
        with self._turn:
            return self._commit(writer, edit, offer)

    def delete(self, name: str) -> None:
        """Delete an object, unless an outage has left the store in an older state."""

        def recheck() -> None:
            if self.backend.failures != self._failures_at_survey:
                self.refresh()

        recheck()
        self.backend.delete(name, recheck)

    def take_turns(self) -> None:
        """For a store that takes one writer, where a prune's commit would overwrite another."""
        self._turn = threading.RLock()

    def _commit(
        self, writer: str, edit: Callable[[Draft], None], offer: Callable[[], None]
    ) -> tuple[Snapshot, bool]:
        started = time.monotonic()
        trim = self.head.id - self.head.manifest.trimmed >= _TRIM_EVERY
        head, listed = self.survey(0 if trim else self.head.id)
        first_listed = listed
        folded: Fold | None = None
        losses = 0
        while time.monotonic() - started < _LONGEST_COMMIT:
            draft = Draft(head, max([head.id, *listed]) + 1)
            try:
                edit(draft)
                if not draft.differs():
                    return head, False
                if trim and head.id - head.manifest.trimmed >= _TRIM_EVERY:
                    draft.trim_chain(first_listed, spare=_TRIM_EVERY // 2)
                manifest, data, folded = self.encode(draft.next_manifest(writer), folded)
            except DamageError:
                head, listed = self.survey(head.id)
                if head.id == draft.parent.id:
                    raise
                continue  # we slept, and the pages of that head have been pruned
            offer()
            attempted = time.monotonic()
            # A store can come out of an outage in an older state, without the draft's parent.
            created = self.backend.create(object_name(draft.id), data, recheck=self.refresh)
            snapshot = Snapshot(self.pages, manifest)
            if not created and losses:
                # Racing at once would have the same crowd collide again.
                took = time.monotonic() - attempted
                time.sleep(Backoff(2 * took, min(64 * took, _LONGEST_PAUSE), 1).pause(losses))
            head, listed = self._settle(snapshot, created)
            summary = head.ancestor(snapshot.id)
            if summary and summary.token == manifest.summary.token:
                return snapshot, True
            if created and head.id > snapshot.id:
                self.delete(object_name(snapshot.id))  # we slept, and it had been pruned
            losses += 1
        raise StoreError(
            f"cannot commit to {self.url}: other writers won {losses} races in a row",
            "raise --interval, or spread the writers over several stores",
        )

    def mark(self, writer: str) -> None:
        """Commit a snapshot with the same files, which voids the plans of prunes under way."""

        def edit(draft: Draft) -> None:
            draft.edits += 1

        self.commit(writer, edit)

    def encode(
        self, manifest: Manifest, folded: Fold | None = None
    ) -> tuple[Manifest, bytes, Fold | None]:
        """The manifest as it is to be stored, folded if it is large, or if that work is done."""
        manifest = replace(manifest, version=max(manifest.version, self.version))
        if not folded or folded.old_index != manifest.index:
            if len(manifest.recent) <= _MOST_RECENT_ROWS:
                data = layout.encode_manifest(manifest)
                if len(data) <= _LARGEST_MANIFEST:
                    return manifest, data, None
            folded = fold(Table(self.pages, manifest.index, manifest.recent))
        table = folded.applied_to(Table(self.pages, manifest.index, manifest.recent))
        manifest = replace(manifest, index=table.index, recent=table.recent)
        return manifest, layout.encode_manifest(manifest), folded

    def no_snapshot(self, number: int) -> NoSnapshotError:
        return NoSnapshotError(
            f"{self.url} has no snapshot {number}", "`syncd snapshots` lists those that it has"
        )

    def damaged(self, number: int, cause: DamageError) -> DamageError:
        error = DamageError(f"snapshot {number} of {self.url} is damaged: {cause.problem}")
        error.cause = cause.cause
        return error

    def _settle(self, ours: Snapshot, created: bool) -> tuple[Snapshot, dict[int, Listed]]:
        """The head after an attempt to create. Only its chain says whether the attempt counts."""
        if created:
            # Prune spares the newest snapshot, so a number that was pruned has a higher one.
            with self._lock:
                if [*(listed := self.listing(ours.id))] == [ours.id]:
                    self.head, self.newest, self._head_object = ours, ours.id, listed[ours.id]
                    return ours, listed
        return self.survey(self.head.id)

    def _is_replaced(self, listed: dict[int, Listed]) -> bool:
        """Whether another snapshot, or a damaged one, now has the head's number."""
        if listed.get(self.head.id, self._head_object) == self._head_object:
            return False
        try:
            return (
                self._read_twice(self.head.id).manifest.summary.token
                != self.head.manifest.summary.token
            )
        except DamageError:
            return max(listed) == self.head.id
        except NoSnapshotError:
            return False

    def _newest_sound(self, listed: dict[int, Listed]) -> Snapshot:
        for number in reversed(listed):
            if number == self.head.id:
                return self.head
            try:
                return self._read_twice(number)
            except DamageError as error:
                if number > self.newest:
                    log.warning("%s", error.problem)
        return self.empty

    def _read_twice(self, number: int) -> Snapshot:
        """Passing over a snapshot drops its changes, so one bad transfer must not decide it."""
        try:
            return self.read(number)
        except DamageError:
            return self.read(number)


def object_name(number: int) -> str:
    return f"snapshots/{layout.snapshot_name(number)}"
