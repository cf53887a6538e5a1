"""Old checkpoint versions that outlast their snapshots, as rows in the table of the head.

They come and go by commits like any other rows, so no manifest is rewritten, and no snapshot is
ever less than whole. Only the head's rows count: an older snapshot needs no pack for its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from syncd.base import paths
from syncd.store import format as layout
from syncd.store.draft import Draft
from syncd.store.entries import Directory, Entry, Extent, File, Link, version_of
from syncd.store.format import Manifest
from syncd.store.pages import Pages
from syncd.store.records import OldVersion, Summary
from syncd.store.snapshot import Snapshot, View
from syncd.store.table import Rows

if TYPE_CHECKING:
    from syncd.capture.recognition import Kinds

_RECORDS, _FILES = b"k", b"v"
_KEY_LENGTH = 24


def key_of(version: OldVersion) -> bytes:
    trial, path = map(layout.to_bytes, (version.trial, version.path))
    return version_of(trial, path, version.last).encode()


def versions(view: View) -> list[OldVersion]:
    return [layout.decode_record(row, OldVersion) for _, row in view.table.scan(_RECORDS)]


def retired_in(chain: Mapping[int, Summary], times: Mapping[int, float]) -> Iterator[OldVersion]:
    """The versions that one of these snapshots was the last to hold."""
    for last, following in pairwise(sorted(chain)):
        for old in chain[last].retired:
            yield OldVersion(
                old.trial, old.path, old.checkpoint, last, old.overwritten, old.inherited,
                times[last], times[following],
            )  # fmt: skip


def contents(view: View) -> dict[OldVersion, Snapshot]:
    return {version: files_of(view, version) for version in versions(view)}


def files_of(view: View, version: OldVersion) -> Snapshot:
    """A kept version's files and their parents, as a snapshot with the number 0."""
    rows = view.table.scan(_FILES + key_of(version))
    return _in_memory(view.table.pages, {key[1 + _KEY_LENGTH :]: row for key, row in rows})


def extents_of(files: View) -> set[Extent]:
    return {*files.extents_below("")}


def all_packs(head: Snapshot) -> set[bytes]:
    """Those that a snapshot needs for as long as it is the head."""
    rows = head.table.scan(_FILES)
    return head.packs() | {extent.pack for _, row in rows for extent in layout.decode_extents(row)}


def changed_rows(view: View, wanted: Mapping[OldVersion, View | None]) -> Rows:
    """What it takes to keep each version with these files, or with None no longer."""
    rows: Rows = {}
    for version, files in wanted.items():
        key = key_of(version)
        rows |= dict.fromkeys(name for name, _ in view.table.scan(_FILES + key))
        if files:
            rows |= {_FILES + key + name: row for name, row in files.table.scan(layout.ENTRIES)}
        rows[_RECORDS + key] = layout.encode_record(version) if files else None
    return {key: row for key, row in rows.items() if row != view.table.get(key)}


def _put(draft: Draft, version: OldVersion, files: View | None) -> None:
    for key, row in changed_rows(draft, {version: files}).items():
        draft.set_row(key, row)


def edited(files: Snapshot, edit: Callable[[Draft], None]) -> Snapshot:
    edit(draft := Draft(files, 0))
    return _in_memory(files.table.pages, draft.table.recent) if draft.differs() else files


def rewrite(draft: Draft, edit: Callable[[Draft], None]) -> None:
    """Edit the files of every kept version."""
    for version, files in contents(draft).items():
        if (new := edited(files, edit)) is not files:
            _put(draft, version, new)


def forget(draft: Draft, tops: Sequence[str], *, purge: bool, pinned: Collection[int] = ()) -> None:
    """Drop the unpinned versions at or below these paths. A purge also edits the others."""

    def delete(files: Draft) -> None:
        for top in tops:
            files.delete(top)

    for version in versions(draft):
        is_meant = any(paths.is_under(version.path, top) for top in tops)
        if is_meant and not any(map(version.was_in, pinned)):
            _put(draft, version, None)
    if purge:
        rewrite(draft, delete)


class Cutter:
    """Finds the files that a checkpoint of a snapshot is useless without."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._siblings = functools.cache(self._siblings_in)

    def cut(self, path: str) -> Snapshot:
        """The checkpoint, the other files of its save, and the files that its links lead to."""
        snapshot, folder = self._snapshot, paths.parent_of(path)
        found = dict(snapshot.subtree(path))
        is_a_file = isinstance(found.get(path), File)
        wanted = [*self._siblings(folder)[path]] if is_a_file else []
        wanted += _targets(found)
        while wanted:
            entry = snapshot.lookup(other := wanted.pop())
            if isinstance(entry, File | Link) and other not in found:
                found[other] = entry
                wanted += _targets({other: entry})
        for parent in {parent for inner in found for parent in paths.ancestors(inner)}:
            if parent and isinstance(directory := snapshot.lookup(parent), Directory):
                found[parent] = directory
        rows: Rows = {layout.entry_key(p): layout.encode_entry(e) for p, e in found.items()}
        return _in_memory(snapshot.table.pages, rows)

    def _siblings_in(self, folder: str) -> Mapping[str, Iterable[str]]:
        """A trial records only the main file of a save, so its files are grouped as capture did."""
        from syncd.capture.checkpoints.grouping import group_files

        snapshot, kinds = self._snapshot, _kinds()
        trials = filter(None, map(snapshot.trial, (folder, *paths.ancestors(folder))))
        recorded = {path: found.kind for t in trials for path, found in t.checkpoints.items()}
        files = [name for name, entry in snapshot.list(folder).items() if isinstance(entry, File)]
        claims = group_files(
            kinds, files, lambda name: recorded.get(paths.join(folder, name)) or kinds.of_file(name)
        )
        saves: dict[str, Iterable[str]] = defaultdict(tuple)
        for main, claim in claims.items():
            save = [paths.join(folder, name) for name in (main, *claim.siblings)]
            saves.update(dict.fromkeys(save if claim.siblings else (), save))
        return saves


@functools.cache
def _kinds() -> "Kinds":
    from syncd.capture.recognition import Kinds

    return Kinds()


def _targets(entries: Mapping[str, Entry]) -> list[str]:
    from syncd.capture.recognition import resolve_beside

    links = ((path, entry) for path, entry in entries.items() if isinstance(entry, Link))
    return [*filter(None, (resolve_beside(path, link.target) for path, link in links))]


def _in_memory(pages: Pages, rows: Rows) -> Snapshot:
    return Snapshot(pages, Manifest(Summary(), None, rows))
