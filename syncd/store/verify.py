"""Finds out which snapshots can be restored."""

import contextlib
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from syncd.base import paths
from syncd.base.parallel import run_all
from syncd.store import kept, packs
from syncd.store.entries import Directory, Extent, File
from syncd.store.errors import DamageError, NoSnapshotError
from syncd.store.history import History
from syncd.store.pages import Pages
from syncd.store.snapshot import Snapshot

_TRIES = 3
_MOST_TRIED = 50  # older snapshots, in search of a sound one
OTHER_VERSIONS = "`syncd checkpoints` lists other versions; restore one with --snapshot and --path"


@dataclass(frozen=True, slots=True)
class VerifyResult:
    sound: tuple[int, ...]
    """Oldest first."""

    damaged: Mapping[int, str]
    """What is wrong with each of the others."""

    size: int
    """Stored bytes of files that were read and checked."""

    versions: int = 0
    """The number of sound checkpoint versions that are kept without their snapshots."""

    damaged_versions: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with each of the others, by "@SNAPSHOT/PATH"."""

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.damaged_versions)


def verify(history: History, *, data: bool) -> VerifyResult:
    _, listed = history.survey()
    checker = _Checker(history, data=data)
    problems = {}
    for number in listed:
        try:
            problems[number] = checker.problem_of(number)
        except NoSnapshotError:
            continue
    of_versions: dict[str, str] = {}
    for _ in range(_TRIES):
        head = checker.head
        try:
            of_versions = checker.problems_of_versions()
        except DamageError as error:
            problems[head.id] = problems.get(head.id) or error.cause
        if not any(of_versions.values()) or history.refresh().id == head.id:
            break
        checker.move_on()  # a prune may have dropped or repacked them under us
    if any(problems.values()):  # what was pruned under us is not damaged
        still_there = history.listing()
        problems = {number: p for number, p in problems.items() if number in still_there}
    sound = tuple(number for number, problem in problems.items() if not problem)
    damaged = {name: problem for name, problem in of_versions.items() if problem}
    return VerifyResult(
        sound,
        {number: problem for number, problem in problems.items() if problem},
        checker.size,
        len(of_versions) - len(damaged),
        damaged,
    )


def explain_damage(history: History, number: int, path: str, damage: DamageError) -> DamageError:
    """The same error, with the newest older snapshot that has `path` whole as its remedy."""
    _, listed = history.survey()
    if number not in listed:
        return DamageError(f"snapshot {number} was pruned while it was read", "try again")
    checker = _Checker(history, data=True)
    for older in sorted((n for n in listed if n < number), reverse=True)[:_MOST_TRIED]:
        try:
            if not checker.problem_of(older, path):
                remedy = f"snapshot {older} is sound: restore it with --snapshot {older}"
                return DamageError(damage.problem, remedy)
        except NoSnapshotError:
            continue
    remedy = "no sound older snapshot was found; restore the parts that are whole with --path"
    with contextlib.suppress(DamageError):
        remedy += f"; of checkpoints, {OTHER_VERSIONS}" if kept.versions(history.head) else ""
    return DamageError(damage.problem, remedy)


class _Checker:
    """Remembers its verdicts, since snapshots share most of their extents."""

    def __init__(self, history: History, *, data: bool) -> None:
        self._history = history
        self._data = data
        self._pages = Pages(history.backend, history.limits)  # a warm cache would hide damage
        self._verdicts: dict[Extent, str] = {}
        self.size = 0
        self.move_on()

    def move_on(self) -> None:
        """Take the newest head that is known, and the packs that there are now."""
        self.head = self._history.head
        self._lengths = {item.name: item.size for item in self._history.backend.list("packs")}

    def problems_of_versions(self) -> dict[str, str]:
        """Of the kept versions. Empty for one that has none."""
        problems = {}
        for version, view in kept.contents(Snapshot(self._pages, self.head.manifest)).items():
            files = {path: entry for path, entry in view.walk() if isinstance(entry, File)}
            problems[f"@{version.last}/{version.path}"] = self._problem_in(files)
        return problems

    def problem_of(self, number: int, path: str = "") -> str:
        """Empty if there is none."""
        try:
            snapshot = Snapshot(self._pages, self._history.read(number).manifest)
            if self._is_off_chain(snapshot):
                raise self._history.no_snapshot(number)
            files = self._files_of(snapshot, path)
        except DamageError as error:
            return error.cause
        return self._problem_in(files)

    def _problem_in(self, files: Mapping[str, File]) -> str:
        self._judge({extent for file in files.values() for extent in file.content.extents})
        problems = [
            f"{inner}: {problem}"
            for inner, file in files.items()
            if (problem := max(map(self._verdicts.__getitem__, file.content.extents), default=""))
        ]
        more = f" (and {len(problems) - 1} more files)" if len(problems) > 1 else ""
        return problems[0] + more if problems else ""

    def _is_off_chain(self, snapshot: Snapshot) -> bool:
        try:
            summary = self.head.ancestor(snapshot.id)
        except DamageError:
            return False  # the head's fault, and reported as such
        return not summary or summary.token != snapshot.manifest.summary.token

    def _files_of(self, snapshot: Snapshot, path: str) -> dict[str, File]:
        entries = dict(snapshot.subtree(path))
        entries.update(() if path else snapshot.subtree(paths.PARTS))
        if not entries:
            raise DamageError(f"it has no {path}")
        for inner in entries:
            if inner != path and not isinstance(entries.get(paths.parent_of(inner)), Directory):
                raise DamageError(f"{inner} is in no directory")
        files = {inner: entry for inner, entry in entries.items() if isinstance(entry, File)}
        snapshot.trials()
        if not path:
            snapshot.chain()
            usage: Counter[bytes] = Counter()
            for extent in (e for file in files.values() for e in file.content.needs):
                usage[extent.pack] += extent.length
            if dict(usage) != snapshot.pack_usage():
                raise DamageError("its list of packs does not match its files")
        return files

    def _judge(self, extents: set[Extent]) -> None:
        new = extents - self._verdicts.keys()
        self._verdicts.update({extent: max(map(self._absence, extent.needs)) for extent in new})
        to_read = [extent for extent in new if not self._verdicts[extent]]
        if self._data:
            limits = self._history.limits
            run_all(self._read, packs.group_reads(to_read, limits.chunk_size), limits.concurrency)
            self.size += sum(extent.length for extent in to_read)

    def _absence(self, piece: Extent) -> str:
        length = self._lengths.get(piece.pack.hex())
        if length is not None and length >= piece.offset + piece.length:
            return ""
        return f"{packs.name_of(piece.pack)} is {'missing' if length is None else 'cut short'}"

    def _read(self, group: list[Extent]) -> None:
        try:
            deque(packs.read_group(self._history.backend, group), maxlen=0)
        except DamageError as error:
            if len(group) == 1:
                self._verdicts[group[0]] = error.problem
                return
            for extent in group:
                self._read([extent])
