"""Filesystem events, reduced to a set of directories that are worth a look."""

import logging
import os
import threading
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

log = logging.getLogger(__name__)

# No "modified": a busy trainer would cost us an event per line. The scanner polls open logs.
_EVENTS: list[type[events.FileSystemEvent]] = [
    events.DirAttribEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
    events.EventsLostEvent,
    events.FileAttribEvent,
    events.FileClosedEvent,
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
]
_MOST_HINTS = 10_000


class Events(events.FileSystemEventHandler):
    """Collects events between two scans."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._observer: BaseObserver | None = None
        self._lock = threading.Lock()
        self._directories: set[str] | None = set()
        self.has_news = threading.Event()

    @property
    def active(self) -> bool:
        observer = self._observer
        return bool(
            observer and observer.is_alive() and all(e.is_alive() for e in observer.emitters)
        )

    @property
    def died(self) -> bool:
        """Deleting the root ends its watch, even if a new root gets the same inode."""
        return self._observer is not None and not self.active

    def start(self) -> None:
        """Watch the directory that is at the root's path now."""
        self.stop()
        observer = Observer()
        try:
            observer.schedule(self, str(self._root), recursive=True, event_filter=_EVENTS)
            observer.start()
        except OSError as error:
            observer.unschedule_all()
            log.warning(
                "cannot watch %s for events (%s), so it is polled instead; to have events, raise "
                "fs.inotify.max_user_watches and fs.inotify.max_user_instances",
                self._root,
                error.strerror or error,
            )
        else:
            self._observer = observer

    def stop(self) -> None:
        if observer := self._observer:
            self._observer = None
            observer.stop()
            observer.join()

    def take(self) -> set[str] | None:
        """The directories that had events since the last call; None if any may have."""
        with self._lock:
            directories, self._directories = self._directories, set()
            self.has_news.clear()
        return directories

    def dispatch(self, event: events.FileSystemEvent) -> None:
        with self._lock:
            self.has_news.set()
            if self._directories is None:
                return
            if isinstance(event, events.EventsLostEvent) or len(self._directories) > _MOST_HINTS:
                self._directories = None
                return
            for path in filter(None, (event.src_path, event.dest_path)):
                directory = os.path.dirname(os.fsdecode(path))
                self._directories.add(directory[len(str(self._root)) :].lstrip("/"))
