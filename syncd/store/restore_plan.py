"""What a restore must do to its target, found out before anything is written."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from syncd.base import paths
from syncd.base.parallel import run_all
from syncd.errors import UsageError
from syncd.store.entries import Directory, Entry, File, Link
from syncd.store.errors import DamageError
from syncd.store.snapshot import Snapshot


@dataclass(slots=True)
class RestorePlan:
    """Paths are relative to the target. Directories come before what they hold."""

    entries: dict[str, Entry]
    checkpoints: set[str]

    identical: set[str] = field(default_factory=set)
    """In the target already, but perhaps for mode and mtime."""

    differing: list[str] = field(default_factory=list)

    def checkpoint_around(self, path: str) -> str | None:
        """The outermost checkpoint directory that is, or holds, a path."""
        around = [p for p in (path, *paths.ancestors(path)) if p in self.checkpoints]
        return around[-1] if around and isinstance(self.entries[around[-1]], Directory) else None


def choose(
    snapshot: Snapshot, path: str, select: Callable[[str], bool] | None, *, strip: bool
) -> RestorePlan:
    """The selected entries with their parents, proven to form a tree."""
    found = dict(snapshot.subtree(path))
    if not found:
        raise UsageError(f"snapshot {snapshot.id} has no {path}", "`syncd ls` shows what it has")
    chosen = {inner for inner in found if select is None or not inner or select(inner)}
    for parent in {parent for inner in chosen for parent in paths.ancestors(inner)}:
        if not isinstance(entry := found.get(parent) or snapshot.lookup(parent), Directory):
            raise DamageError(f"it has entries in {parent}, which is not a directory")
        found[parent] = entry
        chosen.add(parent)
    if not isinstance(found.get(""), Directory | None):
        raise DamageError("its root is not a directory")

    top = ""
    if strip:
        top = path if isinstance(found[path], Directory) else paths.parent_of(path)
    moved = {p: p[len(top) :].lstrip("/") for p in sorted(chosen) if paths.is_under(p, top)}
    recorded = (inner for trial in snapshot.trials().values() for inner in trial.checkpoints)
    checkpoints = {moved[inner] for inner in recorded if moved.get(inner)}
    return RestorePlan({new: found[old] for old, new in moved.items()}, checkpoints)


def compare(plan: RestorePlan, target: Path, threads: int) -> None:
    """Sort what the target has into identical and differing. No link in it is followed."""
    files = []
    plan.identical.add("")
    for path, entry in plan.entries.items():
        if not path or paths.parent_of(path) not in plan.identical:
            continue
        try:
            status = os.lstat(target / path)
        except FileNotFoundError:
            continue
        if isinstance(entry, File) and stat.S_ISREG(status.st_mode):
            files.append((path, entry))
        elif _is_same(entry, status, target / path):
            plan.identical.add(path)
        else:
            plan.differing.append(path)
    verdicts = run_all(lambda file: _has_bytes(target / file[0], file[1]), files, threads)
    for (path, _), is_same in zip(files, verdicts, strict=True):
        (plan.identical.add if is_same else plan.differing.append)(path)


def _is_same(entry: Entry, status: os.stat_result, place: Path) -> bool:
    if isinstance(entry, Link):
        return stat.S_ISLNK(status.st_mode) and os.readlink(place) == entry.target
    return isinstance(entry, Directory) and stat.S_ISDIR(status.st_mode)


def _has_bytes(place: Path, entry: File) -> bool:
    try:
        with open(place, "rb", buffering=0) as file:
            source = _OpenFile(file.fileno(), os.fstat(file.fileno()).st_size)
            return source.size == entry.size and entry.content.is_prefix_of(source)
    except PermissionError:
        return False


@dataclass(frozen=True, slots=True)
class _OpenFile:
    descriptor: int
    size: int

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)
