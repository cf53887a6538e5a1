"""Moves the live pieces out of packs that are to go."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from msgspec import structs

from syncd.store import packs
from syncd.store.draft import Draft
from syncd.store.entries import Content, Entry, Extent, File
from syncd.store.history import History
from syncd.store.snapshot import View


class Repacker:
    """Copies each piece once, however many drafts name it.

    A delta whose base has one of the `doomed` hashes is stored whole instead.
    """

    def __init__(
        self, history: History, leaving: Collection[bytes], doomed: Collection[bytes] = ()
    ) -> None:
        self._history = history
        self._leaving = leaving
        self._doomed = doomed
        self._copies: dict[tuple[bytes, int], Extent] = {}
        """By the place of the original."""

    def prepare(self, view: View) -> list[str]:
        """Copy what the files need from the packs, and return the paths of those files."""
        files = {
            path: named for path, entry in view.all_entries() if (named := self._named_by(entry))
        }
        self._copy({extent.place: extent for named in files.values() for extent in named})
        return [*files]

    def edit(self, draft: Draft, paths: Iterable[str] | None = None) -> None:
        """Point these files, or all, away from the packs. Their versions stay the same."""
        for path in self.prepare(draft) if paths is None else paths:
            if isinstance(file := draft.lookup(path), File):
                extents = tuple(map(self._moved, file.content.extents))
                draft.put(path, replace(file, content=Content(extents)))

    def _moved(self, extent: Extent) -> Extent:
        copy = self._copies.get(extent.place, extent)
        if not extent.base or (copy is not extent and self._loses_its_base(extent)):
            return copy
        return structs.replace(copy, base=self._moved(extent.base))

    def _loses_its_base(self, extent: Extent) -> bool:
        return extent.base is not None and extent.base.hash in self._doomed

    def _named_by(self, entry: Entry) -> list[Extent]:
        named = []
        for extent in entry.content.extents if isinstance(entry, File) else ():
            leaving = (piece for piece in extent.needs if piece.pack in self._leaving)
            named += [extent] if self._loses_its_base(extent) else [*leaving]
        return named

    def _copy(self, extents: dict[tuple[bytes, int], Extent]) -> None:
        backend, size = self._history.backend, self._history.limits.chunk_size
        series = packs.PackSeries(backend, size)
        new = (extent for place, extent in extents.items() if place not in self._copies)
        for group in packs.group_reads(new, size):
            for extent, stored, data in packs.read_checked(backend, group):
                piece, width = stored, extent.width
                if self._loses_its_base(extent):
                    from syncd.store import planes

                    piece = planes.encode(data, width)
                    piece, width = (piece, width) if len(piece) < len(data) else (data, 0)
                self._copies[extent.place] = series.add(piece, extent.size, extent.hash, width)
        series.flush()
