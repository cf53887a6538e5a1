"""Frees space beside writers, readers and other pruners: make a plan, then carry it out."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from syncd.base.parallel import run_all
from syncd.base.words import listed
from syncd.store import kept, policy, trash
from syncd.store.draft import Draft
from syncd.store.errors import DamageError, StoreFullError
from syncd.store.history import History, object_name
from syncd.store.identity import store_time
from syncd.store.prune_plan import Plan, pins
from syncd.store.repack import Repacker
from syncd.store.retention import Retention, Stay
from syncd.store.scores import Ranker, Scores
from syncd.store.snapshot import Snapshot

_CARETAKERS = ("prune", "forget", "pin")
_TRIES = 5
_NAMES_SHOWN = 3


@dataclass(frozen=True, slots=True)
class PruneResult:
    """What was done, or in a dry run what would be. Sizes are stored bytes."""

    removed: tuple[int, ...] = ()

    kept: Mapping[int, str] = field(default_factory=dict)
    """Why each stays: "recent", "checkpoint", "best", "unranked", "takeover" or "pinned"."""

    freed: int = 0

    waiting: int = 0
    """Needed by no snapshot. A prune frees it once readers have had an hour to finish."""

    repacked: int = 0
    """The number of partly dead packs whose live pieces were moved."""

    versions: int = 0
    """Old checkpoint versions that stay without their snapshots, and `dropped` such that went."""

    dropped: int = 0

    stored: int = 0
    """What the store holds afterwards, with `waiting`."""

    warning: str | None = None
    """Why `keep_best` keeps more than the best."""

    due_in: float | None = field(default=None, compare=False)
    """Seconds until time alone gives a prune something to do."""


def prune(
    history: History,
    given: Retention | None,
    rank: Ranker | None,
    *,
    dry_run: bool,
    unless_within: float,
    at_once: bool,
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
    retention = policy.in_force(history, given)
    scores = Scores(retention.keep_best, rank)
    make_plan = partial(Plan, history, retention, scores, lists, now, at_once=at_once)
    if dry_run:
        return foretold(make_plan(), scores, at_once=at_once)

    removed, freed = list[int](), 0
    for _ in range(_TRIES):
        plan = first = make_plan()
        is_done = is_committed = False
        if not (first.needs_a_commit or (at_once and first.waiting)):
            is_done = True
        else:
            with contextlib.suppress(StoreFullError):  # what can go without a commit makes room
                is_done = is_committed = _commit(history, first, at_once=at_once)
                if is_committed and first.to_repack and retention.keep == "auto":
                    # Older snapshots go with the old packs, and a damaged head needs a fallback.
                    history.mark("prune")
            plan = make_plan(final=True, dropped_packs=first.dropped_packs)
        if at_once and is_committed:
            # Only these were named before the commit, after which no writer names them again.
            plan.to_delete |= plan.waiting & (first.needed | first.released | first.waiting)
        _carry_out(history, plan)
        removed += plan.removed
        freed += plan.size_of(plan.to_delete)
        if is_done or not at_once:  # the next prune will do
            break
    repacked = first.to_repack if is_committed else {}
    copied = sum(size for pack, size in repacked.items() if pack in plan.to_delete)
    return replace(
        _result(plan, scores),
        removed=tuple(sorted(removed)),
        freed=freed - copied,
        repacked=len(repacked),
        dropped=len(first.dropped) if is_committed else 0,
    )


def foretold(plan: Plan, scores: Scores, *, at_once: bool) -> PruneResult:
    result = _result(plan, scores)
    if not at_once:
        return result
    freed = result.waiting + plan.size_of(plan.to_repack) - sum(plan.to_repack.values())
    return replace(result, freed=result.freed + freed, waiting=0, stored=result.stored - freed)


def _result(plan: Plan, scores: Scores) -> PruneResult:
    unranked = {v.trial or "." for v, stay in plan.wanted.items() if stay.reason == "unranked"}
    names = listed(sorted(unranked), _NAMES_SHOWN)
    cause = scores.failure or (names and f"the logs of {names} have no value at their steps")
    return PruneResult(
        removed=tuple(plan.removed),
        kept={number: plan.stays[number].reason for number in sorted(plan.stays)},
        freed=plan.size_of(plan.to_delete),
        waiting=plan.size_of(plan.waiting - plan.to_delete),
        repacked=len(plan.to_repack),
        versions=sum(version.last not in plan.stays for version in plan.versions),
        dropped=len(plan.dropped),
        stored=plan.size_of(plan.stored.keys() - plan.to_delete),
        warning=f"--keep-best keeps all that it cannot rank: {cause}" if cause else None,
        due_in=plan.due_in,
    )


def _commit(history: History, plan: Plan, *, at_once: bool) -> bool:
    """Move and drop versions, and repack. False if another's commit has voided the plan."""
    # All that takes time is done beforehand, or busy writers would win every race.
    repacker = Repacker(history, plan.to_repack)
    paths, versions = [], plan.versions
    if plan.to_repack:
        try:
            paths = repacker.prepare(plan.head)
            versions = {v: kept.edited(files, repacker.edit) for v, files in versions.items()}
        except DamageError:
            if _is_void(plan, history.refresh()):  # and has deleted those packs
                return False
            raise
    rows = kept.changed_rows(plan.head, dict.fromkeys(plan.dropped) | versions)
    if at_once:
        trash.add(history.backend, plan.waiting)  # a writer that starts asks the trash

    def edit(draft: Draft) -> None:
        if _is_void(plan, draft.parent):
            return
        for key, row in rows.items():
            draft.set_row(key, row)
        repacker.edit(draft, paths)
        draft.purges += at_once  # writers then let go of the packs that they have offered

    return history.commit("prune", edit)[1]


