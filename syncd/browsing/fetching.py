"""Turns a URL into a local path: `syncd get` and `syncd.local_path`."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from syncd.base import paths
from syncd.browsing.urls import parse_url
from syncd.capture.recognition import Kinds
from syncd.errors import SyncdError, UsageError
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import DamageError, Directory, Entry, File, Link, Snapshot, Store
from syncd.store.entries import version_of
from syncd.store.links import resolve
from syncd.store.remains import unguarded
from syncd.store.restore_plan import RestorePlan, compare
from syncd.store.restorer import Restorer
from syncd.store.restoring import exclusively, refusal

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]


def local_path(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Path:
    """The file or directory that a `syncd://` URL names, fetched into a cache if it is not there.

    Any number of processes may ask at once. Treat what is at the path as read-only.
    """
    address = parse_url(os.fspath(url))
    with Store(address.store, storage_options=storage_options) as store:
        return fetch(store, address.snapshot, address.path)


def fetch(
    store: Store,
    number: int | None,
    path: str,
    directory: Path | None = None,
    *,
    force: bool = False,
    progress: Progress = lambda done, total: None,
) -> Path:
    """Without a `directory` it goes to the cache. A directory's content lands in `directory`."""
    snapshot = holder_of(store, number, path)
    entries, name = _choose(snapshot, path)
    try:
        if directory is None:
            return _cached(snapshot, entries, progress) / name
        directory = Path(os.path.realpath(directory))
        with exclusively(directory):
            _write(snapshot, entries, directory, progress, force=force)
        return directory / name
    except OSError as error:
        place = "give another directory" if directory else "set XDG_CACHE_HOME to another place"
        raise SyncdError(
            f"cannot write {error.filename or directory or 'the cache'}: {error.strerror or error}",
            f"free some space, or {place}",
        ) from error


def holder_of(store: Store, number: int | None, path: str) -> Snapshot:
    """The snapshot that a URL means."""
    snapshot = store.what_is_left(number)
    if (
        number is None
        and not _leads_somewhere(snapshot, path)
        and (last := _last_to_hold(store, path))
    ):
        log.info("%s is no longer in the newest snapshot; taking it from %d", path, last)
        snapshot = store.what_is_left(last)
    return snapshot


def _leads_somewhere(snapshot: Snapshot, path: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(resolve(snapshot, path))
    return False


def _last_to_hold(store: Store, path: str) -> int | None:
    """A tracker goes on showing the URL of a checkpoint that the trainer has deleted since."""
    from syncd.browsing.checkpoints import list_checkpoints

    holders = [item for item in list_checkpoints(store) if paths.is_under(path, item.path)]
    last = max(holders, key=lambda item: item.snapshot, default=None)
    return last.snapshot if last and not last.current else None


def _choose(snapshot: Snapshot, path: str) -> tuple[dict[str, Entry], str]:
    """What to write into one directory, and which of it was asked for: "" for all."""
    try:
        real, entry = resolve(snapshot, path)
    except OSError as error:
        raise UsageError(
            f"cannot read {path} in snapshot {snapshot.id}: {error.strerror}",
            "`syncd ls` shows what it has, and `syncd checkpoints` the URLs of older checkpoints",
        ) from None
    if isinstance(entry, Directory):
        return dict(_tree(snapshot, real, real, "", (real,))), ""
    # A checkpoint can be several files side by side, as TensorFlow's are.
    stored = Stored(unguarded(snapshot), "")
    files = (
        Lineage(Kinds(), stored).stored_entries(real) if stored.record_of(real) else {real: entry}
    )
    return {paths.name_of(inner): file for inner, file in files.items()}, paths.name_of(real)


def _tree(
    snapshot: Snapshot, top: str, directory: str, place: str, passed: tuple[str, ...]
) -> Iterator[tuple[str, Entry]]:
    """The entries of `directory`, moved to `place`. A link that leaves `top` becomes a copy."""
    for path, entry in snapshot.walk(directory):
        moved = paths.join(place, path[len(directory) :].lstrip("/"))
        if not isinstance(entry, Link):
            yield moved, entry
            continue
        try:
            real, target = resolve(snapshot, path)
        except OSError:
            log.warning("leaving out %s, a link to something that the store lacks", path)
            continue
        if paths.is_under(real, top):
            way = os.path.relpath(f"/{real[len(top) :]}", f"/{paths.parent_of(moved)}")
            yield moved, Link(way, entry.mtime_ns)
        elif any(paths.is_under(above, real) for above in (*passed, path)):
            log.warning("leaving out %s, a link to a directory above it", path)
        else:
            yield moved, target
            if isinstance(target, Directory):
                yield from _tree(snapshot, top, real, moved, (*passed, real))


def _cached(snapshot: Snapshot, entries: Mapping[str, Entry], progress: Progress) -> Path:
    """A copy is named by its content, and counts once a receipt vouches for its files' stamps."""
    parts = (
        (os.fsencode(path), entry.version if isinstance(entry, File | Link) else "")
        for path, entry in sorted(entries.items())
    )
    name = version_of(*(part for pair in parts for part in pair))
    cache = Path(os.path.abspath(platformdirs.user_cache_path("syncd")))
    copy, receipt = cache / name, cache / f"{name}.receipt"

    def is_sound() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return receipt.read_bytes() == _stamps(copy)
        return False

    if is_sound():  # without the lock, so that the cache may be read-only
        return copy
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A file's lock holds on NFS too, and ends with its process however that ends.
    with open(receipt, "ab", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_sound():
            copy.mkdir(exist_ok=True)
            _remove_strangers(copy, entries)
            _write(snapshot, entries, copy, progress, force=True)
            lock.truncate(0)
            lock.write(_stamps(copy))
    return copy


def _write(
    snapshot: Snapshot,
    entries: Mapping[str, Entry],
    target: Path,
    progress: Progress,
    *,
    force: bool,
) -> None:
    """Files that are there already are hashed, and only those that differ are fetched."""
    pages, plan = snapshot.table.pages, RestorePlan(dict(sorted(entries.items())), set())
    for parent in set(map(paths.parent_of, entries)) - {""}:
        if not isinstance(entries.get(parent), Directory):
            raise DamageError(f"snapshot {snapshot.id} has entries in {parent}, but no directory")
    compare(plan, target, pages.limits.concurrency)
    if plan.differing and not force:
        raise refusal(plan, target)
    Restorer(plan, target, pages.backend, pages.limits).run(progress)


def _stamps(copy: Path) -> bytes:
    """Changes with any write below the directory. Raises FileNotFoundError if that is gone."""
    copy.lstat()
    stamps: list[bytes | int] = []
    for path in sorted(copy.rglob("*")):
        status = path.lstat()
        stamps += os.fsencode(path.relative_to(copy)), status.st_size, status.st_ctime_ns
        stamps.append(str(status.st_mtime_ns).encode())
    return version_of(*stamps).encode()


def _remove_strangers(copy: Path, entries: Mapping[str, Entry]) -> None:
    """What a killed fetch or a careless program has left would pass for the checkpoint's."""
    for path in sorted(copy.rglob("*"), reverse=True):
        if str(path.relative_to(copy)) not in entries:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
