"""Uploads one captured item and words it as a change, unless the stored version is the better."""

import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from syncd.base.parallel import run_all
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.formats import LARGEST_CHECKED_JSON, is_json_or_json_lines
from syncd.capture.open_file import ChangedError, OpenFile
from syncd.capture.root import name_of
from syncd.capture.view import Role
from syncd.capture.writers import NotReadyError
from syncd.snapshotter.index import Seen, fingerprint
from syncd.snapshotter.log_checks import LogCheck
from syncd.snapshotter.ranks import Note, Ranks, rank_of
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import Outcome, Task
from syncd.store import Change, Checkpoint, Content, Directory, Entry, File, Link, Writer

_WRITTEN_HERE_NS = 10**8


class StaleError(NotReadyError):
    def __init__(self) -> None:
        super().__init__(
            "is older than the stored version, which this node never had; "
            "restore that one, or touch this one to store it"
        )


class InTheWayError(NotReadyError):
    """To put it would delete a stored directory, whatever the rules for deletions say."""

    def __init__(self) -> None:
        super().__init__("has taken the place of a directory whose files the store keeps")


@dataclass(frozen=True)
class _Metered:
    file: OpenFile
    on_read: Callable[[int], None]

    @property
    def size(self) -> int:
        return self.file.size

    def read(self, offset: int, length: int) -> bytes:
        data = self.file.read(offset, length)
        self.on_read(len(data))
        return data


