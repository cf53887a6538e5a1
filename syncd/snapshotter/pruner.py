"""When the daemon prunes: while it makes snapshots, when something falls due, and at its end."""

import logging
import math
import random
import shlex
import time
from collections.abc import Callable, Iterable
from functools import partial

from syncd.base.words import count
from syncd.config.settings import Settings
from syncd.config.units import format_size
from syncd.errors import SyncdError
from syncd.store import DamageError, PruneResult, Retention, Store, Writer
from syncd.store.policy import with_defaults_from
from syncd.store.retention import HOUR
from syncd.store.scores import Score

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 600.0

Rank = Callable[[Store, str], Iterable[Score]]


class Pruner:
    """A failure is a warning, since all that is stored is still safe."""

    def __init__(
        self, settings: Settings, rank: Rank | None, on_damage: Callable[[], None]
    ) -> None:
        self.warning: str | None = None
        self._interval = settings.interval
        self._retention = Retention(
            settings.keep, settings.keep_within, settings.keep_checkpoints, settings.keep_best
        )
        self._rank = rank
        self._on_damage = on_damage
        self._joined: tuple[Store, Writer] | None = None
        self._is_new = self._is_remembered = self._has_failed = False
        self._pruned_head = 0
        self._due_at = math.inf

    def join(self, store: Store, writer: Writer) -> None:
        """Before the first commit, so that no other prune goes by the default meanwhile."""
        self._joined, self._pruned_head = (store, writer), writer.head.id
        self._is_new, self._is_remembered = not writer.head.id, False
        try:
            self._remember(store)
        except SyncdError as error:
            self._fail(error)

    def pause(self) -> float:
        # Spread out, so that the nodes of a job do not all prune at the same moment.
        return min(_PRUNE_SECONDS, 10 * self._interval) * random.uniform(0.75, 1.25)

    def prune_if_due(self, *, is_urgent: bool) -> float:
        """While the head stands and nothing falls due, the store is left alone."""
        pause = self.pause()
        if not self._joined:
            return pause
        head, is_due = self._joined[1].head.id, time.monotonic() >= self._due_at
        if head != self._pruned_head or is_due or is_urgent or self._has_failed:
            self._pruned_head = head
            result = self._prune(*self._joined, unless_within=pause / 2)
            if result and result.kept:
                self._pruned_head = max(result.kept)
                due_in = math.inf if result.due_in is None else result.due_in
                self._due_at = time.monotonic() + due_in
            elif result:  # another daemon has had the turn, but may be gone in an hour
                later = min(self._due_at, time.monotonic() + HOUR + pause)
                self._due_at = math.inf if is_due else later
        return pause

    def finish(self) -> None:
        """Prune once more, and say what the store holds."""
        if not self._joined or not self._joined[1].head.id:
            return
        store, writer = self._joined
        result = self._prune(store, writer)
        if self._has_failed:
            return
        held = format_size(result.stored if result else writer.committed_bytes)
        if result and result.waiting:
            log.info(
                "the store holds %s; a prune in an hour frees %s of that, "
                "or if nobody is reading, run `syncd prune --now %s`",
                held, format_size(result.waiting), shlex.quote(store.url),
            )  # fmt: skip
        else:
            log.info("the store holds %s", held)

    def _prune(self, store: Store, writer: Writer, unless_within: float = 0) -> PruneResult | None:
        """None after a failure, and for a store so young that it has nothing to remove."""
        keep = self._retention.keep
        is_young = self._is_new and writer.head.id <= (1 if keep == "auto" else keep or 0)
        rank = partial(self._rank, store) if self._rank else None
        try:
            self._remember(store)
            if is_young:
                self.warning, self._has_failed = None, False
                return None
            retention = self._retention_in(store)
            result = store.prune(retention, unless_within=unless_within, rank=rank)
        except Exception as error:  # noqa: BLE001 - whatever it is, status must show it
            self._fail(error)
            return None
        if result.kept or self._has_failed:
            self.warning, self._has_failed = result.warning, False
        log.debug("pruned %s", count(len(result.removed), "snapshot"))
        return result

    def _remember(self, store: Store) -> None:
        if not self._is_remembered and not (self._is_new and self._retention == Retention()):
            store.remember(retention := self._retention_in(store))
            if retention != self._retention:
                log.info(
                    "the store keeps more than the default, as it was once told to; "
                    "`syncd prune --remember` with --keep options changes that"
                )
        self._is_remembered = True

    def _retention_in(self, store: Store) -> Retention:
        """Asked each time, since another node may have been given more to keep."""
        return with_defaults_from(store.retention(), self._retention)

    def _fail(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, SyncdError) else repr(error)
        self.warning = f"old snapshots are not being pruned, so the store grows: {cause}"
        self._has_failed = True
        if isinstance(error, DamageError):
            self._on_damage()
