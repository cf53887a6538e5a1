"""Opens files, logs and checkpoints at a moment when they are whole."""

import errno
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from syncd.capture import logs
from syncd.capture.budget import FileBudget
from syncd.capture.completeness import Completeness, History
from syncd.capture.formats import is_cut_short
from syncd.capture.open_file import ChangedError, OpenFile
from syncd.capture.recognition import Kinds
from syncd.capture.root import Listing, Root, VanishedError, name_of
from syncd.capture.trial import Stamp
from syncd.capture.view import Item, stamps_under
from syncd.capture.writers import NotReadyError, Readiness

# Two writes within one tick of the kernel's clock can leave the same stamp.
_CLOCK_TICK_NS = 20_000_000
# A rewritten log that is written on without pause never settles. By then the rewrite is over.
_REWRITE_SETTLE_TIMES = 5


class RewrittenLogError(NotReadyError):
    """A log no longer extends its stored version, and will be ready soon."""


@dataclass
class Capture:
    """An item at one moment. Its files stay readable until `Capturer.release`."""

    path: str
    stamps: dict[str, Stamp] = field(default_factory=dict)
    files: list[OpenFile] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)

    extends_stored: bool = False
    """It is a log that begins with its stored version."""

    may_gain_its_tail: bool = False
    """It is a log whose unterminated end may count later, even if the file stays as it is."""

    unsettled_tail: float | None = None
    """Seconds until the unterminated end of a log may count, if no one writes on."""


class Capturer:
    """Its methods raise `NotReadyError`, `VanishedError`, or `OSError` for an unreadable file."""

    def __init__(self, root: Root, kinds: Kinds, budget: FileBudget, settle: float) -> None:
        self.root = root
        self.kinds = kinds
        self.budget = budget
        self.readiness = Readiness(root.path, settle)
        self.completeness = Completeness(root.path, kinds, self.readiness)
        self._overwritten_in_flight: set[str] = set()

    def open(self, item: Item) -> Capture:
        """A plain file, a link, or a directory without what is in it."""
        with self._capturing(item.path) as capture:
            stamp = self.root.stamp(item.path)
            if stamp is None or stat.S_IFMT(stamp.mode) != stat.S_IFMT(item.stamp.mode):
                raise VanishedError
            self._add(capture, item.path, stamp)
            for file in capture.files:
                self._require_whole(file, capture)
        return capture

    def open_log(self, path: str, stored_size: int, extends: Callable[[OpenFile], bool]) -> Capture:
        """A log up to its last whole record. `extends` compares it with its stored version."""
        with self._capturing(path) as capture:
            file = self._open_file(capture, path)
            form = logs.log_format(name_of(path))
            with file.descriptor() as descriptor:
                if form is None or logs.belies_its_name(descriptor, form):
                    self._require_whole(file, capture)
                    return capture
                file.may_grow = True
                capture.extends_stored = extends(file)
                self._cut(capture, descriptor, form, stored_size)
        return capture

    def open_checkpoint(
        self, item: Item, surroundings: Mapping[str, Listing], history: History
    ) -> Capture:
        """Every file of a checkpoint directory. `surroundings` list its parent and siblings."""
        with self._capturing(item.path) as capture:
            stamps, inside = self._list_checkpoint(item.path)
            self.completeness.require(item.path, item.kind, {**surroundings, **inside}, history)
            pin = self.budget.can_pin(len(stamps))
            capture.stamps.update(stamps)
            for path, stamp in stamps.items():
                self._add(capture, path, stamp)
                if stat.S_ISREG(stamp.mode):
                    self._require_whole(capture.files[-1], capture)
                    if not pin:
                        capture.files[-1].unpin()
            # What was judged must be what was opened.
            if not capture.stamps == stamps == self._list_checkpoint(item.path)[0]:
                raise ChangedError(item.path)
        return capture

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
        for key in (*capture.stamps, f"{capture.path}/doubt/", f"{capture.path}/rewrite/"):
            self.readiness.forget(key)

    def release(self, capture: Capture) -> None:
        self.budget.release(capture.files)

    @contextmanager
    def _capturing(self, path: str) -> Iterator[Capture]:
        capture = Capture(path)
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
        file = OpenFile(self.root, path)
        self.budget.hold(file)
        capture.files.append(file)
        capture.stamps[path] = file.stamp
        return file

    def _require_whole(self, file: OpenFile, capture: Capture) -> None:
        subject = "" if file.path == capture.path else f"has a file, {name_of(file.path)}, that "
        age_ns = time.time_ns() - file.stamp.ctime_ns
        if 0 <= age_ns < _CLOCK_TICK_NS:
            time.sleep((_CLOCK_TICK_NS - age_ns) / 1e9)
        with file.descriptor() as descriptor:
            has_writer = self.readiness.has_writer(file.path, descriptor)
            if has_writer:
                raise NotReadyError(f"{subject}is open for writing")
            if is_cut_short(descriptor, file.path, file.size):
                raise NotReadyError(f"{subject}is cut short")
        if has_writer is None:
            self.readiness.require_settled(capture.path, capture.stamps.values())

    def _cut(
        self, capture: Capture, descriptor: int, form: logs.LogFormat, stored_size: int
    ) -> None:
        (file,) = capture.files
        path, size = file.path, file.stamp.size
        has_writer = self.readiness.has_writer(path, descriptor)
        settles_in = self.readiness.settle - self.readiness.still_for(path, [file.stamp])
        start = stored_size if capture.extends_stored else 0
        file.size = logs.end_of_records(descriptor, form, start, size)
        if size and not file.size and path.endswith(".json"):
            # It may be no log, but one document that is replaced sooner than it settles.
            if has_writer or not logs.tail_is_whole(descriptor, form, 0, size):
                raise NotReadyError("has no whole record")
            file.size = size
        capture.may_gain_its_tail = file.size < size and bool(has_writer or settles_in > 0)
        if file.size < size and not has_writer:
            if settles_in > 0:
                capture.unsettled_tail = settles_in
            elif logs.tail_is_whole(descriptor, form, file.size, size):
                file.size = size
        if capture.extends_stored or not stored_size:
            return
        if settles_in > 0 and (has_writer is not False or file.size < size or not size):
            patience = _REWRITE_SETTLE_TIMES * self.readiness.settle
            if self.readiness.since(f"{path}/rewrite/") < patience:
                raise RewrittenLogError("is being rewritten", ready_in=settles_in)
        if not file.size and (size or path.endswith(".json")):
            raise NotReadyError("was rewritten and has no whole record")

    def _list_checkpoint(self, path: str) -> tuple[dict[str, Stamp], dict[str, Listing]]:
        listings = self.root.walk(path)
        for directory, listing in listings.items():
            if listing.error:
                raise OSError(errno.EACCES, listing.error, directory)
        return stamps_under(path, listings), listings

    def _needs_a_copy(self, capture: Capture, file: OpenFile) -> bool:
        if file.may_grow or file.is_spooled:
            return False
        if capture.path in self._overwritten_in_flight:
            return True
        # A descriptor does not keep a file alive that another host deletes.
        with file.descriptor() as descriptor:
            return self.readiness.is_remote(file.path, descriptor)

    def _has_gained_files(self, capture: Capture) -> bool:
        try:
            stamps, _ = self._list_checkpoint(capture.path)
        except VanishedError:
            return False  # rotated away, and we have it all
        is_the_same_directory = stamps[capture.path].inode == capture.stamps[capture.path].inode
        return is_the_same_directory and bool(stamps.keys() - capture.stamps.keys())
