"""Reading a snapshot. Nothing is fetched before it is asked for."""

import errno
import io
import os
from collections.abc import Iterator
from typing import BinaryIO

from syncd.base.paths import PARTS, is_under
from syncd.store import format as layout
from syncd.store.entries import Directory, Entry, Extent, File
from syncd.store.format import Manifest
from syncd.store.pages import Pages
from syncd.store.reader import ContentReader
from syncd.store.records import Summary, TrialRecord
from syncd.store.table import Table

IMPLIED_DIRECTORY = Directory(0o755, 0)
"""Stands for the root, or a parent, that no writer has described. Restore sets nothing on it."""


class View:
    """The rows of a table, decoded."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def lookup(self, path: str) -> Entry | None:
        """The entry at a path. Links are not followed."""
        if row := self.table.get(layout.entry_key(path)):
            return layout.decode_entry(row)
        return None if path else IMPLIED_DIRECTORY

    def version_of_file(self, path: str) -> str | None:
        row = self.table.get(layout.entry_key(path))
        return layout.decode_file_version(row) if row else None

    def has(self, path: str) -> bool:
        return not path or self.table.get(layout.entry_key(path)) is not None

    def list(self, path: str = "") -> dict[str, Entry]:
        """The entries in a directory by name; none if there is no such directory."""
        children = self._entries(layout.to_bytes(path) + b"\0")
        return {child.rpartition("/")[2]: entry for child, entry in children if child != PARTS}

    def walk(self, path: str = "") -> Iterator[tuple[str, Entry]]:
        """Everything below a directory, each directory before what it holds."""
        if path:
            yield from self._entries(layout.to_bytes(path) + b"\0")
            yield from self._entries(layout.to_bytes(path) + b"/")
        else:
            yield from (found for found in self.all_entries() if not is_under(found[0], PARTS))

    def all_entries(self) -> Iterator[tuple[str, Entry]]:
        """What `walk` gives from the root, and the parts of checkpoints that it leaves out."""
        return self._entries(b"")

    def subtree(self, path: str) -> Iterator[tuple[str, Entry]]:
        """The entry at a path, if there is one, and everything below it."""
        if entry := self.lookup(path):
            yield path, entry
        if isinstance(entry, Directory):
            yield from self.walk(path)

    def trial(self, name: str) -> TrialRecord | None:
        row = self.table.get(layout.TRIALS + layout.to_bytes(name))
        return layout.decode_record(row, TrialRecord) if row else None

    def trials(self, below: str = "") -> dict[str, TrialRecord]:
        """By name: all of them, or those below a directory."""
        prefix = layout.TRIALS + layout.to_bytes(f"{below}/" if below else "")
        return {
            layout.to_text(key[1:]): layout.decode_record(row, TrialRecord)
            for key, row in self.table.scan(prefix)
        }

    def names_pack(self, pack: bytes) -> bool:
        """Whether a file has an extent in this pack."""
        return self.table.get(layout.PACKS + pack) is not None

    def extents_below(self, path: str) -> Iterator[Extent]:
        """Those of all files below a directory."""
        top = layout.ENTRIES + layout.to_bytes(path)
        for prefix in (top + b"\0", top + b"/") if path else (top,):
            for _, row in self.table.scan(prefix):
                yield from layout.decode_extents(row)

    def _entries(self, prefix: bytes) -> Iterator[tuple[str, Entry]]:
        for key, row in self.table.scan(layout.ENTRIES + prefix):
            if path := layout.path_of(key):
                yield path, layout.decode_entry(row)


class Snapshot(View):
    """An immutable picture of the experiment, readable until an hour after it is pruned.

    Its public API is `id`, `lookup`, `list`, `walk`, `subtree`, `open`, `trial` and `trials`.
    """

    def __init__(self, pages: Pages, manifest: Manifest) -> None:
        super().__init__(Table(pages, manifest.index, manifest.recent))
        self.manifest = manifest
        self.id = manifest.summary.id

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}>"

    def open(self, path: str) -> BinaryIO:
        """A seekable file, which fetches and checks extents as they are read."""
        entry = self.lookup(path)
        if not isinstance(entry, File):
            code = errno.EISDIR if isinstance(entry, Directory) else errno.ENOENT
            code = errno.ELOOP if entry and code == errno.ENOENT else code
            raise OSError(code, os.strerror(code), path)
        pages = self.table.pages
        return io.BufferedReader(ContentReader(entry.content, pages.backend, pages.limits))

    def ancestor(self, number: int) -> Summary | None:
        """The snapshot with this number on the chain that leads to this one."""
        if number == self.id:
            return self.manifest.summary
        row = self.table.get(layout.chain_key(number)) if 0 < number < self.id else None
        return layout.decode_summary(row) if row else None

    def chain(self) -> dict[int, Summary]:
        """This snapshot and its ancestors, oldest first. Some may have been pruned."""
        summaries = [layout.decode_summary(row) for _, row in self.table.scan(layout.CHAIN)]
        return {s.id: s for s in (*summaries, self.manifest.summary) if s.id}

    def pack_usage(self) -> dict[bytes, int]:
        """The stored bytes that files name in each pack, counted once for every mention."""
        return {key[1:]: layout.decode(row, int) for key, row in self.table.scan(layout.PACKS)}

    def packs(self) -> set[bytes]:
        """Every pack that this snapshot needs."""
        of_files = (key[1:] for key, _ in self.table.scan(layout.PACKS))
        return {*of_files, *(extent.pack for extent in self.table.extents())}
