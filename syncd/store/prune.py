"""Frees space beside writers, readers and other pruners: make a plan, then carry it out."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from syncd.base.parallel import run_all
from syncd.store import format as layout
from syncd.store import trash
from syncd.store.backends import Backend, Listed
from syncd.store.errors import DamageError, NoSnapshotError, StoreFullError
from syncd.store.history import History, object_name
from syncd.store.identity import store_time
from syncd.store.repack import Repacker
from syncd.store.retention import HOUR, Retention, reasons_to_keep
from syncd.store.snapshot import Snapshot

_READERS_NEED = HOUR
_WRITERS_NEED = 24 * HOUR
_MOSTLY_DEAD = 0.3  # live share of a pack


@dataclass(frozen=True, slots=True)
class PruneResult:
    """What was done, or in a dry run what would be. Sizes are stored bytes."""

    removed: tuple[int, ...] = ()

    kept: Mapping[int, str] = field(default_factory=dict)
    """Why each stays: "recent", "checkpoint", "takeover" or "pinned"."""

    freed: int = 0

    waiting: int = 0
    """Needed by no snapshot. A prune frees it once readers have had an hour to finish."""

    repacked: int = 0
    """The number of mostly dead packs whose live pieces were moved."""


@dataclass(slots=True)
class _Plan:
    kept: dict[int, str]
    removed: list[int]
    stored: dict[bytes, Listed]
    abandoned: list[str]
    ripe_lists: list[Listed]
    to_delete: set[bytes]
    to_trash: set[bytes]
    waiting: set[bytes]
    to_repack: set[bytes]


def pins(backend: Backend) -> set[int]:
    return {n for item in backend.list("pins") if (n := layout.snapshot_number(item.name))}


def pin_name(number: int) -> str:
    return f"pins/{layout.snapshot_name(number)}"


def prune(
    history: History, retention: Retention, *, dry_run: bool, unless_within: float
) -> PruneResult:
    backend = history.backend
    now, is_full = time.time(), False
    try:
        now = now if dry_run else store_time(backend)
    except StoreFullError:  # so it is a directory, which has our clock
        is_full = True
    lists = backend.list("trash")
    if now and any(0 <= now - item.time < unless_within for item in lists):
        return PruneResult()
    if unless_within and not (dry_run or is_full):
        trash.add(backend, ())  # tells the other daemons that this turn is taken
    plan = _plan(history, retention, lists, now)
    repacked = len(plan.to_repack)
    if not dry_run:
        if plan.to_repack:
            repacker = Repacker(history, plan.to_repack)
            try:
                paths = repacker.prepare(history.head)  # beforehand, or busy writers would win
                history.commit("prune", lambda draft: repacker.edit(draft, paths))
            except StoreFullError:
                repacked = 0
            plan = _plan(history, retention, lists, now)
        _carry_out(history, plan)
    freed, waiting = (
        sum(plan.stored[pack].size for pack in packs) for packs in (plan.to_delete, plan.waiting)
    )
    return PruneResult(
        tuple(plan.removed), dict(sorted(plan.kept.items())), freed, waiting, repacked
    )


def _plan(history: History, retention: Retention, lists: list[Listed], now: float) -> _Plan:
    head, listed = history.survey()
    if listed and max(listed) != head.id:
        history.read(max(listed))  # raises: what a damaged head needs is not known
    chain = {number: summary for number, summary in head.chain().items() if number in listed}
    times = {number: item.time for number, item in listed.items()}
    kept = reasons_to_keep(retention, chain, times, head.trials(), pins(history.backend), now)

    needed, lasting, released = set(), set(), set()
    for number, packs in _packs_by_snapshot(history, head, [*listed], kept):
        if packs is None:
            kept.pop(number, None)
        elif number not in kept:
            released |= packs
        else:
            needed |= packs
            lasting |= packs if kept[number] != "recent" and number != head.id else set()

    listing = history.backend.list("packs")
    stored = trash.stored_packs(listing)
    if missing := head.packs() - stored.keys():
        _refuse_unless_pruned(history, head, missing)
    ripe = [item for item in lists if now - item.time >= _READERS_NEED]
    unripe = trash.read(history, [item for item in lists if item not in ripe])
    unneeded = stored.keys() - needed
    to_delete = (trash.read(history, ripe) & unneeded) - released - unripe
    orphans = {pack for pack in unneeded if now - stored[pack].time >= _WRITERS_NEED}
    to_trash = (released & unneeded) | (orphans - to_delete - unripe)

    to_repack = set()
    if retention.keep is not None:  # or the old packs would stay as well
        settled = {p: i for p, i in stored.items() if now - i.time >= HOUR and p not in lasting}
        to_repack = _mostly_dead(head, settled, history.limits.chunk_size)
    return _Plan(
        kept=kept,
        removed=[number for number in listed if number not in kept],
        stored=stored,
        abandoned=[item.name for item in listing if item.name.startswith(".tmp-")],
        ripe_lists=ripe,
        to_delete=to_delete,
        to_trash=to_trash,
        waiting=to_trash | (unripe & unneeded),
        to_repack=to_repack,
    )


def _packs_by_snapshot(
    history: History, head: Snapshot, numbers: list[int], kept: Collection[int]
) -> Iterator[tuple[int, set[bytes] | None]]:
    """None for a snapshot that is gone or off the chain. A few at a time, to bound memory."""

    def packs_of(number: int) -> set[bytes] | None:
        try:
            return history.read_ancestor(head, number).packs()
        except NoSnapshotError:
            return None
        except DamageError as error:
            if number in kept and (number == head.id or number in history.listing(number)):
                raise DamageError(
                    f"cannot prune {history.url}, since snapshot {number} cannot be read",
                    f"run `syncd verify`; if it is lost, delete {object_name(number)} from there",
                ) from error
            return None  # its packs go as orphans

    threads = history.limits.concurrency
    for start in range(0, len(numbers), 4 * threads):
        batch = numbers[start : start + 4 * threads]
        yield from zip(batch, run_all(packs_of, batch, threads), strict=True)


def _refuse_unless_pruned(history: History, head: Snapshot, missing: set[bytes]) -> None:
    """With the head damaged, older snapshots may be the only sound ones."""
    if missing & history.refresh().packs():
        raise DamageError(
            f"cannot prune {history.url}: snapshot {head.id} needs "
            f"packs/{min(missing).hex()}, which is missing",
            "run `syncd verify`, and `syncd forget` the files that it names",
        )


def _mostly_dead(head: Snapshot, stored: Mapping[bytes, Listed], pack_size: int) -> set[bytes]:
    dead = {
        pack: stored[pack].size - live
        for pack, live in head.pack_usage().items()
        if pack in stored and live < _MOSTLY_DEAD * stored[pack].size
    }
    return {*dead} if sum(dead.values()) >= pack_size // 8 else set()  # else not worth a snapshot


def _carry_out(history: History, plan: _Plan) -> None:
    """Snapshots first, packs last. Stopping at any point leaves only waste."""
    backend = history.backend
    if plan.removed:
        # `pin` writes its pin and then looks for the snapshot; we delete and then look for pins.
        # So one of the two sees the other, and a pin that was confirmed holds.
        for start in range(0, len(plan.removed), 256):
            _remove_unless_pinned(history, plan, plan.removed[start : start + 256])
        plan.removed = [number for number in plan.removed if number not in plan.kept]
    trash.empty(history, plan.to_delete, plan.ripe_lists)
    for name in plan.abandoned:
        backend.delete(f"packs/{name}")
    if plan.removed or plan.to_trash:  # the only write, for which a full disk has room by now
        trash.add(backend, plan.to_trash)


def _remove_unless_pinned(history: History, plan: _Plan, numbers: list[int]) -> None:
    backend = history.backend
    removed: dict[int, bytes] = {}

    def remove(number: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            removed[number] = backend.read(object_name(number))
            backend.delete(object_name(number))

    run_all(remove, numbers, history.limits.concurrency)
    for number in pins(backend) & removed.keys():
        backend.create(object_name(number), removed[number])
        plan.kept[number] = "pinned"
