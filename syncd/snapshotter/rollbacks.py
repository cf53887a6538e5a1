"""Tells which of a root's files a rollback has given up. No clock takes part in that."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from syncd.capture.view import Item, TrialView
from syncd.snapshotter.stored import Stored, is_as_stored
from syncd.snapshotter.upload import was_written_here
from syncd.store import DamageError, NoSnapshotError, Snapshot
from syncd.store.rollback import given_up_snapshot, has_missed_a_rollback


class Rollbacks:
    """`read` gives an older snapshot by its number."""

    def __init__(self, read: Callable[[int], Snapshot], writer: str, rank: int) -> None:
        self._read, self._writer, self._rank = read, writer, rank
        self._snapshot = cache(self._snapshot_if_sound)

    def is_missed(self, stored: Stored, trial: str) -> bool:
        """A node that was at work may have trained on, so none of its saves can be trusted."""
        return has_missed_a_rollback(stored.trial(trial), self._writer, self._rank)

    def gave_up(self, stored: Stored, trial: str, item: Item) -> bool:
        """Whether the item is just as it was before the last rollback, which changed it."""
        number = given_up_snapshot(stored.trial(trial))
        if not (before := number and self._snapshot(number)):
            return False
        was_there = is_as_stored(item, Stored(before, stored.prefix).entries_of(item))
        return was_there and not is_as_stored(item, stored.entries_of(item))

    def is_followed(self, stored: Stored, view: TrialView) -> bool:
        """Whether the trial has been restored here, and has no checkpoint that was given up."""
        saves = [*view.checkpoints()]
        if any(self.gave_up(stored, view.directory, save) for save in saves):
            return False
        return not stored.checkpoints(view.directory) or any(
            is_as_stored(save, stored.entries_of(save))
            and not any(map(was_written_here, save.stamps.values()))
            for save in saves
        )

    def _snapshot_if_sound(self, number: int) -> Snapshot | None:
        with suppress(NoSnapshotError, DamageError):
            return self._read(number)
        return None
