"""One item's way from "changed" to "committed". Only the queue changes a task."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from syncd.capture.readiness import Cause
from syncd.capture.view import Item, Role
from syncd.snapshotter.index import Seen
from syncd.store import Change, Directory, Entry

HELD = math.inf
"""The round of a task that waits for the next pass."""

CHANGED = "has changed since the last pass"

TINY_BYTES = 1 << 16
HEAVY_BYTES = 1 << 20
_LONG_WAIT_NS = 300 * 10**9


@dataclass(slots=True)
class Outcome:
    """An uploaded item."""

    seen: Seen

    entries: dict[str, Entry]
    """What the store will have for it, by path under the root."""

    change: Change | None
    """None if the store has that already."""

    is_restored: bool = False
    """We had not seen the stored version, yet it is here to the byte and the nanosecond."""

    continues: str | None = None
    """The writer of the stored log that this one, new to us, starts with."""

    members: Mapping[str, Seen] | None = None
    """Of a bundle, the files that were uploaded. Its `seen` then means nothing."""

    @property
    def is_part(self) -> bool:
        """It is only this node's part of a checkpoint, so the task is not over with its commit."""
        return self.seen.is_shared

    def shows_a_restore_from(self, writer: str) -> bool:
        files = (entry for entry in self.entries.values() if not isinstance(entry, Directory))
        is_copy = self.is_restored and any(entry.writer == writer for entry in files)
        return is_copy or self.continues == writer


def fresh_until(item: Item, settle: float) -> float:
    return time.monotonic() + settle - max(0, time.time_ns() - item.changed_ns) / 1e9


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    UPLOADED = auto()


@dataclass(eq=False, slots=True)
class Task:
    item: Item
    trial: str
    seen: Seen | None

    fresh_until: float
    """Until then the item is within its settle time, so whatever holds it up may well pass."""

    round: float = HELD
    """The pass or flush that asked for it."""

    next_round: float | None = None
    """The item changed after its upload had begun, and this round asks for the new version."""

    state: State = State.WAITING
    outcome: Outcome | None = None
    needs: Sequence[str] = ()
    """The checkpoints that a pointer names."""

    cause: Cause | None = None
    """What stopped the last try, and `reason` says it to the user."""

    reason: str = "is waiting for its turn"
    first_tried: float | None = None
    ready_at: float | None = None
    retry_at: float = 0.0
    started_at: float = 0.0
    failed_uploads: int = 0

    gives_way: bool = False
    """Its upload is to end at the next read."""

    bytes_read: int = 0
    """The most that any one try has read, so that failing again and again is no progress."""

    path: str = field(init=False)
    """The queue's key. A bundle's is no path, so that each of its files can get a task."""

    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.path, self.size = self.item.path + "/" * self.is_bundle, self.item.size

    @property
    def is_bundle(self) -> bool:
        """It has one try. The planner gives each file that it does not store a task of its own."""
        return self.item.role is Role.BUNDLE

    @property
    def paths(self) -> Collection[str]:
        """Of the items that it stands for."""
        return self.item.stamps if self.is_bundle else (self.path,)

    @property
    def is_checkpoint(self) -> bool:
        return self.item.role is Role.CHECKPOINT

    @property
    def is_log(self) -> bool:
        return self.item.role is Role.LOG

    @property
    def is_heavy(self) -> bool:
        return self.size > HEAVY_BYTES

    @property
    def is_alarming(self) -> bool:
        """The store's failure is not, since it is told once and not for each file."""
        if self.cause in {None, Cause.STORE, Cause.DISPLACED}:
            return False
        age_ns = time.time_ns() - self.item.changed_ns
        return self.cause in {Cause.STALE, Cause.NO_ROOM, Cause.FAULT} or age_ns > _LONG_WAIT_NS

    def describe(self) -> str:
        """Why it is not stored, worded to follow its path."""
        if self.state is State.UPLOADED:
            return "is waiting to be committed"
        if self.state is State.RUNNING and self.bytes_read:
            return "is being uploaded"
        return CHANGED if self.round == HELD else self.reason

    def is_worth_a_wait(self, settle: float) -> bool:
        """Whether a commit should wait for it. A file that never rests soon is not."""
        if self.state is not State.WAITING or self.is_bundle:
            return True
        if self.round == HELD or self.cause in {Cause.DISPLACED, Cause.VANISHED}:
            return False
        if self.first_tried is None or self.retry_at <= self.fresh_until:
            return True
        return self.ready_at is not None and self.ready_at <= self.first_tried + 2 * settle + 0.1
