"""One item's way from "changed" to "committed"."""

import time
from dataclasses import dataclass, field

from syncd.capture.recognition import series_of
from syncd.capture.view import Item, Role
from syncd.snapshotter.index import Seen
from syncd.store import Change, Directory, Entry

_HEAVY_BYTES = 1 << 20
_SOON_SECONDS = 0.2
_LATER_SECONDS = 2.0
_FAILED_UPLOADS_WORTH_A_WAIT = 2


@dataclass(frozen=True, slots=True)
class Outcome:
    """An uploaded item."""

    seen: Seen

    entries: dict[str, Entry]
    """What the store will have for it, by path under the root."""

    change: Change | None
    """None if the store has that already."""

    is_restored: bool = False
    """We had not seen the stored version, yet it is here to the byte and the nanosecond."""

    @property
    def is_part(self) -> bool:
        """It is only this node's part of a checkpoint, so the task is not over with its commit."""
        return self.seen.is_shared

    def was_written_by(self, writer: str) -> bool:
        files = (entry for entry in self.entries.values() if not isinstance(entry, Directory))
        return any(entry.writer == writer for entry in files)


@dataclass(eq=False, slots=True)
class Task:
    item: Item
    trial: str
    seen: Seen | None
    step: int | None = None

    fresh_until: float = 0.0
    """Until then the item is within its settle time, so whatever holds it up may well pass."""

    needs: list[str] = field(default_factory=list)
    """The checkpoints that a pointer names."""

    obstacle: Exception | None = None
    """What stopped the last try, and `reason` says it to the user."""

    reason: str = "is waiting for its turn"
    outcome: Outcome | None = None
    is_committed: bool = False

    first_tried: float | None = None
    ready_at: float | None = None
    retry_at: float = 0.0
    started_at: float = 0.0
    failed_uploads: int = 0

    bytes_read: int = 0
    """The most that any one try has read, so that failing again and again is no progress."""

    size: int = field(init=False)
    series: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.item.size
        self.series = series_of(self.path) if self.is_checkpoint else None

    @property
    def path(self) -> str:
        return self.item.path

    @property
    def is_checkpoint(self) -> bool:
        return self.item.role is Role.CHECKPOINT

    @property
    def is_heavy(self) -> bool:
        return self.size > _HEAVY_BYTES

    def postpone(self, reason: str, ready_in: float | None = None) -> None:
        now = time.monotonic()
        self.reason, self.outcome = reason, None
        self.first_tried = self.first_tried or now
        self.ready_at = None if ready_in is None else now + ready_in
        # A checkpoint that is overwritten all the time is whole only in short moments.
        is_in_flight = now < self.fresh_until + (60 if self.series else 0)
        pause = _SOON_SECONDS if is_in_flight else _LATER_SECONDS
        self.retry_at = now + max(0.02, pause if ready_in is None else min(pause, ready_in))

    def count_failed_upload(self) -> None:
        """However long the failed upload took, the next try gets its own time to wait."""
        self.failed_uploads += 1
        if self.failed_uploads <= _FAILED_UPLOADS_WORTH_A_WAIT:
            self.first_tried = None

    def is_worth_a_wait(self, settle: float) -> bool:
        """Whether a commit should wait for it. A file that never rests soon is not."""
        if self.first_tried is None or self.retry_at <= self.fresh_until:
            return True
        return self.ready_at is not None and self.ready_at <= self.first_tried + 2 * settle + 0.1

    def try_at_once(self) -> None:
        self.first_tried, self.retry_at = None, 0.0
