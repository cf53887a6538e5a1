"""Removes paths from the newest snapshot, or with a purge from all of them and from the packs."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from syncd.base import paths
from syncd.console.transcript import home_in_store
from syncd.errors import UsageError
from syncd.store import kept, trash
from syncd.store.backends import Listed
from syncd.store.draft import Draft
from syncd.store.entries import Directory, Extent, File, with_bases
from syncd.store.errors import NoSnapshotError
from syncd.store.history import History, object_name
from syncd.store.prune_plan import pins
from syncd.store.records import Retired
from syncd.store.repack import Repacker
from syncd.store.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class ForgetResult:
    snapshot: int
    """The first snapshot without the paths."""

    files: int
    """Files and links that left the newest snapshot, and `size` is their bytes."""

    size: int

    rewritten: tuple[int, ...] = ()
    """The older snapshots that a purge changed."""

    copies: tuple[str, ...] = ()
    """After a purge, other files that hold some of the same bytes, which therefore stay."""


def forget(history: History, tops: Sequence[str], *, purge: bool) -> ForgetResult:
    head = history.refresh()
    unknown = [top for top in tops if not head.lookup(top)]
    if unknown and not purge:
        raise UsageError(f"snapshot {head.id} has no {unknown[0]}", "`syncd ls` shows what it has")
    for older in _snapshots(history) if unknown else ():
        unknown = [top for top in unknown if not older.lookup(top)]
    for files in kept.contents(head).values() if unknown else ():
        unknown = [top for top in unknown if not files.lookup(top)]
    tops = [*tops, *map(home_in_store, tops)]  # a job's console goes with its files
    # A pinned snapshot holds its own files. A pin of a pruned one has only the records.
    pinned = set() if purge else pins(history.backend) - history.listing().keys()
    sizes: list[int] = []
    were_kept: list[Snapshot] = []

    def edit(draft: Draft) -> None:
        were_kept[:] = (f for f in kept.contents(draft).values() if any(map(f.has, tops)))
        shown = (top for top in tops if not paths.is_under(top, paths.PARTS))
        entries = {path: entry for top in shown for path, entry in draft.subtree(top)}
        leaves = (entry for entry in entries.values() if not isinstance(entry, Directory))
        sizes[:] = (entry.size if isinstance(entry, File) else 0 for entry in leaves)
        _remove(draft, tops, pinned)
        kept.forget(draft, tops, purge=purge, pinned=pinned)
        for summary in draft.parent.chain().values():  # or retention would keep what is to go
            retired = (
                old
                for old in summary.retired
                if not _is_within(old.path, tops) or _is_pinned(old, summary.id, pinned)
            )
            draft.amend_chain(replace(summary, retired=tuple(retired)))
        draft.purges += purge

    def note_their_packs() -> None:
        """After the commit nothing else may lead to them."""
        if packs := {extent.pack for files in were_kept for extent in kept.extents_of(files)}:
            trash.add(history.backend, packs)

    snapshot, _ = history.commit("forget", edit, offer=note_their_packs)
    result = ForgetResult(snapshot.id, len(sizes), sum(sizes))
    if not purge:
        return result
    purged = _Purge(history, tops, snapshot.id)
    purged.run(were_kept)
    if unknown:  # only now, since its bytes may have outlived its snapshots
        raise UsageError(
            f"no snapshot has {unknown[0]}",
            "check the path; whatever pruned snapshots left behind has been purged all the same",
        )
    return replace(result, rewritten=(*purged.rewritten,), copies=(*sorted(purged.copies()),))


def _remove(draft: Draft, tops: Sequence[str], pinned: Collection[int] = ()) -> None:
    for top in tops:
        draft.delete(top)
    draft.review_checkpoints()
    draft.retired = [old for old in draft.retired if _is_pinned(old, draft.parent.id, pinned)]
    for top in tops:
        for name in (top, *draft.trials(below=top)):
            draft.set_trial(name, None)


def _is_pinned(old: Retired, last: int, pinned: Collection[int]) -> bool:
    return any(old.checkpoint.snapshot <= pin <= last for pin in pinned)


def _is_within(path: str, tops: Sequence[str]) -> bool:
    return any(paths.is_under(path, top) for top in tops)


class _Purge:
    """Every step may be repeated, so a purge that was stopped is finished by the next."""

    def __init__(self, history: History, tops: Sequence[str], first_clean: int) -> None:
        self._history = history
        self._tops = tops
        self._first_clean = first_clean
        self._forgotten: set[Extent] = set()
        self._live: set[Extent] = set()
        self._holders: dict[bytes, set[str]] = defaultdict(set)  # by hash
        self._older_packs: set[bytes] = set()
        self._totals: dict[int, tuple[int, int]] = {}  # the files and bytes that stay
        self.rewritten: list[int] = []

    def run(self, were_kept: list[Snapshot]) -> None:
        """`were_kept` has the kept versions that the first step has dropped or changed."""
        history = self._history
        for snapshot in _snapshots(history):
            self._totals[snapshot.id] = self._survey(snapshot)
        for files in (*were_kept, *kept.contents(head := history.head).values()):
            self._survey(files)
        stored = trash.stored_packs(history.backend.list("packs"))
        # A base that is no piece of a kept file is a version that was forgotten, or pruned earlier.
        doomed = {e.base.hash for e in self._live if e.base} - self._holders.keys()
        tainted = self._tainted(stored, doomed)
        trash.add(history.backend, tainted)
        repacker = Repacker(history, tainted, doomed)

        def edit(draft: Draft) -> None:
            repacker.edit(draft)
            kept.forget(draft, self._tops, purge=True)
            kept.rewrite(draft, repacker.edit)
            for number, (files, size) in self._totals.items():
                if number < self._first_clean and (summary := draft.parent.ancestor(number)):
                    draft.amend_chain(replace(summary, files=files, size=size))

        first_repacked = history.commit("forget", edit)[0].id
        needed: set[bytes] = set()
        for snapshot in _snapshots(history):
            is_stale = snapshot.id < first_repacked
            needed |= (self._rewrite(snapshot, repacker) if is_stale else snapshot).packs()
        if history.version > 1 and any(summary.retired for summary in head.chain().values()):
            # A prune may have read a version from a snapshot that we had not rewritten yet.
            history.mark("forget")
            history.commit("forget", edit)
        unneeded = trash.read(history, history.backend.list("trash")) - needed
        trash.empty(history, (unneeded & stored.keys()) - kept.all_packs(history.refresh()), ())

    def copies(self) -> set[str]:
        return {path for extent in self._forgotten for path in self._holders.get(extent.hash, ())}

    def _tainted(self, stored: Mapping[bytes, Listed], doomed: Set[bytes]) -> set[bytes]:
        """The packs that have to go."""
        staying: dict[bytes, dict[int, int]] = defaultdict(dict)  # lengths by pack and offset
        leaving = with_bases([*self._forgotten])
        for extent in self._live:
            if extent.base and extent.base.hash in doomed:
                leaving += extent.needs  # with the file itself, the delta would give its base away
                continue
            for piece in extent.needs:
                staying[piece.pack][piece.offset] = piece.length
        # Any dead byte may be a version that was pruned earlier, so every pack that has one goes.
        tainted = {piece.pack for piece in leaving if piece.offset not in staying[piece.pack]}
        for pack in self._older_packs & stored.keys():
            if stored[pack].size > sum(staying[pack].values()) + 1:  # 1 for padding
                tainted.add(pack)
        return tainted

    def _survey(self, snapshot: Snapshot) -> tuple[int, int]:
        files = size = 0
        for path, entry in snapshot.all_entries():
            extents = entry.content.extents if isinstance(entry, File) else ()
            if snapshot.id <= self._first_clean:
                self._older_packs.update(extent.pack for extent in with_bases(extents))
            if snapshot.id < self._first_clean and _is_within(path, self._tops):
                self._forgotten.update(extents)
                continue
            is_counted = not paths.is_under(path, paths.PARTS)
            files += is_counted and not isinstance(entry, Directory)
            for extent in extents:
                size += extent.size * is_counted
                self._live.add(extent)
                self._holders[extent.hash].add(path)
        return files, size

    def _rewrite(self, snapshot: Snapshot, repacker: Repacker) -> Snapshot:
        """Under the same number and token, so it stays on the chain, and pinned if it was."""
        draft = Draft(snapshot, snapshot.id)
        if snapshot.id < self._first_clean:
            _remove(draft, self._tops)
            kept.forget(draft, self._tops, purge=True)
        repacker.edit(draft)
        if not draft.differs():
            return snapshot
        manifest, data, _ = self._history.encode(draft.manifest(snapshot.manifest.summary))
        self._history.backend.write(object_name(snapshot.id), data)
        self.rewritten.append(snapshot.id)
        return Snapshot(self._history.pages, manifest)


def _snapshots(history: History) -> Iterator[Snapshot]:
    head, listed = history.survey()
    for number in listed:
        snapshot = None
        with contextlib.suppress(NoSnapshotError):
            snapshot = history.read_ancestor(head, number)
        if snapshot:
            yield snapshot
