"""Keeps a true picture of the root at little cost. Events only say where to look first."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from syncd.base.paths import join, name_of, parent_of
from syncd.capture.events import Events
from syncd.capture.layout import Layout
from syncd.capture.root import Listing, Root, VanishedError
from syncd.capture.trial import Stamp
from syncd.capture.view import TrialView

log = logging.getLogger(__name__)

_FULL_SCAN_SECONDS = 300.0
_FULL_SCANS_SHARE_OF_A_CORE = 0.0005
_HOT_SECONDS = 60.0
_COLD_PEEKS_PER_SCAN = 100
_COLD_PEEKS_WHILE_IDLE = 50
_DIRECTORY_PEEKS_PER_PASS = 250


class Scanner:
    """Reads directories again on an event, on a changed stamp of theirs or of a log, and slowly.

    Writes to an open log raise no event that we listen to, so logs and directories are peeked at
    in turn, and those that changed lately on every scan. `on_change` is given each trial's
    directory and new view, or None once it is gone.
    """

    def __init__(
        self,
        root: Root,
        layout: Layout,
        *,
        poll_seconds: float,
        use_events: bool,
    ) -> None:
        self.root = root
        self.views: Mapping[str, TrialView] = {}
        self._layout = layout
        self._poll_seconds = poll_seconds
        self._use_events = use_events
        self.on_change: Callable[[str, TrialView | None], None] = lambda *_: None
        self.scanned_at = time.monotonic()
        self._full_scan_cost = 0.0
        self._events = Events(root.path)
        self._lock = threading.Lock()
        self._listings: dict[str, Listing] = {}
        self._root_inode: int | None = None
        self._last_full_scan = -math.inf
        self._hot: dict[str, float] = {}
        self._cold: deque[str] = deque()
        self._passes = 0

    @property
    def has_events(self) -> bool:
        return self._events.active

    @property
    def is_idle(self) -> bool:
        """No log has grown lately, and any other change raises an event."""
        return not self._hot and self.has_events

    def scan(self, *, all_logs: bool = False, full: bool = False, also: Iterable[str] = ()) -> None:
        """Bring `views` up to date with the events and some peeks, or with more as asked."""
        with self._lock:
            now = time.monotonic()
            period = max(_FULL_SCAN_SECONDS, self._full_scan_cost / _FULL_SCANS_SHARE_OF_A_CORE)
            period = period if self.has_events else self._poll_seconds
            hinted = self._events.take()
            new_rules = self.root.exclusions.reload()
            full |= self._follow_root() or new_rules or now - self._last_full_scan >= period
            if full or hinted is None:
                self._last_full_scan, started = now, time.thread_time()
                self._read({"", *self._listings}, trust_names=not new_rules)
                self._full_scan_cost = time.thread_time() - started
            else:
                self._read((hinted & self._listings.keys()) | self._peek(all_logs, also))
            self.scanned_at = time.monotonic()

    def rest(self, seconds: float) -> None:
        """While the root is idle, wait that long or until an event."""
        if self.is_idle:
            self._events.has_news.wait(seconds)

    def close(self) -> None:
        with self._lock:
            self._use_events = False
            self._events.stop()

    def _follow_root(self) -> bool:
        """Notice a root that was deleted or replaced, which silences its events."""
        stamp = self._stamp("")
        inode = stamp.inode if stamp else None
        if inode == self._root_inode and not self._events.died:
            return False
        if inode is None:
            log.warning("%s is gone; the store keeps its data until it is back", self.root.path)
            self._events.stop()
        elif self._use_events:
            self._events.start()
        self._root_inode = inode
        return True

    def _peek(self, all_logs: bool, also: Iterable[str]) -> set[str]:
        """The directories whose own stamp, or that of a log in them, has changed."""
        now = time.monotonic()
        self._hot = {path: at for path, at in self._hot.items() if now - at < _HOT_SECONDS}
        if all_logs or not self._cold:
            self._cold = deque(self._directories_to_peek_at(is_a_pass=all_logs))
            self._cold.extend(path for view in self.views.values() for path in view.growing)
        most = _COLD_PEEKS_WHILE_IDLE if self.is_idle else _COLD_PEEKS_PER_SCAN
        turn = len(self._cold) if all_logs else min(len(self._cold), most)
        changed = set()
        known: Stamp | None
        for path in [*also, *self._hot, *(self._cold.popleft() for _ in range(turn))]:
            if listing := self._listings.get(path):
                directory, known = path, listing.stamp
            else:
                directory, _, name = path.rpartition("/")
                if not (listing := self._listings.get(directory)):
                    continue
                known = listing.entries.get(name)
            if self._stamp(path) != known:
                changed.add(directory)
        return changed

    def _directories_to_peek_at(self, *, is_a_pass: bool) -> Iterable[str]:
        """Directories do raise events, so for them a share in each pass is enough."""
        if not self.has_events:
            return self._listings
        if not is_a_pass:
            return ()
        self._passes += 1
        shares = len(self._listings) // _DIRECTORY_PEEKS_PER_PASS + 1
        return islice(self._listings, self._passes % shares, None, shares)

    def _stamp(self, path: str) -> Stamp | None:
        try:
            return self.root.stamp(path)
        except OSError:
            return None  # listing it will tell why

    def _read(self, directories: Iterable[str], *, trust_names: bool = True) -> None:
        """List directories, and below them whatever is new or has a new stamp."""
        changed, renamed, done = set(), set(), set()
        unread = sorted(directories, reverse=True)
        while unread:
            directory = unread.pop()
            if directory in done or not self._is_reachable(directory):
                continue
            done.add(directory)
            old = self._listings.get(directory)
            try:
                new = self.root.list(directory, old if trust_names else None)
            except VanishedError:
                renamed |= self._drop(directory)
                continue
            if new != old:
                changed.add(directory)
                if old is None or _names(old) != _names(new):
                    renamed.add(directory)
                self._replace(directory, old, new)
            unread.extend(self._outdated_children(directory, new))
        if changed or renamed or self._layout.claimer.undecided():
            self._publish(self._layout.arrange(self._listings, changed, renamed))

    def _is_reachable(self, directory: str) -> bool:
        parent = self._listings.get(parent_of(directory))
        return not directory or (parent is not None and name_of(directory) in parent.entries)

    def _outdated_children(self, directory: str, listing: Listing) -> Iterable[str]:
        for name in listing.directories:
            child = self._listings.get(path := join(directory, name))
            if child is None or child.stamp != listing.entries[name]:
                yield path

    def _replace(self, directory: str, old: Listing | None, new: Listing) -> None:
        self._listings[directory] = new
        if old is None and not self.views:
            return
        for name in set(old.directories if old else ()) - set(new.directories):
            self._drop(join(directory, name))
        now = time.monotonic()
        for name in new.logs:
            if old is None or old.entries.get(name) != new.entries[name]:
                self._hot[join(directory, name)] = now

    def _drop(self, directory: str) -> set[str]:
        dropped, unread = set(), [directory]
        while unread:
            current = unread.pop()
            if listing := self._listings.pop(current, None):
                dropped.add(current)
                unread.extend(join(current, name) for name in listing.directories)
        return dropped

    def _publish(self, views: Mapping[str, TrialView]) -> None:
        earlier, self.views = self.views, views
        for directory in earlier.keys() - views.keys():
            self.on_change(directory, None)
        for directory, view in views.items():
            if view is not earlier.get(directory):
                self.on_change(directory, view)


def _names(listing: Listing) -> tuple[object, ...]:
    """All that the layout goes by."""
    return listing.entries.keys(), listing.left_out.keys(), {*listing.directories}, {*listing.links}
