"""Turns what a person asks for into a snapshot, and into the paths to take from it."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from pathspec import GitIgnoreSpec

from syncd.base import paths
from syncd.capture.recognition import Kinds
from syncd.config.units import parse_duration
from syncd.errors import UsageError
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.stored import Stored
from syncd.store import Directory, Link, NoSnapshotError, Snapshot, Store
from syncd.store.links import resolve

_STATES = (".json", ".yaml", ".yml", ".txt")
_STATE_BYTES, _PICKLE_BYTES = 64 << 20, 1 << 20


def snapshot_number(store: Store, number: int | None, at: str | None) -> int | None:
    """What --snapshot and --at choose. None is the newest."""
    if at is None:
        return number
    if number is not None:
        raise UsageError("--snapshot and --at contradict each other", "give one of them")
    time = parse_time(at)
    if not (snapshots := store.snapshots()):
        return None
    # To the second, so that a time copied from `syncd snapshots` means that snapshot.
    if earlier := [info.id for info in snapshots if info.time.replace(microsecond=0) <= time]:
        return earlier[-1]
    raise NoSnapshotError(
        f"{store.url} has no snapshot from {time.astimezone():%Y-%m-%d %H:%M:%S} or before",
        f"its oldest is from {snapshots[0].time.astimezone():%Y-%m-%d %H:%M:%S}",
    )


def parse_time(text: str) -> datetime:
    """An ISO date or time, local unless it names a zone, or a duration before now."""
    text = text.strip()
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone()
    with contextlib.suppress(ValueError, OverflowError):
        if not text.isdecimal():  # a year, a snapshot or seconds?
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text.removesuffix("ago")))
    raise UsageError(f"--at cannot be {text!r}", "give a time like '2026-03-01 14:30' or '2h ago'")


def selector(
    snapshot: Snapshot, top: str, path: str, exclude: Sequence[str], *, latest_checkpoint: bool
) -> Callable[[str], bool]:
    """Accepts what is in `path`, less what the options leave out. Patterns start at `top`."""
    try:
        patterns = GitIgnoreSpec.from_lines(glob.removeprefix("./") for glob in exclude)
    except (ValueError, re.error) as error:
        raise UsageError(f"cannot use --exclude: {error}", "correct the pattern") from None
    superseded = _superseded(snapshot, path) if latest_checkpoint else set()

    def select(inner: str) -> bool:
        if inner == top:
            return True
        slash = "/" if exclude and isinstance(snapshot.lookup(inner), Directory) else ""
        return (
            paths.is_under(inner, path)
            and superseded.isdisjoint((inner, *paths.ancestors(inner)))
            and not patterns.match_file(inner[len(top) :].lstrip("/") + slash)
        )

    return select


def _superseded(snapshot: Snapshot, top: str) -> set[str]:
    """The checkpoints that are not the last of their series, and that nothing else names."""
    lineage = Lineage(Kinds(), Stored(snapshot, ""))
    recorded = (path for trial in snapshot.trials().values() for path in trial.checkpoints)
    directories = {paths.parent_of(path) for path in recorded if paths.is_under(path, top)}
    needed, older = set(), []
    for head in lineage.heads("", directories, lambda _: True):
        earlier = [
            path for path in lineage.earlier(head.path) if not any(lineage.pointers_to(path))
        ]
        needed |= _mentioned(snapshot, head.files, earlier)
        older += earlier
    for path, entry in snapshot.walk(top):
        if isinstance(entry, Link):
            with contextlib.suppress(OSError):
                real, _ = resolve(snapshot, path)
                needed.update((real, *paths.ancestors(real)))
    saves = ({path, *lineage.stored_entries(path)} for path in older)
    return {path for save in saves if needed.isdisjoint(save) for path in save}


def _mentioned(snapshot: Snapshot, files: Sequence[str], checkpoints: Sequence[str]) -> set[str]:
    """Those that a trainer's state names, as it does the best so far. Nothing is unpickled."""
    found: set[str] = set()
    for path in files if checkpoints else ():
        # A single file has its state in a pickle at its start.
        if len(files) == 1 or path.endswith(_STATES):
            with snapshot.open(path) as file:
                state = file.read(_PICKLE_BYTES if len(files) == 1 else _STATE_BYTES)
            for other in checkpoints:
                name = os.fsencode(paths.name_of(other))
                name = b"/" + name if name.isdigit() else name
                if name in state and re.search(re.escape(name) + rb"(?![0-9])", state):
                    found.add(other)
    return found
