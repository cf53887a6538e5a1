"""Commits files of older snapshots as the newest, and displaces the nodes that wrote later ones."""

from collections.abc import Callable, Collection
from dataclasses import replace

from syncd.store import packs, trash
from syncd.store.changes import Change, apply
from syncd.store.draft import Draft
from syncd.store.entries import Content, hash_of
from syncd.store.errors import DamageError, NoSnapshotError
from syncd.store.records import TrialRecord
from syncd.store.snapshot import Snapshot
from syncd.store.store import Store

_WRITER = "rollback"
"""It takes each trial over, so the trial's list of former owners shows who has run since."""

_NOTE = "rolled back from"


def commit_rollback(
    store: Store, source: int, plan: Callable[[Snapshot], Collection[Change]]
) -> tuple[Snapshot, Snapshot]:
    """The head before and after. `plan` is given the head, and may name what `source` has."""
    history, parents = store._history, []

    def edit(draft: Draft) -> None:
        parents.append(draft.parent)
        changes, notes = plan(draft.parent), {_NOTE: str(draft.parent.id)}
        stored = trash.stored_packs(history.backend.list("packs"))
        if lost := {e.pack for change in changes for e in change.extents()} - stored.keys():
            raise history.damaged(source, DamageError(f"{packs.name_of(min(lost))} is missing"))
        for change in changes:
            ranks = (draft.trial(change.trial) or TrialRecord()).owners or (0,)
            claims = [Change(change.trial, take_over=True, rank=rank) for rank in ranks]
            for each in (*claims, replace(change, notes=notes, take_over=True)):
                apply(each, draft, _WRITER, is_own=lambda _: True, lost=set())
            draft.taken_over.add(change.trial)  # so prune keeps the state that is given up

    # No writer may name packs that the head has let go of, unless a pin keeps them meanwhile.
    was_pinned = source in store.pins()
    try:
        store.pin(source)
    except NoSnapshotError:
        store.pin_checkpoints(source)
    try:
        after, _ = history.commit(_WRITER, edit)
    finally:
        if not was_pinned:
            store.unpin(source)
    return parents[-1], after


def store_bytes(store: Store, data: bytes) -> Content:
    """For a small file that a plan makes up."""
    series = packs.PackSeries(store._history.backend, pack_size=1)
    return Content((series.add(data, len(data), hash_of(data)),))


def given_up_snapshot(trial: TrialRecord) -> int:
    """The one before the trial's last rollback; 0 if it has had none."""
    note = trial.notes.get(_NOTE, "")
    return int(note) if note.isdecimal() else 0


def has_missed_a_rollback(trial: TrialRecord, writer: str, rank: int) -> bool:
    """Whether all that this writer has of the trial may come from before the last rollback."""
    if not (owner := trial.owners.get(rank)) or _WRITER not in (owner.writer, *owner.former):
        return False
    return owner.writer == _WRITER or writer in owner.former[: owner.former.index(_WRITER)]
