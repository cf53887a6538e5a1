"""Uploads one item and words it as a change, unless the stored version is the better."""

import stat
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from syncd.base.parallel import run_all
from syncd.base.paths import ancestors, name_of
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.checkpoints.evidence import Finding
from syncd.capture.formats import LARGEST_CHECKED_JSON, is_json_or_json_lines
from syncd.capture.open_file import ChangedError, OpenFile
from syncd.capture.readiness import Cause, NotReadyError
from syncd.capture.trial import Stamp
from syncd.capture.view import Item, Role
from syncd.snapshotter.index import TRIMMED, Seen, fingerprint, fingerprint_of_file
from syncd.snapshotter.log_checks import LogCheck
from syncd.snapshotter.ranks import Note, Ranks, rank_of
from syncd.snapshotter.stored import Stored, version_of
from syncd.snapshotter.task import Outcome, Task
from syncd.store import Change, Checkpoint, Content, Directory, Entry, File, Link, Writer

_WRITTEN_HERE_NS = 10**8


Sent = dict[str, tuple[Stamp, Content]]
"""By path, the shards that went ahead of their checkpoints."""

_STALE = (
    "is older than the stored version, which this node never had; "
    "restore that one, or touch this one to store it"
)


@dataclass(slots=True)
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


@dataclass(slots=True)
class _InMemory:
    data: bytes
    size: int

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


