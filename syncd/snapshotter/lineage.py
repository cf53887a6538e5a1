"""The series of checkpoints, as the root and the store have them together."""

import math
import os
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

from syncd.base.paths import ancestors, join, name_of, parent_of
from syncd.capture.checkpoints import names, resume
from syncd.capture.checkpoints.evidence import History, Naming
from syncd.capture.checkpoints.grouping import Series, group_files
from syncd.capture.checkpoints.looks import Version
from syncd.capture.checkpoints.pointers import Pointer, means_latest, read_pointer
from syncd.capture.checkpoints.resume import Head
from syncd.capture.kind import Candidate
from syncd.capture.recognition import Kinds, candidates
from syncd.capture.root import Root, VanishedError
from syncd.capture.view import LARGEST_POINTER, Claim, Item, Role, TrialView, is_named_as_a_pointer
from syncd.snapshotter.stored import Stored
from syncd.store import Checkpoint, Directory, Entry, File, Link

LARGEST_KINDS_POINTER = 256 << 20

Contents = dict[str, tuple[str, bytes | list[str]]]
"""What stored pointers hold, by path and with their versions. It spares requests."""


class Lineage:
    """For one set of views and one snapshot, either of which may be absent. For one thread."""

    def __init__(
        self,
        kinds: Kinds,
        stored: Stored | None,
        root: Root | None = None,
        views: Mapping[str, TrialView] = {},
        contents: Contents | None = None,
    ) -> None:
        self.stored = stored
        self.views = views
        self._kinds = kinds
        self._root = root
        self._contents = {} if contents is None else contents
        self._children = cache(lambda directory: stored.children(directory) if stored else {})
        self.series_in = cache(self._series_in)
        self._stored_claims = cache(self._claims_in_the_store)
        self._candidates = cache(self._candidates_in)
        self._latest_pointers = cache(self._latest_pointers_in)
        self._stored_pointers = cache(self._stored_pointers_in)

    def item(self, path: str) -> Item | None:
        view = self._view_of(parent_of(path))
        return view.item(path) if view else None

    def history(self, item: Item) -> History:
        parent, name = parent_of(item.path), name_of(item.path)
        series, stored = self.series_in(parent), self._stored_claims(parent)
        earlier = next((other for other in series.before(name) if other in stored), None)
        predecessor = self.stored_files(join(parent, earlier)) if earlier else {}
        own = self._files_in(item.folder, self.stored.entries_of(item)) if self.stored else {}
        is_replaced = any(other in stored for other in series.after(name))

        def count_members(file: str) -> int | None:
            """Of the same file in its stored version, else in the save before it."""
            top = item.folder if own or not item.is_directory else join(parent, earlier or "")
            pattern = names.without_numbers(file)
            alike = (n for n in own or predecessor if names.without_numbers(n) == pattern)
            like = file if file in (own or predecessor) else next(alike, None)
            return self._count_members(join(top, like)) if like else None

        return History(
            own=own,
            predecessor=predecessor,
            count_members=count_members,
            before=self._on_disk(parent, series.before(name)),
            after=self._on_disk(parent, series.after(name)),
            candidate=self._candidates(parent).get(name),
            naming=self._naming(item),
            is_superseded=is_replaced and not any(self.pointers_to(item.path)),
        )

    def stored_files(self, path: str) -> dict[str, Version]:
        """Of a stored checkpoint."""
        entries = self.stored_entries(path)
        return self._files_in(
            path if isinstance(entries[path], Directory) else parent_of(path), entries
        )

    def stored_entries(self, path: str) -> dict[str, Entry]:
        parent, name = parent_of(path), name_of(path)
        children = self._children(parent)
        if self.stored and isinstance(children[name], Directory):
            return self.stored.subtree(path)
        files = (name, *self._stored_claims(parent)[name].siblings)
        return {join(parent, file): children[file] for file in files}

    def is_stored(self, path: str) -> bool:
        return name_of(path) in self._stored_claims(parent_of(path))

    def earlier(self, path: str) -> Iterator[str]:
        """The members of a checkpoint's series before it, nearest first. It may be a sibling."""
        series = self.series_in(parent := parent_of(path))
        return (join(parent, name) for name in series.before(series.main_of(name_of(path)) or ""))

    def later(self, path: str) -> Iterator[str]:
        series = self.series_in(parent := parent_of(path))
        return (join(parent, name) for name in series.after(series.main_of(name_of(path)) or ""))

    # Pointers

    def parse(self, path: str, content: bytes, *, is_link: bool = False) -> Pointer | None:
        """None if the pointer's kind finds it torn."""
        kind = None if is_link else self._kinds.of_pointer(name_of(path))
        if kind is None:
            return read_pointer(path, content, self.series_in, is_link=is_link)
        named = self._kinds.pointed_to(kind, path, content)
        return None if named is None else Pointer(named, is_binding=True)

    def remember(self, path: str, entry: Entry, content: bytes | list[str]) -> None:
        self._contents[path] = entry.version, content

    def named_by_stored(self, path: str) -> list[str]:
        """The checkpoints that a stored pointer is useless without."""
        entry = self._children(parent_of(path)).get(name := name_of(path))
        if isinstance(entry, Link):
            pointer = self.parse(path, os.fsencode(entry.target), is_link=True)
            return pointer.named if pointer else []
        is_of_a_kind = self._kinds.of_pointer(name)
        largest = LARGEST_KINDS_POINTER if is_of_a_kind else LARGEST_POINTER
        if not (self.stored and isinstance(entry, File)) or entry.size > largest:
            return []
        if self._contents.get(path, ("",))[0] != entry.version:
            if not (is_of_a_kind or is_named_as_a_pointer(name)):
                return []
            data = self.stored.read(path)
            pointer = self.parse(path, data)
            self.remember(path, entry, (pointer.named if pointer else []) if is_of_a_kind else data)
        content = self._contents[path][1]
        if isinstance(content, list):
            return content
        pointer = self.parse(path, content)
        return pointer.named if pointer and pointer.is_binding else []

    def pointers_to(self, path: str) -> Iterator[str]:
        """The stored pointers that need a checkpoint."""
        main = self.series_in(parent_of(path)).main_of(name_of(path)) or name_of(path)
        for directory in ancestors(path):
            yield from self._stored_pointers(directory).get(join(parent_of(path), main), ())

    # Resuming

    def heads(
        self, trial: str, directories: Iterable[str], accepts: Callable[[Head], bool]
    ) -> Iterator[Head]:
        """The newest of each series that is accepted: on the disk if there is a root."""
        for directory in directories:
            series = self.series_in(directory)
            for members in series.members.values():
                found = (self._head(trial, directory, name) for name in reversed(members))
                if head := next((head for head in found if head and accepts(head)), None):
                    yield head

    def choose(self, heads: Iterable[Head]) -> Head | None:
        return resume.choose([*heads], self._is_named_as_the_latest)

    def _head(self, trial: str, directory: str, name: str) -> Head | None:
        path, series = join(directory, name), self.series_in(directory)
        snapshot, writer, times = math.inf, "", {}
        if self.stored and self.is_stored(path):
            entries = {p: e for p, e in self.stored_entries(path).items() if isinstance(e, File)}
            times = {inner: entry.mtime_ns for inner, entry in entries.items()}
            snapshot = record.snapshot if (record := self.stored.record_of(path)) else 0
            writer = min((entry.writer for entry in entries.values()), default="")
        if self._root:
            stamps = item.stamps if (item := self.item(path)) and item.size else {}
            local = {p: stamp.mtime_ns for p, stamp in stamps.items() if stat.S_ISREG(stamp.mode)}
            snapshot, writer = (snapshot, writer) if local == times else (math.inf, "")
            times = local
        if not times:
            return None
        kind, step = series.claims[name].kind, series.steps[name]
        return Head(path, trial, kind, step, sorted(times), max(times.values()), snapshot, writer)

    def _is_named_as_the_latest(self, head: Head) -> bool:
        parent = parent_of(head.path)
        if self._root:
            named = [path for _, paths in self._latest_pointers(parent) for path in paths]
        else:
            pointers = self._stored_pointers(parent).items()
            named = [path for path, by in pointers if any(means_latest(name_of(p)) for p in by)]
        return not {head.path, *self.earlier(head.path)}.isdisjoint(named)

    # What each directory has

    def _view_of(self, directory: str) -> TrialView | None:
        around = (directory, *ancestors(directory))
        view = next((self.views[above] for above in around if above in self.views), None)
        return view if view and directory in view.claims else None

    def _series_in(self, directory: str) -> Series:
        view, children = self._view_of(directory), self._children(directory)
        of_saves = {Role.CHECKPOINT, Role.PART}
        local = (
            {n: c for n, c in view.claims[directory].items() if c.role in of_saves} if view else {}
        )

        def committed(name: str) -> tuple[float, int]:
            path = join(directory, name)
            record = self.stored.record_of(path) if self.stored else None
            stamp = view.stamp(path) if view else None
            return record.snapshot if record else math.inf, (stamp or children[name]).mtime_ns

        return Series(self._kinds, self._stored_claims(directory) | local, committed)

    def _claims_in_the_store(self, directory: str) -> dict[str, Claim]:
        if not (stored := self.stored):
            return {}
        children, records = self._children(directory), dict[str, Checkpoint]()
        for above in (directory, *ancestors(directory)):
            recorded = stored.checkpoints(above).items()
            records |= {name_of(p): found for p, found in recorded if parent_of(p) == directory}
        if not records:
            return {}
        files = [name for name, entry in children.items() if isinstance(entry, File)]
        claims = group_files(
            self._kinds,
            files,
            lambda n: records[n].kind if n in records else self._kinds.of_file(n),
        )
        folders = (name for name in records if isinstance(children.get(name), Directory))
        return claims | {name: Claim(Role.CHECKPOINT, records[name].kind) for name in folders}

    def _candidates_in(self, directory: str) -> dict[str, Candidate]:
        view = self._view_of(directory)
        return candidates(self._root.path, directory, view.listings) if view and self._root else {}

    def _stored_pointers_in(self, directory: str) -> dict[str, list[str]]:
        """By checkpoint, the pointers in this directory that name it."""
        found: dict[str, list[str]] = {}
        for name, entry in self._children(directory).items():
            if (
                isinstance(entry, Link)
                or is_named_as_a_pointer(name)
                or self._kinds.of_pointer(name)
            ):
                for named in self.named_by_stored(join(directory, name)):
                    for path in (named, *ancestors(named)):
                        found.setdefault(path, []).append(join(directory, name))
        return found

    def _latest_pointers_in(self, directory: str) -> list[tuple[Item, list[str]]]:
        """Those on the disk, each with what it names."""
        view, found = self._view_of(directory), []
        for name in filter(means_latest, view.listings[directory].entries) if view else ():
            item = self.item(join(directory, name))
            if self._root and item and item.role in {Role.POINTER, Role.LINK}:
                with suppress(OSError, VanishedError):  # the next view will tell
                    content = self._root.read_small(item.path, LARGEST_POINTER)
                    if pointer := self.parse(item.path, content, is_link=item.role is Role.LINK):
                        found.append((item, pointer.named))
        return found

    def _naming(self, item: Item) -> Naming | None:
        """A pointer that has let two saves go by is not the marker of their series."""
        pointers = self._latest_pointers(parent_of(item.path))
        for pointer, named in pointers:
            if item.path in named:
                return Naming(pointer.path, False, pointer.changed_ns)
        for pointer, named in pointers:
            is_behind = next(self.earlier(item.path), None) in named
            if is_behind and not self._has_been_passed_over(item, pointer):
                return Naming(pointer.path, True, pointer.changed_ns)
        return None

    def _has_been_passed_over(self, item: Item, pointer: Item) -> bool:
        """The trainer has begun the next save, and left the pointer where it was."""
        after = self._on_disk(parent_of(item.path), map(name_of, self.later(item.path)))
        return after is not None and after.changed_ns > pointer.changed_ns

    def _on_disk(self, directory: str, members: Iterable[str]) -> Item | None:
        items = (self.item(join(directory, name)) for name in members)
        return next((item for item in items if item and item.role is Role.CHECKPOINT), None)

    def _count_members(self, path: str) -> int | None:
        assert self.stored
        try:
            with self.stored.snapshot.open(self.stored.name(path)) as file:
                return len(zipfile.ZipFile(file).infolist())
        except (OSError, zipfile.BadZipFile, NotImplementedError, ValueError):
            return None

    @staticmethod
    def _files_in(folder: str, entries: Mapping[str, Entry]) -> dict[str, Version]:
        start = len(folder) + bool(folder)
        files = ((path, entry) for path, entry in entries.items() if isinstance(entry, File))
        return {path[start:]: Version(entry.size, entry.mtime_ns) for path, entry in files}
