"""Finds what in a root would mislead a trainer that starts now, by the daemon's own judgement."""

import math
import time
from collections.abc import Callable, Iterator, Mapping

from syncd.base import linux
from syncd.base.paths import is_under, parent_of
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.checkpoints.evidence import Finding
from syncd.capture.checkpoints.resume import is_to_resume
from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.root import VanishedError
from syncd.capture.scanner import Scanner
from syncd.capture.view import Item, Role, TrialView
from syncd.config.settings import Settings
from syncd.snapshotter import writer_name
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.rollbacks import Rollbacks
from syncd.snapshotter.stored import Stored, is_as_stored, local_files, stored_files
from syncd.snapshotter.upload import has_the_same_bytes, is_older
from syncd.snapshotter.uploads import read_captured_pointer
from syncd.store import Directory, Entry, File, Snapshot

_ROUNDS = 3
_STALE = "is older than the stored version"
_FORKED = "was written here after another node had taken the trial over"


class Inspection:
    """`stored` is None if there is no store, or nothing in it. `read` gives an older snapshot."""

    def __init__(
        self,
        settings: Settings,
        scanner: Scanner,
        capturer: Capturer,
        stored: Stored | None,
        read: Callable[[int], Snapshot],
    ) -> None:
        self.misleading: dict[str, str] = {}
        """By path: why, worded to follow it."""
        self.undecided: set[str] = set()
        """What is being written, or cannot be read. It is left alone, and not trusted."""
        self.parts_of_stored: set[str] = set()
        """Checkpoints of several ranks, of which this node has only its own files."""
        self.unknown_to_others: set[str] = set()
        """Those of `misleading` that may be sound, but that the other ranks cannot know of."""
        self._rank = settings.node_rank
        self._writer = writer_name(settings.root, self._rank)
        self._rollbacks = Rollbacks(read, self._writer, self._rank)
        self._has_ranks = settings.nodes > 1
        self._capturer, self._stored = capturer, stored
        self._named: dict[str, list[str]] = {}
        scanner.scan(full=True)
        self._views = scanner.views
        self._lineage = Lineage(capturer.kinds, stored, scanner.root, self._views)
        self._written = {inode for _, inode in linux.files_open_for_writing(settings.root)}
        items = [(view, item) for view in self._views.values() for item in view.items()]
        self._judge_all(items)
        for view in self._views.values():
            self.misleading |= dict(self._overtaken_checkpoints(view))
        self.misleading.update(self._dangling_pointers())
        for _, item in items:  # sibling files go together
            if why := self.misleading.get(item.path):
                self.misleading |= dict.fromkeys(item.tops, why)

    def _judge_all(self, items: list[tuple[TrialView, Item]]) -> None:
        """All that has to settle does so at the same time."""
        pause = 0.0
        for _ in range(_ROUNDS):
            time.sleep(pause)
            unsettled, pause = [], 0.0
            for view, item in items:
                try:
                    if why := self._objection(view, item):
                        self.misleading[item.path] = why
                except NotReadyError as error:
                    unsettled.append((view, item))
                    pause = max(pause, error.ready_in or 0)
                except (OSError, VanishedError):
                    self.undecided.add(item.path)
            items = unsettled
        self.undecided.update(item.path for _, item in items)

    def _objection(self, view: TrialView, item: Item) -> str | None:
        old = self._stored_entries(item)
        if item.path in old and isinstance(old[item.path], Directory) != item.is_directory:
            return "is in the way of the stored version"
        must_be_whole = item.is_urgent or item.role is Role.LINK
        if item.role is Role.DIRECTORY or is_as_stored(item, old):
            return None
        is_given_up = self._was_rolled_back(view, item)
        if not (old or must_be_whole or is_given_up):
            return None
        if any(stamp.inode in self._written for stamp in item.stamps.values()):
            self.undecided.add(item.path)
            return None
        if self._has_ranks and item.role is Role.CHECKPOINT:
            return self._objection_among_ranks(item, old)
        if is_given_up:
            return "was given up by a rollback"
        try:
            return self._objection_to_content(view, item, old)
        except NotReadyError as error:
            if error.ready_in is not None:
                raise
            # An empty checkpoint/ or best/ may have been made for the trainer to fill.
            is_a_place = error.cause is Cause.EMPTY and item.step is None
            return None if is_a_place else error.reason.partition("; if it is")[0]

    def _was_rolled_back(self, view: TrialView, item: Item) -> bool:
        """A plain file that has changed since stays, since it may be the user's remedy."""
        stored, trial = self._stored, view.directory
        if not stored:
            return False
        is_of_training = item.is_urgent or item.role in {Role.LOG, Role.DATABASE}
        if is_of_training and self._rollbacks.is_missed(stored, trial):
            return True
        return self._rollbacks.gave_up(stored, trial, item)

    def _objection_among_ranks(self, item: Item, old: Mapping[str, Entry]) -> str | None:
        """All ranks must resume from the same bytes, and the store is all that they share."""
        if old and local_files(item).items() <= stored_files(old).items():
            self.parts_of_stored.add(item.path)
            return None
        if not old and not (item.size and is_to_resume(item.path, item.step)):
            self.undecided.add(item.path)
            return None
        self.unknown_to_others.add(item.path)
        return "is not a version that all ranks have stored"

    def _objection_to_content(
        self, view: TrialView, item: Item, old: Mapping[str, Entry]
    ) -> str | None:
        capture = self._open(view, item, old)
        try:
            if capture.finding is Finding.STUB:
                self.undecided.add(item.path)
                return None
            if capture.finding is Finding.STORED_IS_BETTER:
                return "has lost files that its stored version has"
            why = self._staleness(view, capture, old) if old else None
            if why and not has_the_same_bytes(capture, old):
                return why
            if item.role in {Role.POINTER, Role.LINK}:
                is_cut_off = self._capturer.endings.cuts_off(item.changed_ns)
                pointer = read_captured_pointer(capture, self._lineage, not is_cut_off)
                self._named[item.path] = pointer.named if pointer.is_binding else []
            return None
        finally:
            self._capturer.release(capture)

    def _staleness(self, view: TrialView, capture: Capture, old: Mapping[str, Entry]) -> str | None:
        if is_older(capture, old):
            return _STALE
        # A node that was displaced may have trained on, so its later times prove nothing.
        owner = self._stored.trial(view.directory).owners.get(self._rank) if self._stored else None
        is_displaced = owner is not None and owner.has_displaced(self._writer)
        writers = {entry.writer for entry in old.values() if not isinstance(entry, Directory)}
        is_forked = is_displaced and writers - {self._writer} and not capture.extends_stored
        return _FORKED if is_forked else None

    def _open(self, view: TrialView, item: Item, old: Mapping[str, Entry]) -> Capture:
        if item.role is Role.CHECKPOINT:
            beside = view.listings[parent_of(item.path)]
            return self._capturer.open_checkpoint(item, beside, self._lineage.history(item))
        if item.role is Role.LOG and isinstance(log := old.get(item.path), File):
            return self._capturer.open_log(item.path, log.size, log.content.is_prefix_of)
        return self._capturer.open(item)

    def _overtaken_checkpoints(self, view: TrialView) -> Iterator[tuple[str, str]]:
        """Those that the trial went on without. The stored logs lack their steps."""
        stale = {p: why for p in view.logs if (why := self.misleading.get(p)) in {_STALE, _FORKED}}
        if not stale or not self._stored or self._has_ranks:
            return
        logs = filter(None, map(self._stored.entry, stale))
        went_on_ns = math.inf if _FORKED in stale.values() else max(log.mtime_ns for log in logs)
        for item in view.items():
            if item.role is not Role.CHECKPOINT or item.path in {*self.misleading, *self.undecided}:
                continue
            old = self._stored_entries(item)
            is_the_trainers = bool(old) or item.step is not None
            is_earlier = all(stamp.mtime_ns < went_on_ns for stamp in item.stamps.values())
            if is_the_trainers and is_earlier and not is_as_stored(item, old):
                yield item.path, "is not what the trial went on from elsewhere"

    def _dangling_pointers(self) -> Iterator[tuple[str, str]]:
        lost = [p for p in self.misleading if not (self._stored and self._stored.entry(p))]
        for pointer, named in self._named.items():
            if gone := [path for path in lost if any(is_under(name, path) for name in named)]:
                yield pointer, f"names {gone[0]}, which is not whole"

    def _stored_entries(self, item: Item) -> dict[str, Entry]:
        return self._stored.entries_of(item) if self._stored else {}