def _is_void(plan: Plan, head: Snapshot) -> bool:
    """Writers only add to what a plan knows. A prune, a purge or a pin may contradict it."""
    since = map(head.ancestor, range(plan.head.id + 1, head.id + 1))
    return any(not summary or summary.writer in _CARETAKERS for summary in since)


def _carry_out(history: History, plan: Plan) -> None:
    """Snapshots first, packs last. Stopping at any point leaves only waste."""
    backend = history.backend
    if plan.removed:
        # `pin` writes its pin and then looks for the snapshot; we delete and then look for pins.
        # So one of the two sees the other, and a pin that was confirmed holds.
        for start in range(0, len(plan.removed), 256):
            _remove_unless_pinned(history, plan, plan.removed[start : start + 256])
        plan.removed = [number for number in plan.removed if number not in plan.stays]
    if plan.to_delete and history.refresh().id != plan.head.id:
        # Another pruner may have moved a version, and removed its snapshot before we read that.
        plan.to_delete -= kept.all_packs(history.head)
    trash.empty(history, plan.to_delete, plan.ripe_lists)
    for name in plan.abandoned:
        backend.delete(f"packs/{name}")
    if plan.removed or plan.to_trash:  # the only write, for which a full disk has room by now
        trash.add(backend, plan.to_trash - plan.to_delete)


def _remove_unless_pinned(history: History, plan: Plan, numbers: list[int]) -> None:
    backend = history.backend
    removed: dict[int, bytes] = {}

    def remove(number: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            removed[number] = backend.read(object_name(number))
            history.delete(object_name(number))

    run_all(remove, numbers, history.limits.concurrency)
    new_pins = pins(backend) - plan.pins
    for number, data in removed.items():
        # A pin of a pruned snapshot is for its checkpoints, which any later one may hold.
        if any(pin == number or (pin < number and pin not in plan.listed) for pin in new_pins):
            backend.create(object_name(number), data)
            plan.stays[number] = Stay("pinned" if number in new_pins else "checkpoint")
            plan.to_delete -= history.read(number).packs()
