"""The actor on a node, which uploads and removes the parts there as it is told."""

import contextlib
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from syncd.base import Timings, spawn
from syncd.errors import SyncdError
from syncd.process.spot import watch_for_notice
from syncd.store import TEMPORARY_PREFIX, Change, File, Writer
from syncd_ray.cluster.kv import Part
from syncd_ray.cluster.place import Place
from syncd_ray.cluster.uploading import NODE_RANK, NODE_WRITER, staged, upload, walk

_BATCH_BYTES = 8 << 20

Spot = tuple[str, str | None]
"""The cloud whose notice a node is to listen for, and its metadata server if not the usual one."""


@dataclass(frozen=True)
class Orders:
    send: Sequence[Part] = ()
    """The most urgent first."""

    remove: Sequence[str] = ()


@dataclass(frozen=True)
class AgentReport:
    staged: dict[str, int]
    """The sizes of those parts to send that are in the store now."""

    missing: list[str]
    """Parts to send that are not on the disk."""

    removed: Sequence[str]
    progress: int
    is_short_of_space: bool
    problem: str | None

    has_notice: bool = False
    """The cloud is about to take the node back."""


class _OvertakenError(Exception):
    """Another part is more urgent. The chunks that were sent are not sent again later."""


class SyncdAgent:
    """Uploads one node's parts. If it dies, the next agent is given the same orders."""

    def __init__(self, place: Place, spot: Spot | None = None) -> None:
        self._place = place
        self._writer: Writer | None = None
        self._send: Sequence[Part] = ()
        self._staged: dict[str, int] = {}
        self._missing: set[str] = set()
        self._progress = 0
        self._furthest: dict[Part, int] = {}
        """The most that one try has read of a batch, by its first part. A retry is no progress."""

        self._problem: str | None = None
        self._news = threading.Condition()
        self._notice = threading.Event()
        spawn("agent", self._work)
        if spot:
            watch_for_notice(*spot, lambda _: self._notice.set(), until=self._notice)

    def update(self, orders: Orders) -> AgentReport:
        for part_id in orders.remove:
            self._remove(part_id)
        with self._news:
            self._send = orders.send
            self._news.notify()
            ids = {part.id for part in orders.send}
            self._staged = {key: size for key, size in self._staged.items() if key in ids}
            self._missing &= ids
            self._furthest = {p: size for p, size in self._furthest.items() if p.id in ids}
            return AgentReport(
                dict(self._staged),
                list(self._missing),
                orders.remove,
                self._progress,
                self._place.is_short_of_space(),
                self._problem if ids else None,
                self._notice.is_set(),
            )

    def _remove(self, part_id: str) -> None:
        """By a rename first, so that no reader lists half of it."""
        directory = self._place.part(part_id)
        doomed = directory.with_name(f"{TEMPORARY_PREFIX}{part_id}")
        with contextlib.suppress(OSError):
            directory.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def _unsent(self) -> list[Part]:
        with self._news:
            return [p for p in self._send if p.id not in self._staged and p.id not in self._missing]

    def _work(self) -> None:
        while True:
            with self._news:
                unsent = self._news.wait_for(self._unsent)
            try:
                self._stage(self._batch(unsent))
                self._problem = None
            except _OvertakenError:
                pass
            except Exception as error:  # noqa: BLE001 - whatever it is, the driver must hear of it
                if unsent[0] in self._unsent():  # else it was removed under us
                    self._problem = str(error) if isinstance(error, SyncdError) else repr(error)
                    time.sleep(Timings().store_retry)

    def _batch(self, unsent: Sequence[Part]) -> list[Part]:
        """Small parts share a commit, and none waits for a large one."""
        batch: list[Part] = []
        total = 0
        for part in unsent:
            top = self._place.part(part.id) / part.path
            if not top.exists():
                with self._news:
                    self._missing.add(part.id)
                continue
            total += sum(status.st_size for _, status in walk(top))
            if batch and total > _BATCH_BYTES:
                break
            batch.append(part)
        return batch

    def _stage(self, batch: Sequence[Part]) -> None:
        if not batch:
            return
        read = 0

        def on_read(length: int) -> None:
            nonlocal read
            with self._news:
                if next(iter(self._unsent()), None) not in batch:
                    raise _OvertakenError
                read += length
                if read > self._furthest.get(batch[0], 0):
                    self._furthest[batch[0]] = read
                    self._progress += length

        place = self._place
        self._writer = self._writer or place.open_store().writer(
            NODE_WRITER, state_dir=place.folder()
        )
        changes = []
        for part in batch:
            entries = upload(self._writer, place.part(part.id) / part.path, on_read)
            put = {staged(part.id) + rest: entry for rest, entry in entries.items()}
            changes.append(Change("", put, rank=NODE_RANK))
        rejected = self._writer.commit(changes).rejected
        with self._news:
            for at, (part, change) in enumerate(zip(batch, changes, strict=True)):
                if at not in rejected:
                    files = (entry for entry in change.put.values() if isinstance(entry, File))
                    self._staged[part.id] = sum(file.size for file in files)
