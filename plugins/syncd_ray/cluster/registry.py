"""Decides which saves are sent, committed, kept and removed. It makes no request of its own."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from syncd.store import is_under
from syncd_ray.cluster.agent import AgentReport, Orders
from syncd_ray.cluster.kv import Part, Whereabouts


@dataclass(eq=False)
class Save:
    """One version of a checkpoint, or of a plain file that a worker wrote."""

    path: str
    trial: str
    number: int
    parts: tuple[Part, ...] = ()
    state: Literal["pending", "stored", "gone"] = "pending"
    is_file: bool = False

    marker: bytes = b""
    """Stored with it, as its `.syncd-complete`."""

    is_wanted: bool = False
    """It goes first, and waits for no round."""

    is_amended: bool = False
    """The store has files of it that the local copy lacks."""

    deleted_at: int | None = None
    """When Ray deleted it, by `CheckpointRegistry.tick`."""


class CheckpointRegistry:
    """Not thread-safe. `publish` is told whenever the whereabouts of a path change.

    What Ray deletes is hidden at once. It stays while a state of Ray's names it, and while it is
    the last that its trial has in the store, since its successor may yet be lost with a node.
    """

    def __init__(self, keep_local: int, publish: Callable[[str, Whereabouts | None], None]) -> None:
        self.tick = itertools.count(1).__next__
        self.pending: dict[Save, None] = {}
        self.gone_at: dict[str, float] = {}
        """When a path was dropped. Infinity if it was lost, since Ray hears of that only later."""

        self.to_erase: dict[str, str] = {}
        """Paths that must leave the store, with their trials."""

        self.awaited: Collection[str] = ()
        """The checkpoints for which a state of Ray's is held back."""

        self._keep_local = keep_local
        self._released = 0
        self._publish = publish
        self._saves: dict[str, list[Save]] = {}
        self._deleted: dict[Save, None] = {}
        self._newest_stored: dict[str, Save] = {}
        self._borrowed: dict[str, str] = {}
        self._staged: dict[str, int] = {}
        self._copies: dict[str, dict[str, int]] = defaultdict(dict)
        self._trash: dict[str, set[str]] = defaultdict(set)

    def current(self, path: str) -> Save | None:
        return self._saves[path][-1] if path in self._saves else None

    def is_stored(self, path: str) -> bool:
        """In any version, since a name that is saved over may always have a newer on its way."""
        return path in self._saves and self._saves[path][0].state == "stored"

    def inherit(self, path: str, trial: str) -> None:
        """A checkpoint that the store had at the start. Those of a trial come oldest first."""
        self._saves[path] = [save := Save(path, trial, self.tick(), state="stored")]
        self._newest_stored[trial] = save
        self._show(path)

    def add(self, path: str, trial: str, parts: Sequence[Part]) -> Save:
        save = Save(path, trial, self.tick(), tuple(parts), is_file=parts[0].is_file)
        # The first that is pending goes on, or a name that is saved over often would never arrive.
        overtaken = [other for other in self._saves.get(path, ()) if other in self.pending][1:]
        self._saves.setdefault(path, []).append(save)
        self.pending[save] = None
        for other in overtaken:
            self._drop(other)
        self._show(path)
        return save

    def want(self, path: str) -> None:
        if save := self.current(path):
            save.is_wanted = True

    def release(self, last: int | None = None) -> None:
        """Have the saves up to this number sent, or all that there are."""
        self._released = max(self._released, self.tick() if last is None else last)

    def rescue(self, nodes: Collection[str]) -> None:
        """These are about to go. Each trial's newest save on them is sent first."""
        there = [save for save in self.pending if any(part.node in nodes for part in save.parts)]
        for save in {save.trial: save for save in there if not save.is_file}.values():
            save.is_wanted = True
        if there:
            self.release()

    @property
    def newest_waiting(self) -> int:
        """The number of the last save that waits for a round, or 0."""
        return max((save.number for save in self.pending if not self._is_due(save)), default=0)

    @property
    def is_sending(self) -> bool:
        return any(self._is_due(save) and self.unsent(save) for save in self.pending)

    def amend(self, path: str) -> None:
        if save := self.current(path):
            save.is_amended = True
            self._show(path)

    def delete(self, top: str) -> None:
        paths = [top] if top in self._saves else [p for p in self._saves if is_under(p, top)]
        for path in paths:
            for save in self._saves[path]:
                save.deleted_at, self._deleted[save] = self.tick(), None
            self._show(path)

    def undelete(self, save: Save) -> None:
        save.deleted_at = None
        self._deleted.pop(save, None)
        self._show(save.path)

    def borrow(self, borrower: str, path: str | None) -> None:
        """Keep a donor's checkpoint readable for its clone, even if Ray deletes it."""
        returned = self._borrowed.pop(borrower, None)
        if path:
            self._borrowed[borrower] = path
        for changed in {returned, path} & self._saves.keys():
            self._show(str(changed))

    def discard(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._staged.pop(part.id, None)
            self._copies[part.node].pop(part.id, None)
            self._trash[part.node].add(part.id)

    # The nodes

    def unsent(self, save: Save) -> list[Part]:
        parts = save.parts if save in self.pending else ()
        return [part for part in parts if part.id not in self._staged]

    def orders(self) -> dict[str, Orders]:
        """By node. What a reader waits for goes first, and what Ray has deleted last."""

        def urgency(save: Save) -> tuple[bool, bool, bool]:
            return not save.is_wanted, save.path not in self.awaited, save in self._deleted

        send: dict[str, list[Part]] = defaultdict(list)
        for save in sorted(filter(self._is_due, self.pending), key=urgency):
            for part in self.unsent(save):
                send[part.node].append(part)
        nodes = {*send, *self.untidy_nodes()}
        return {node: Orders(send[node], list(self._trash[node])) for node in nodes}

    def will_make_room(self, node: str) -> bool:
        return node in self.holders() or bool(self._trash[node])

    def holders(self) -> set[str]:
        """The nodes with parts of saves that are not stored."""
        return {part.node for save in self.pending for part in save.parts}

    def hear(self, node: str, report: AgentReport) -> None:
        unsent = {part.id for save in self.pending for part in self.unsent(save)}
        self._staged |= {key: size for key, size in report.staged.items() if key in unsent}
        self._trash[node].difference_update(report.removed)
        if report.is_short_of_space:
            self.evict(node, keep=0)
            self.release()

    def lose(self, is_lost: Callable[[Part], bool]) -> list[tuple[Save, Part]]:
        """Give up the saves that lack such a part, and tell which of them Ray still counts on."""
        lost = {save: part for save in self.pending for part in self.unsent(save) if is_lost(part)}
        for save in lost:
            self._drop(save)
            if not self.current(save.path):
                self.gone_at[save.path] = math.inf
        return [(save, part) for save, part in lost.items() if save.deleted_at is None]

    def evict(self, node: str, keep: int) -> None:
        """Remove copies that are safe, the oldest first, until `keep` bytes of them are left."""
        copies = self._copies[node]
        total = sum(copies.values())
        while copies and (total > keep or not keep):
            total -= copies.pop(oldest := next(iter(copies)))
            self._trash[node].add(oldest)

    def evict_all(self) -> None:
        for node in self._copies:
            self.evict(node, keep=0)

    def untidy_nodes(self) -> set[str]:
        return {node for node, parts in self._trash.items() if parts}

    # The store

    def ready(self) -> list[Save]:
        """Those with all parts staged, oldest first."""
        return [save for save in self.pending if not self.unsent(save)]

    def unstage(self, save: Save) -> None:
        """Have its parts sent again."""
        for part in save.parts:
            self._staged.pop(part.id, None)

    def stored(self, save: Save) -> None:
        if save not in self.pending:  # dropped while it was committed
            if not self.is_stored(save.path):
                self._erase(save)
            return
        del self.pending[save]
        save.state = "stored"
        for older in [other for other in self._saves[save.path] if other.number < save.number]:
            self._drop(older)
        self.to_erase.pop(save.path, None)
        newest = self._newest_stored.get(save.trial)
        if not save.is_file and (not newest or newest.number < save.number):
            self._newest_stored[save.trial] = save
        for part in save.parts:
            self._copies[part.node][part.id] = self._staged.pop(part.id)
            self.evict(part.node, self._keep_local)
        self._show(save.path)

    def collect(self, named: Collection[str], as_of: int | None) -> None:
        """Let go of deleted saves. `as_of` is when Ray wrote its last state, or None at the end."""
        for save in list(self._deleted):
            is_news = as_of is not None and (save.deleted_at or 0) > as_of
            if is_news or self._newest_stored.get(save.trial) is save:
                continue
            if save.path in named or save.path in self._borrowed.values():
                continue
            if save.state == "stored":
                self._erase(save)
            if not (save.is_wanted and save in self.pending):
                self._drop(save)

    def erased(self, path: str) -> None:
        self.to_erase.pop(path, None)
        self._show(path)

    def _is_due(self, save: Save) -> bool:
        return save.number <= self._released or save.is_wanted or save.path in self.awaited

    def _erase(self, save: Save) -> None:
        self.to_erase[save.path] = save.trial

    def _drop(self, save: Save) -> None:
        save.state = "gone"
        self.pending.pop(save, None)
        self._deleted.pop(save, None)
        self.discard(save.parts)
        self._saves[save.path].remove(save)
        if not self._saves[save.path]:
            del self._saves[save.path]
            self.gone_at[save.path] = self.tick()
        self._show(save.path)

    def _show(self, path: str) -> None:
        if (save := self.current(path)) is None:
            self._publish(path, Whereabouts("absent") if path in self.to_erase else None)
        elif save.state == "gone" or (save.deleted_at and path not in self._borrowed.values()):
            self._publish(path, Whereabouts("absent"))
        else:
            parts = () if save.is_amended else save.parts
            self._publish(path, Whereabouts(save.state, save.is_file, parts))
