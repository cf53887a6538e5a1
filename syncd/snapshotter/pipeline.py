"""The threads behind snapshots: one joins the store and makes passes, one prunes."""

import hashlib
import logging
import math
import os
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from syncd.base import linux
from syncd.capture.capturer import Capturer
from syncd.capture.scanner import Scanner
from syncd.config.settings import Settings
from syncd.config.units import count
from syncd.errors import StoreError, SyncdError
from syncd.snapshotter.loop import Snapshotter
from syncd.snapshotter.ranks import with_rank
from syncd.store import NewerFormatError, Retention, Store, StoreRefusedError, Writer

log = logging.getLogger(__name__)

_LINGER_SECONDS = 5.0
_RECONNECT_SECONDS = 2.0
_PRUNE_SECONDS = 300.0
_REFRESH_SECONDS = 1800.0


class SnapshotService:
    """Every method is thread-safe, and none waits for the store."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        scanner: Scanner,
        capturer: Capturer,
        state_dir: Path,
        on_checkpoint: Callable[[str, str, int | None], None],
    ) -> None:
        self.writer: Writer | None = None
        self.snapshotter: Snapshotter | None = None
        """This and `writer` are None until the store has answered."""
        self.has_tried = threading.Event()
        self._failure: SyncdError | None = None
        self._settings = settings
        self._store = store
        self._scanner = scanner
        self._capturer = capturer
        self._state_dir = state_dir
        self._on_checkpoint = on_checkpoint
        self._retention = Retention(settings.keep, settings.keep_within, settings.keep_checkpoints)
        self._flushes: deque[tuple[Callable[[], bool], threading.Event]] = deque()
        self._closing = threading.Event()
        self._passes = threading.Thread(target=self._serve, name="syncd-passes", daemon=True)
        self._found_it_empty = False
        self._tidy_head = 0
        """The head at our start or our last prune. While it stands, the store is left alone."""
        self._is_urgent = False
        self._was_cut_short = False
        self._taken: deque[str] = deque()
        self._refreshed = time.monotonic()

    @property
    def error(self) -> SyncdError | None:
        return self._failure or (self.snapshotter.error if self.snapshotter else None)

    @property
    def cannot_start(self) -> bool:
        """The store gave an answer that waiting will not change."""
        error = self._failure
        is_final = isinstance(error, StoreRefusedError | NewerFormatError)
        return error is not None and (is_final or not isinstance(error, StoreError))

    @property
    def is_behind(self) -> bool:
        """A flush has been given up, and nothing has made up for it since."""
        return self._was_cut_short or any(give_up() for give_up, _ in self._flushes.copy())

    @property
    def progress(self) -> int:
        return self.snapshotter.progress if self.snapshotter else 0

    def start(self) -> None:
        self._passes.start()
        if not self._settings.once:
            threading.Thread(target=self._prune_often, name="syncd-prune", daemon=True).start()

    def flush(self, give_up: Callable[[], bool]) -> threading.Event:
        """Ask for all that is in the root now to be stored. The event is set when that is over."""
        over = threading.Event()
        self._flushes.append((give_up, over))
        return over

    def take_over(self, trial: str) -> None:
        """Claim a trial with the next snapshot, whoever owns it. It is named as under the root."""
        self._taken.append(trial)

    def hurry(self) -> None:
        self._is_urgent = True
        if self.snapshotter:
            self.snapshotter.hurry()

    def prune(self, unless_within: float = 0) -> None:
        keep = self._retention.keep or 0
        if self._found_it_empty and self.writer and self.writer.head.id <= keep:
            return  # a store this young has nothing to remove
        try:
            removed = self._store.prune(self._retention, unless_within=unless_within).removed
        except SyncdError as error:
            log.warning("cannot prune, which loses nothing: %s", error)
        else:
            log.debug("pruned %s", count(len(removed), "snapshot"))

    def close(self) -> None:
        """Waits for a request in flight."""
        self._closing.set()
        if self._passes.is_alive():
            self._passes.join()
        self._store.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                self._turn(self.snapshotter or self._join())
            except SyncdError as error:
                self._failure = error
            except Exception as error:
                if not self._failure:
                    log.exception("a pass failed; please report this")
                self._failure = SyncdError(f"a pass failed with {error!r}", "please report this")
            self.has_tried.set()
            while self._failure and self._flushes and self._flushes[0][0]():
                self._flushes.popleft()[1].set()
            if self._failure:
                self._refreshed = -math.inf
                self._closing.wait(_RECONNECT_SECONDS)
        if self.snapshotter:
            self.snapshotter.close()

    def _join(self) -> Snapshotter:
        settings = self._settings
        self.writer = self.writer or self._store.writer(
            writer_name(settings.root, settings.node_rank),
            experiment=settings.experiment,
            state_dir=self._state_dir,
        )
        self._tidy_head = self.writer.head.id
        self._found_it_empty = not self._tidy_head
        self.snapshotter = Snapshotter(
            self._scanner,
            self._capturer,
            self.writer,
            state_dir=self._state_dir,
            store_url=self._store.url,
            prefix=settings.trial or "",
            nodes=settings.nodes,
            on_checkpoint=self._on_checkpoint,
        )
        if self._is_urgent:
            self.snapshotter.hurry()
        self._failure = None
        self.has_tried.set()
        return self.snapshotter

    def _turn(self, snapshotter: Snapshotter) -> None:
        """Serve one flush, or make one pass and wait out the interval."""
        interval, started = self._settings.interval, time.monotonic()
        # Others may have pruned the snapshot that we know. An idle daemon still asks nothing.
        if started - self._refreshed > _REFRESH_SECONDS and snapshotter.has_work() and self.writer:
            self.writer.refresh()
            self._refreshed = started
        while self._taken:
            snapshotter.take_over(self._taken.popleft())
        if self._flushes:
            give_up, over = self._flushes[0]
            is_over = snapshotter.flush(interval, lambda: give_up() or self._closing.is_set())
            self._was_cut_short = not is_over and not snapshotter.waiting()
            self._failure = None
            self._flushes.popleft()
            over.set()
        elif self._settings.once:
            self._closing.wait(0.02)
        else:
            linger = min(interval, _LINGER_SECONDS)
            snapshotter.run_pass(linger, self._is_wanted)
            self._failure, self._was_cut_short = None, False
            linux.return_freed_memory()
            snapshotter.idle(started + interval, linger, self._is_wanted)

    def _is_wanted(self) -> bool:
        return bool(self._flushes) or self._closing.is_set()

    def _prune_often(self) -> None:
        period = min(_PRUNE_SECONDS, 10 * self._settings.interval)
        # Spread out, so that the nodes of a job do not all prune at the same moment.
        while not self._closing.wait(period * random.uniform(0.75, 1.25)):
            if self.writer and self.writer.head.id != self._tidy_head:
                self._tidy_head = self.writer.head.id
                self.prune(unless_within=period / 2)


def writer_name(root: Path, rank: int = 0) -> str:
    """Outlasts a restart and the loss of the state, and differs between nodes and between roots."""
    host = socket.gethostname()
    digest = hashlib.blake2b(os.fsencode(f"{host}\0{root}"), digest_size=4).hexdigest()
    return with_rank(f"{host.partition('.')[0][:24]}-{digest}", rank)
