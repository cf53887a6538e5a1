"""Opens files, databases, logs and checkpoints at a moment when they are whole."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from syncd.base.paths import name_of, parent_of
from syncd.capture import databases, formats
from syncd.capture.budget import FileBudget
from syncd.capture.checkpoints.endings import Endings
from syncd.capture.checkpoints.evidence import Finding, History, Judge, Save
from syncd.capture.checkpoints.signs import Signs
from syncd.capture.cutting import Cutter, FindEnd
from syncd.capture.open_file import ChangedError, OpenFile
from syncd.capture.readiness import NotReadyError, Settling
from syncd.capture.recognition import Kinds
from syncd.capture.root import Listing, Root, VanishedError
from syncd.capture.trial import Stamp
from syncd.capture.view import Item, Role, stamps_under
from syncd.capture.writers import Writers

_CLOCK_TICK_NS = 20_000_000
_OPEN = "is open for writing"


@dataclass(slots=True)
class Capture:
    """An item at one moment. Its files stay readable until `Capturer.release`."""

    path: str
    stamps: dict[str, Stamp] = field(default_factory=dict)
    files: list[OpenFile] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    finding: Finding = Finding.WHOLE
    has_marker: bool = False

    copied_at: dict[str, Stamp] | None = None
    """It is a copy of a database in use, whose own files had these stamps."""

    extends_stored: bool = False
    """It is a log that begins with its stored version."""

    may_gain_its_tail: bool = False
    """It is a log whose unterminated end may count later, even if the file stays as it is."""

    unsettled_tail: float | None = None
    """Seconds until the unterminated end of a log may count, if no one writes on."""

    is_trimmed: bool = False
    """It is a closed log, taken without its unfinished last record."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Capturer:
    """Its methods raise `NotReadyError`, `VanishedError`, or `OSError` for an unreadable file."""

    def __init__(
        self,
        root: Root,
        kinds: Kinds,
        budget: FileBudget,
        settling: Settling,
        endings: Endings,
        find_end: FindEnd,
    ) -> None:
        self.root = root
        self.kinds = kinds
        self.budget = budget
        self.writers: Writers = settling.writers
        self.settling = settling
        self.endings = endings
        self._judge = Judge(kinds, Signs(root, self.writers), settling, endings)
        self._cutter = Cutter(settling, find_end)
        self._overwritten_in_flight: set[str] = set()
        # A save that waits is tried often, and a pickle can take a second to check.
        self._inspections = lru_cache(4096)(lambda _: dict[str, formats.Inspection]())

    def open(self, item: Item) -> Capture:
        """A plain file, a database, a link, or a directory without what is in it."""
        if item.role is Role.DATABASE and self._is_in_use(item):
            return self._copy_database(item)
        with self.releasing_on_error(Capture(item.path)) as capture:
            for path in item.tops:
                stamp, planned = self.root.stamp(path), item.stamps[path]
                if stamp and stat.S_IFMT(stamp.mode) == stat.S_IFMT(planned.mode):
                    self._add(capture, path, stamp)
                elif path == item.path:
                    raise VanishedError
            try:
                for file in capture.files:
                    self._require_closed(file, capture)
            except NotReadyError:
                with capture.files[0].descriptor() as descriptor:
                    if not databases.is_sqlite(descriptor):
                        raise
                self.release(capture)
                # Under another name than a database's, no scan would see its journal grow.
                is_unwatched = item.role is not Role.DATABASE
                return replace(self._copy_database(item), may_gain_its_tail=is_unwatched)
        return capture

    def open_log(self, path: str, stored_size: int, extends: Callable[[OpenFile], bool]) -> Capture:
        """A log up to its last whole record. `extends` compares it with its stored version."""
        with self.releasing_on_error(Capture(path)) as capture:
            file = self._open_file(capture, path)
            if not self._cutter.is_made_of_records(file):
                self._require_closed(file, capture)
                return capture
            file.may_grow = True
            capture.extends_stored = extends(file)
            cut = self._cutter.cut(file, stored_size, extends_stored=capture.extends_stored)
            file.size, capture.may_gain_its_tail, capture.unsettled_tail, capture.is_trimmed = cut
        return capture

    def open_checkpoint(self, item: Item, beside: Listing, history: History) -> Capture:
        """Every file of a save. `beside` is the last listing of the directory that it is in."""
        with self.releasing_on_error(Capture(item.path)) as capture:
            stamps, listings = self._list(item)
            if self.root.stamp(parent := parent_of(item.path)) != beside.stamp:
                beside = self.root.list(parent, beside)
            pin, inspections = self.budget.can_pin(len(stamps)), {}
            capture.stamps.update(stamps)
            for path, stamp in stamps.items():
                self._add(capture, path, stamp)
                if stat.S_ISREG(stamp.mode):
                    inspections[path] = self._require_closed(capture.files[-1], capture)
                    if not pin:
                        capture.files[-1].unpin()
            now = replace(item, stamps=stamps)
            save = Save(now, {parent: beside, **listings}, inspections, history)
            # What is judged must be what was opened, and must still be there afterwards.
            if capture.stamps == stamps:
                capture.finding = self._judge.weigh(save)
                capture.has_marker = bool(save.marker)
            if not capture.stamps == stamps == self._list(item)[0]:
                raise ChangedError(item.path)
        return capture

    def read_bundle(self, item: Item) -> dict[str, bytes]:
        """The files that are closed, whole and as the scan saw them. Others need `open`."""
        _outwait_the_tick(item.changed_ns)
        found = {}
        for path, descriptor in self.root.open_each(item.stamps):
            with suppress(OSError):
                stamp, status = item.stamps[path], os.fstat(descriptor)
                if Stamp.of(status) != stamp or self.writers.is_remote(path, status.st_dev):
                    continue
                has_writer = self.writers.has_writer(path, descriptor, status.st_dev)
                if has_writer or (has_writer is None and self.settling.left(path, [stamp])):
                    continue
                data = os.pread(descriptor, stamp.size, 0)
                is_whole = not formats.inspect(descriptor, path, stamp.size, data).flaw
                if is_whole and len(data) == stamp.size and Stamp.of(os.fstat(descriptor)) == stamp:
                    found[path] = data
        return found

    @contextmanager
    def reading(self, capture: Capture) -> Iterator[None]:
        """Read a capture inside this block. Leaving it confirms that one version was read."""
        try:
            for file in capture.files:
                if self._needs_a_copy(capture, file):
                    self.budget.spool(file)
            yield
            for file in capture.files:
                if not file.may_grow and file.has_changed():
                    raise ChangedError(file.path)
            if len(capture.stamps) > 1 and self._has_gained_files(capture):
                raise NotReadyError("gained files while it was being read", ready_in=0)
        except ChangedError:
            self._overwritten_in_flight.add(capture.path)
            raise
        self.settling.forget(capture.path)
        self._cutter.forget(capture.path)

    def release(self, capture: Capture) -> None:
        self.budget.release(capture.files)

    @contextmanager
    def releasing_on_error(self, capture: Capture) -> Iterator[Capture]:
        try:
            yield capture
        except BaseException:
            self.release(capture)
            raise

    def _add(self, capture: Capture, path: str, stamp: Stamp) -> None:
        capture.stamps[path] = stamp
        if stat.S_ISLNK(stamp.mode):
            capture.links[path] = self.root.link_target(path)
        elif stat.S_ISREG(stamp.mode):
            self._open_file(capture, path)

    def _open_file(self, capture: Capture, path: str) -> OpenFile:
        file = OpenFile.of(self.root, path)
        self.budget.hold(file)
        capture.files.append(file)
        capture.stamps[path] = file.stamp
        if self.writers.is_remote(path, file.device):
            # NFS and FUSE keep a deleted open file under a hidden name, which fails `rmtree`.
            file.unpin()
        return file

    def _require_closed(self, file: OpenFile, capture: Capture) -> formats.Inspection:
        """Raise if it has a writer, or fails the check of its format."""
        subject = "" if len(capture.stamps) == 1 else f"has a file, {name_of(file.path)}, that "
        _outwait_the_tick(file.stamp.ctime_ns)
        known = self._inspections(file.stamp) if file.size > 1 << 16 else {}
        with file.descriptor() as descriptor:
            if has_writer := self.writers.has_writer(file.path, descriptor, file.device):
                raise NotReadyError(subject + _OPEN)
            if file.path not in known:
                known[file.path] = formats.inspect(descriptor, file.path, file.size)
        if flaw := known[file.path].flaw:
            raise NotReadyError(subject + flaw)
        # No JSON is empty, so the death came between `open` and the first write.
        if not file.size and file.path.endswith(".json") and self._was_cut_off(file.stamp):
            raise NotReadyError(f"{subject}was left empty when the trainer died")
        if has_writer is None:
            self.settling.require(capture.path, capture.stamps.values())
        return known[file.path]

    def _was_cut_off(self, stamp: Stamp) -> bool:
        return self.endings.cuts_off(stamp.ctime_ns) and not self.endings.has_ended_well

    def _is_in_use(self, database: Item) -> bool:
        # To open and close it would drop the locks of a writer in this process.
        try:
            return databases.is_open_in_this_process(self.root.path / database.path)
        except FileNotFoundError:
            raise VanishedError from None

    def _copy_database(self, item: Item) -> Capture:
        sides = [item.path + ending for ending in databases.SIDE_ENDINGS if ending != "-shm"]
        stamps = {path: stamp for path in (item.path, *sides) if (stamp := self.root.stamp(path))}
        if item.path not in stamps:
            raise VanishedError
        scratch = self.budget.room_for(sum(stamp.size for stamp in stamps.values()))
        if scratch is None:
            raise NotReadyError(f"{_OPEN}, and there is no room for a copy; raise --spool-limit")
        copy = databases.copy_database(self.root.path / item.path, scratch)
        newest_ns = max(stamp.mtime_ns for stamp in stamps.values())
        file = OpenFile.of_copy(self.root, item.path, copy, stamps[item.path], newest_ns)
        self.budget.hold(file)
        return Capture(item.path, {item.path: file.stamp}, [file], copied_at=stamps)

    def _list(self, item: Item) -> tuple[dict[str, Stamp], dict[str, Listing]]:
        if not item.is_directory:
            stamps = {path: stamp for path in item.tops if (stamp := self.root.stamp(path))}
            if not (main := stamps.get(item.path)) or not stat.S_ISREG(main.mode):
                raise VanishedError
            return stamps, {}
        return self._walk(item.path)

    def _walk(self, path: str) -> tuple[dict[str, Stamp], dict[str, Listing]]:
        listings = self.root.walk(path)
        for directory, listing in listings.items():
            if listing.error:
                raise OSError(errno.EACCES, listing.error, directory)
        return stamps_under(path, listings), listings

    def _needs_a_copy(self, capture: Capture, file: OpenFile) -> bool:
        if file.may_grow or file.is_spooled:
            return False
        is_remote = self.writers.is_remote(file.path, file.device)
        return is_remote or capture.path in self._overwritten_in_flight

    def _has_gained_files(self, capture: Capture) -> bool:
        if not stat.S_ISDIR(capture.stamps[capture.path].mode):
            return False
        try:
            stamps, _ = self._walk(capture.path)
        except VanishedError:
            return False  # rotated away, and we have it all
        is_the_same_directory = stamps[capture.path].inode == capture.stamps[capture.path].inode
        return is_the_same_directory and bool(stamps.keys() - capture.stamps.keys())


def _outwait_the_tick(changed_ns: int) -> None:
    """Two writes within one tick of the kernel's clock can leave the same stamp."""
    if 0 <= (age_ns := time.time_ns() - changed_ns) < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age_ns) / 1e9)