@dataclass(slots=True)
class Upload:
    """One try of one task. `Uploads.begin` makes it, and a worker runs it."""

    capturer: Capturer
    writer: Writer
    stored: Stored
    task: Task
    on_read: Callable[[int], None]
    require_room: Callable[[int], None]
    sent: Sent

    capture: Capture | None = None
    log_check: LogCheck | None = None
    waits_for_a_tail: bool = False
    part: tuple[Ranks, Note] | None = None

    is_moot: bool = False
    """The item counts as safe with the version that the store has."""

    needs: Sequence[str] = ()
    on_stored: Callable[[Entry], None] | None = None

    def run(self) -> Outcome:
        capture = self.capture
        try:
            if self.is_moot:
                return self._keep_stored()
            if self.task.is_bundle:
                return self._run_bundle()
            capture = capture or self._open()
            if (growth := capture.size - self.task.size) > 0:  # since the scan
                self.require_room(growth if capture.extends_stored else capture.size)
            if self.part:
                return self._run_part(capture, *self.part)
            if self.task.item.role is Role.PART:
                return self._run_ahead(capture)
            return self._run(capture)
        finally:
            if capture:
                self.capturer.release(capture)

    def _open(self) -> Capture:
        task = self.task
        if not (check := self.log_check):
            return self.capturer.open(task.item)
        entry = self.stored.entry(task.path)
        stored = entry if isinstance(entry, File) else None
        extends = check.extends_stored if stored else lambda _: False
        capture = self.capturer.open_log(task.path, stored.size if stored else 0, extends)
        if capture.unsettled_tail and self.waits_for_a_tail and time.monotonic() < task.fresh_until:
            self.capturer.release(capture)
            raise NotReadyError("has not settled yet", ready_in=capture.unsettled_tail)
        return capture

    def _run(self, capture: Capture) -> Outcome:
        task, old = self.task, self._stored_entries()
        was_seen = bool(old and task.seen and task.seen.version == version_of(task.path, old))
        with self.capturer.reading(capture):
            precedence = self._precedence(capture, old)
            if precedence is False:
                return self._outcome(capture, old, None)
            is_thinned = capture.finding is Finding.STUB
            if old and not (was_seen or precedence or is_thinned) and is_older(capture, old):
                # Directories have no bytes to lose, and a copy may have got a coarser mtime.
                compare = partial(has_the_same_bytes, capture, old)
                if not self.writer.background.run(task.size, compare):
                    raise NotReadyError(_STALE, cause=Cause.STALE)
                if not self.stored.has_lost(old):
                    return self._outcome(capture, old, None)
            new = self._upload(capture, old)
        versions = {path: entry.version for path, entry in old.items()}
        is_same = bool(old) and versions == {path: entry.version for path, entry in new.items()}
        if is_same and not self.stored.has_lost(old):
            return self._outcome(capture, old, None, is_restored=not was_seen)
        name, is_folder = self.stored.name, task.item.role is Role.DIRECTORY
        # Writers share directories, and a commit makes missing parents.
        expects = {} if is_folder else {**dict.fromkeys(task.item.tops), **versions}
        change = Change(
            trial=name(task.trial),
            put={name(path): entry for path, entry in new.items()},
            delete=[name(path) for path in old.keys() - new.keys()],
            expects={name(path): version for path, version in expects.items()},
            checkpoints={name(path): record for path, record in self._records(capture).items()},
            restored=was_seen or capture.extends_stored,
        )
        outcome, log = self._outcome(capture, new, change), old.get(task.path)
        # A quick trainer may have changed every restored file before our first look.
        if capture.extends_stored and not task.seen and isinstance(log, File) and log.size:
            outcome.continues = log.writer
        return outcome

    def _run_bundle(self) -> Outcome:
        trial, stamps, name = self.task.trial, self.task.item.stamps, self.stored.name
        entries: dict[str, Entry] = {}
        members = {}
        for path, data in self.capturer.read_bundle(self.task.item).items():
            stamp, content = stamps[path], self.writer.upload(_InMemory(data, len(data)))
            entries[path] = file = File(stat.S_IMODE(stamp.mode), stamp.mtime_ns, content)
            mark = fingerprint_of_file(path, stamp)
            members[path] = Seen(trial, mark, version_of(path, {path: file}))
        self.on_read(self.task.size)
        put = {name(path): entry for path, entry in entries.items()}
        change = Change(name(trial), put, expects=dict.fromkeys(put)) if put else None
        return Outcome(Seen(trial, "", "bundle"), entries, change, members=members)

    def _run_part(self, capture: Capture, ranks: Ranks, note: Note) -> Outcome:
        """Upload this node's part of a checkpoint."""
        ranks.announce(note)
        with self.capturer.reading(capture):
            part = self._upload(capture, self._stored_entries())
        seen = Seen(self.task.trial, "", "", self.task.item.kind)
        return Outcome(seen, part, ranks.stage(note, self.task.item, capture, part))

    def _run_ahead(self, capture: Capture) -> Outcome:
        """Upload a closed shard of a save in progress. No snapshot names it yet."""
        with self.capturer.reading(capture):
            (file,) = capture.files
            content = self.writer.upload(_Metered(file, self.on_read), series=self.task.item.series)
        self.sent[file.path] = file.stamp, content
        return Outcome(Seen(self.task.trial, "", ""), {}, None)

    def _keep_stored(self) -> Outcome:
        capture = Capture(self.task.path, dict(self.task.item.stamps))
        # What is left of it is stored once a later checkpoint is.
        capture.may_gain_its_tail = self.capture is not None
        return self._outcome(capture, self._stored_entries(), None)

    def _records(self, capture: Capture) -> dict[str, Checkpoint | None]:
        """A directory that turns out to hold checkpoints or logs is no checkpoint itself."""
        item = self.task.item
        if item.role not in {Role.CHECKPOINT, Role.LOG}:
            return {}
        around = (*ancestors(item.path), *(path for path in item.tops if path != item.path))
        records: dict[str, Checkpoint | None] = dict.fromkeys(filter(self.stored.record_of, around))
        if item.role is Role.CHECKPOINT:
            is_stub = capture.finding is Finding.STUB
            records[item.path] = None if is_stub else Checkpoint(item.kind, item.step)
        return records

    def _stored_entries(self) -> dict[str, Entry]:
        item, entries = self.task.item, self.stored.entries_of(self.task.item)
        is_in_its_place = isinstance(entries.get(item.path), Directory) and not item.is_directory
        if is_in_its_place and self.stored.children(item.path):
            # To put it would delete a stored directory, whatever the rules for deletions say.
            reason = "has taken the place of a directory whose files the store keeps"
            raise NotReadyError(reason, cause=Cause.IN_THE_WAY)
        return entries

    def _precedence(self, capture: Capture, old: Mapping[str, Entry]) -> bool | None:
        """Whether our version goes before that of another rank; None if it is not a rank's."""
        entry, ours = old.get(self.task.path), rank_of(self.writer.name)
        if entry is None or isinstance(entry, Directory) or rank_of(entry.writer) == ours:
            return None
        stamp = capture.stamps[capture.path]
        # An older copy that a restore put here is not this rank's own writing.
        is_own = was_written_here(stamp)
        return ours < rank_of(entry.writer) and (is_own or stamp.mtime_ns > entry.mtime_ns)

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
        stamp, content = self.sent.pop(file.path, (None, None))
        if content and stamp == file.stamp:
            self.on_read(file.size)
            return content
        source = _Metered(file, self.on_read)
        series = series_of(self.task.item, file.path) or (file.path if previous else "")
        content = self.writer.upload(
            source, previous=previous, append=capture.extends_stored, series=series
        )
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
        kind = item.kind if item.role is Role.CHECKPOINT else ""
        mark = "" if needs_another_look else fingerprint(capture.copied_at or capture.stamps)
        mark = TRIMMED + mark if mark and capture.is_trimmed else mark
        seen = Seen(self.task.trial, mark, version_of(item.path, entries), kind)
        if self.on_stored and item.path in entries:
            self.on_stored(entries[item.path])
        return Outcome(seen, entries, change, is_restored)


def series_of(item: Item, path: str) -> str:
    """A name that a checkpoint's file shares with its like in other saves; "" if it is in none."""
    if item.role is not Role.CHECKPOINT:
        return ""
    inner = path[len(item.path) :] if item.is_directory else sorted(item.stamps).index(path)
    return f"{item.series}\0{inner}"


def was_written_here(stamp: Stamp) -> bool:
    """A restore sets an earlier mtime, and cannot set the ctime."""
    return stamp.ctime_ns - stamp.mtime_ns < _WRITTEN_HERE_NS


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
