"""Brings a snapshot back as files."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from syncd.base import paths
from syncd.base.words import listed
from syncd.errors import SyncdError
from syncd.store.backends import local_path_of
from syncd.store.entries import Directory
from syncd.store.errors import DamageError
from syncd.store.remains import Remains
from syncd.store.restore_plan import RestorePlan, choose, compare
from syncd.store.restorer import Restorer
from syncd.store.store import Store
from syncd.store.verify import OTHER_VERSIONS, explain_damage


@dataclass(frozen=True, slots=True)
class RestoreResult:
    snapshot: int

    files: int
    """Files and links that were written, and `size` is their bytes."""

    size: int

    skipped: int
    """Files and links that the target had already."""


def restore(
    store: Store | str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    snapshot: int | None = None,
    path: str | None = None,
    strip: bool = False,
    force: bool = False,
    select: Callable[[str], bool] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> RestoreResult:
    """Make `target` a copy of the root as a snapshot has it, by default the newest.

    `path` restores one file or directory, to `target/path`; with `strip`, what the directory holds
    lands in `target` itself. `select` is asked about each path from the store's root, and the
    parents of what it accepts come along. `progress` gets the bytes done and the bytes in all.
    Nothing is written if the target has differing files, unless `force`. Extra files stay.
    Of a pruned snapshot, only a `path` in a kept checkpoint can be restored.
    A `target` that is an fsspec URL gets plain files.
    """
    with contextlib.ExitStack() as stack:
        if not isinstance(store, Store):
            store = stack.enter_context(Store(store))
        history, path = store._history, paths.normalize(path or "")
        if (directory := local_path_of(url := os.fspath(target))) is None:
            from syncd.store.export import export  # which builds on this module

            return export(
                store,
                url,
                snapshot=snapshot,
                path=path,
                strip=strip,
                force=force,
                select=select,
                progress=progress,
            )
        target = Path(os.path.realpath(directory))
        try:
            source = store.what_is_left(snapshot)
        except DamageError as error:
            if not history.newest:
                raise
            raise explain_damage(history, snapshot or history.newest, path, error) from error
        try:
            plan = choose(source, path, select, strip=strip)
            if target.exists():
                plan.entries.pop("", None)  # its mode is the user's choice: it may be their home
            with exclusively(target):
                compare(plan, target, history.limits.concurrency)
                if plan.differing and not force:
                    raise refusal(plan, target)
                restorer = Restorer(plan, target, history.backend, history.limits)
                restorer.run(progress or (lambda done, total: None))
        except DamageError as error:
            damage = history.damaged(source.id, error)
            if isinstance(source, Remains):
                raise DamageError(damage.problem, OTHER_VERSIONS) from error
            raise explain_damage(history, source.id, path, damage) from error
        except OSError as error:
            raise SyncdError(
                f"cannot restore to {error.filename or target}: {error.strerror or error}",
                "give a directory that this user can write, on a disk with enough space",
            ) from error
    leaves = [inner for inner, entry in plan.entries.items() if not isinstance(entry, Directory)]
    skipped = len(plan.identical.intersection(leaves))
    size = sum(file.size for file in restorer.files.values())
    return RestoreResult(source.id, len(leaves) - skipped, size, skipped)


def refusal(plan: RestorePlan, target: Path) -> SyncdError:
    return SyncdError(
        f"{target} has files that differ from the snapshot's: {listed(sorted(plan.differing), 5)}",
        "restore to another directory, or overwrite them with --force",
    )


@contextlib.contextmanager
def exclusively(target: Path) -> Iterator[None]:
    """Restores into one directory take turns, as when every rank of a job starts one."""
    target.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # NFS locks no directories
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
