"""What all uploads share, and the first step of each: opening what may be rotated away."""

import os
import shutil
import stat
import time
from collections.abc import Callable, Mapping

from syncd.base.paths import name_of, parent_of
from syncd.base.timing import Deadline
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.checkpoints.evidence import Finding
from syncd.capture.checkpoints.pointers import Pointer, means_latest
from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.root import VanishedError
from syncd.capture.view import BY_NAME, Item, Role, TrialView
from syncd.config.settings import Settings
from syncd.config.units import MIB, format_size
from syncd.snapshotter.lineage import LARGEST_KINDS_POINTER, Contents, Lineage
from syncd.snapshotter.log_checks import LogCheck, Visits
from syncd.snapshotter.ranks import Ranks
from syncd.snapshotter.rollbacks import Rollbacks
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import HEAVY_BYTES, Task
from syncd.snapshotter.upload import Sent, Upload, series_of
from syncd.store import Content, File, Writer

_FREE_FLOOR_BYTES = 256 * MIB
_FREE_FLOOR_SHARE = 0.1
_DANGLING_NS = 60 * 10**9


class Uploads:
    """For the loop's thread."""

    def __init__(
        self,
        settings: Settings,
        capturer: Capturer,
        writer: Writer,
        grace: Deadline,
        store_directory: os.PathLike[str] | None,
    ) -> None:
        self.grace = grace
        self.is_thorough = False
        """No later pass may come, so logs get time to settle, and other ranks to catch up."""
        self.ranks = Ranks(settings, capturer, writer) if settings.nodes > 1 else None
        self._capturer = capturer
        self._writer = writer
        self._store_directory = store_directory
        self._largest_save = 0
        self._stored = Stored(writer.head, settings.trial or "", writer.lost)
        self.rollbacks = Rollbacks(writer.older, writer.name, settings.node_rank)
        self._contents: Contents = {}
        self._lineage = Lineage(capturer.kinds, None)
        self._visits: Visits = {}
        self._sent: Sent = {}

    @property
    def stored(self) -> Stored:
        if self._stored.snapshot is not self._writer.head:
            self._stored = Stored(self._writer.head, self._stored.prefix, self._writer.lost)
        return self._stored

    def lineage(self, views: Mapping[str, TrialView]) -> Lineage:
        if self._lineage.views is not views or self._lineage.stored is not self.stored:
            capturer = self._capturer
            self._lineage = Lineage(
                capturer.kinds, self.stored, capturer.root, views, self._contents
            )
        return self._lineage

    def may_dangle(self, pointer: Item) -> bool:
        """Whether what a pointer names is not going to appear any more."""
        endings, age_ns = self._capturer.endings, time.time_ns() - pointer.changed_ns
        is_left = endings.is_over or age_ns > _DANGLING_NS
        return is_left and not endings.cuts_off(pointer.changed_ns)

    def begin(
        self, task: Task, views: Mapping[str, TrialView], on_read: Callable[[int], None]
    ) -> Upload:
        """Raises as the capturer does. With no `capture`, the upload's worker opens the item."""
        item, stored = task.item, self.stored
        self._refuse_what_was_rolled_back(task, views.get(task.trial))
        upload = Upload(
            self._capturer, self._writer, stored, task, on_read, self._require_bytes, self._sent
        )
        if item.role is Role.LOG:
            entry = stored.entry(item.path)
            content = entry.content if isinstance(entry, File) else Content()
            is_thorough = self.is_thorough and not self.grace.is_set
            background = self._writer.background
            upload.log_check = LogCheck(content, self._visits, background, is_thorough=is_thorough)
            upload.waits_for_a_tail = self.is_thorough
        elif item.role is Role.CHECKPOINT:
            self._open_checkpoint(upload, views)
        elif self.ranks and self.ranks.rank and item.role is Role.POINTER and item.kind:
            upload.is_moot = True  # rank 0 says which checkpoint is the latest
        elif item.role in {Role.POINTER, Role.LINK}:
            upload.capture = self._capturer.open(item)
            with self._capturer.releasing_on_error(upload.capture):
                lineage = self.lineage(views)
                pointer = read_captured_pointer(upload.capture, lineage, self.may_dangle(item))
                upload.needs = named = pointer.named
                if item.kind and item.role is Role.POINTER:
                    held = _content_of(upload.capture) if item.kind == BY_NAME else named
                    upload.on_stored = lambda entry: lineage.remember(item.path, entry, held)
        return upload

    def shards_to_send_ahead(self, save: Task) -> list[Item]:
        """The large files of a save in progress that have not been sent as they are now."""
        files = (
            (p, s) for p, s in save.item.stamps.items() if stat.S_ISREG(s.mode) and s.size > MIB
        )
        unsent = [(p, s) for p, s in files if self._sent.get(p, (None,))[0] != s]
        return [Item(p, Role.PART, {p: s}, series=series_of(save.item, p)) for p, s in unsent]

    def forget(self, item: Item) -> None:
        for path in item.stamps if self._sent else ():
            self._sent.pop(path, None)

    def require_room(self, task: Task, unread: int) -> None:
        """A store on the trainer's disk has to leave room for the next save."""
        self._largest_save = max(self._largest_save, task.size * task.is_checkpoint)
        entry = self.stored.entry(task.path) if task.is_log and self._store_directory else None
        self._require_bytes(task.size - (entry.size if isinstance(entry, File) else 0), unread)

    def _require_bytes(self, size: int, unread: int = 0) -> None:
        """For any thread."""
        if not (directory := self._store_directory):
            return
        disk = shutil.disk_usage(directory)
        floor = min(_FREE_FLOOR_BYTES, disk.total * _FREE_FLOOR_SHARE)
        if (
            disk.free - unread - size
            < floor / (1 if size > HEAVY_BYTES else 2) + self._largest_save
        ):
            raise NotReadyError(
                f"is not stored, since the store shares the trainer's disk, which has only "
                f"{format_size(disk.free)} free; free some space, or give --to another disk",
                cause=Cause.NO_ROOM,
            )

    def _refuse_what_was_rolled_back(self, task: Task, view: TrialView | None) -> None:
        rollbacks, stored = self.rollbacks, self.stored
        if task.is_checkpoint and rollbacks.gave_up(stored, task.trial, task.item):
            reason = "was given up by a rollback; delete it, or touch its files to store it"
        elif (
            view
            and rollbacks.is_missed(stored, task.trial)
            and not rollbacks.is_followed(stored, view)
        ):
            reason = "is in a trial that was rolled back; move the trial away, and restore it"
        else:
            return
        raise NotReadyError(reason, cause=Cause.STALE)

    def _open_checkpoint(self, upload: Upload, views: Mapping[str, TrialView]) -> None:
        task, ranks, lineage = upload.task, self.ranks, self.lineage(views)
        view, parent = views.get(task.trial), parent_of(task.path)
        if view is None or parent not in view.claims or not view.stamp(task.path):
            raise VanishedError
        if ranks and task.item.is_directory:
            is_ending = self.grace.is_set or self._capturer.endings.is_over
            if not ranks.has_its_turn(task, self.lineage(views), is_ending=is_ending):
                upload.stored, upload.is_moot = self.stored, True  # another rank has just stored it
                return
        history = lineage.history(task.item)
        if ranks:
            history = ranks.history(task, history)
        capture = self._capturer.open_checkpoint(task.item, view.listings[parent], history)
        upload.capture, upload.is_moot = capture, capture.finding is Finding.STORED_IS_BETTER
        if ranks and task.item.is_directory and not upload.is_moot:
            with self._capturer.releasing_on_error(capture):
                upload.part = ranks, ranks.note_on(task, capture)


def read_captured_pointer(capture: Capture, lineage: Lineage, may_be_empty: bool) -> Pointer:
    """Raises `NotReadyError` if it is torn."""
    path, content = capture.path, _content_of(capture)
    pointer = lineage.parse(path, content, is_link=bool(capture.links))
    if pointer is None:
        raise NotReadyError("is not whole")
    needs_content = not may_be_empty and means_latest(name_of(path))
    if not content.strip() and (needs_content or lineage.named_by_stored(path)):
        raise NotReadyError("is empty")
    return pointer


def _content_of(pointer: Capture) -> bytes:
    if pointer.links:
        return os.fsencode(pointer.links[pointer.path])
    (file,) = pointer.files
    return file.read(0, file.size) if file.size <= LARGEST_KINDS_POINTER else b"{}"