@dataclass(frozen=True)
class Transfer:
    capturer: Capturer
    writer: Writer
    stored: Stored
    task: Task
    on_read: Callable[[int], None]
    log_check: LogCheck | None

    def run(self, capture: Capture) -> Outcome:
        task = self.task
        old = self._stored_entries()
        was_seen = bool(old) and task.seen is not None and task.seen.version == version_of(old)
        with self.capturer.reading(capture):
            precedence = self._precedence(capture, old)
            if precedence is False:
                return self._outcome(capture, old, None)
            if old and not was_seen and not precedence and is_older(capture, old):
                # Directories have no bytes to lose, and a copy may have got a coarser mtime.
                compare = partial(has_the_same_bytes, capture, old)
                if not self.writer.background.run(task.size, compare):
                    raise StaleError
                return self._outcome(capture, old, None)
            new = self._upload(capture, old)
        if old and version_of(new) == version_of(old):
            return self._outcome(capture, old, None, is_restored=not was_seen)
        name = self.stored.name
        is_checkpoint = task.is_checkpoint
        change = Change(
            trial=name(task.trial),
            put={name(path): entry for path, entry in new.items()},
            delete=[name(path) for path in old.keys() - new.keys()],
            expects=self._expectations(old),
            checkpoints=(
                {name(task.path): Checkpoint(task.item.kind, task.step)} if is_checkpoint else {}
            ),
            restored=was_seen or capture.extends_stored,
        )
        return self._outcome(capture, new, change)

    def run_part(self, capture: Capture, ranks: Ranks, note: Note) -> Outcome:
        """Upload this node's part of a checkpoint."""
        ranks.announce(note)
        with self.capturer.reading(capture):
            part = self._upload(capture, self._stored_entries())
        seen = Seen(self.task.trial, "", "", self.task.item.kind)
        return Outcome(seen, part, ranks.stage(note, capture, part))

    def keep_stored(self) -> Outcome:
        """Count the item as safe with the version that the store has."""
        capture = Capture(self.task.path, dict(self.task.item.stamps))
        return self._outcome(capture, self._stored_entries(), None)

    def _stored_entries(self) -> dict[str, Entry]:
        item = self.task.item
        if item.role is Role.CHECKPOINT:
            return self.stored.subtree(item.path)
        entry = self.stored.entry(item.path)
        if (
            isinstance(entry, Directory)
            and not item.is_directory
            and self.stored.children(item.path)
        ):
            raise InTheWayError
        return {item.path: entry} if entry else {}

    def _precedence(self, capture: Capture, old: Mapping[str, Entry]) -> bool | None:
        """Whether our version goes before that of another rank; None if it is not a rank's."""
        entry, ours = old.get(self.task.path), rank_of(self.writer.name)
        if entry is None or isinstance(entry, Directory) or rank_of(entry.writer) == ours:
            return None
        stamp = capture.stamps[capture.path]
        # An older copy that a restore put here is not this rank's own writing.
        is_own = stamp.ctime_ns - stamp.mtime_ns < _WRITTEN_HERE_NS
        return ours < rank_of(entry.writer) and (is_own or stamp.mtime_ns > entry.mtime_ns)

    def _expectations(self, old: Mapping[str, Entry]) -> dict[str, str | None]:
        if self.task.item.role is Role.DIRECTORY:
            return {}  # writers share directories, and a commit makes missing parents
        versions = {self.stored.name(path): entry.version for path, entry in old.items()}
        return {self.stored.name(self.task.path): None, **versions}

    def _upload(self, capture: Capture, old: Mapping[str, Entry]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for path, stamp in capture.stamps.items():
            if path in capture.links:
                entries[path] = Link(capture.links[path], stamp.mtime_ns)
            elif stat.S_ISDIR(stamp.mode):
                entries[path] = Directory(stat.S_IMODE(stamp.mode), stamp.mtime_ns)

        def upload(file: OpenFile) -> tuple[str, File]:
            previous = old.get(file.path)
            content = self._upload_file(
                file, previous.content if isinstance(previous, File) else None, capture
            )
            return file.path, File(stat.S_IMODE(file.stamp.mode), file.stamp.mtime_ns, content)

        # Shards too short to fill the line go side by side. Threads would only slow tiny files.
        limits = self.writer.limits
        if len(capture.files) == 1:
            entries.update([upload(capture.files[0])])
            return entries
        short = range(limits.chunk_size // 16, 4 * limits.concurrency * limits.chunk_size)
        entries.update(upload(file) for file in capture.files if file.size not in short)
        shards = [file for file in capture.files if file.size in short]
        entries.update(run_all(upload, shards, limits.concurrency))
        return entries

    def _upload_file(self, file: OpenFile, previous: Content | None, capture: Capture) -> Content:
        if previous and not file.may_grow and self._would_break_json(file, previous):
            raise NotReadyError(f"would replace good JSON by broken JSON in {name_of(file.path)}")
        source = _Metered(file, self.on_read)
        content = self.writer.upload(source, previous=previous, append=capture.extends_stored)
        check = self.log_check
        if check and file.may_grow and file.has_changed() and not check.only_grew(file, content):
            raise ChangedError(file.path)
        return content

    def _would_break_json(self, file: OpenFile, previous: Content) -> bool:
        return (
            file.path.endswith(".json")
            and max(file.size, previous.size) <= LARGEST_CHECKED_JSON
            and not is_json_or_json_lines(file.read(0, file.size))
            and is_json_or_json_lines(self.stored.read(file.path))
        )

    def _outcome(
        self,
        capture: Capture,
        entries: dict[str, Entry],
        change: Change | None,
        *,
        is_restored: bool = False,
    ) -> Outcome:
        item, check = self.task.item, self.log_check
        needs_another_look = capture.may_gain_its_tail or (check and check.is_partial)
        seen = Seen(
            self.task.trial,
            "" if needs_another_look else fingerprint(capture.stamps),
            version_of(entries),
            item.kind if item.role is Role.CHECKPOINT else "",
        )
        return Outcome(seen, entries, change, is_restored)


def is_older(capture: Capture, old: Mapping[str, Entry]) -> bool:
    local = [s.mtime_ns for s in capture.stamps.values() if not stat.S_ISDIR(s.mode)]
    stored = [entry.mtime_ns for entry in old.values() if not isinstance(entry, Directory)]
    if not local and not stored:
        return capture.stamps[capture.path].mtime_ns < old[capture.path].mtime_ns
    if capture.extends_stored and capture.files[0].size > _size(old[capture.path]):
        return False  # whatever the two nodes' clocks say
    return bool(stored) and max(local, default=capture.stamps[capture.path].mtime_ns) < max(stored)


def has_the_same_bytes(capture: Capture, old: Mapping[str, Entry]) -> bool:
    links = {path: entry.target for path, entry in old.items() if isinstance(entry, Link)}
    files = {path: entry for path, entry in old.items() if isinstance(entry, File)}
    return (
        links == capture.links
        and {path: entry.size for path, entry in files.items()}
        == {file.path: file.size for file in capture.files}
        and all(files[file.path].content.is_prefix_of(file) for file in capture.files)
    )


def _size(entry: Entry) -> int:
    return entry.size if isinstance(entry, File) else 0
