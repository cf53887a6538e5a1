"""Turns what a person asks for into a snapshot, and into the paths to take from it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from pathspec import GitIgnoreSpec

from syncd.capture.recognition import series_of
from syncd.config.units import parse_duration
from syncd.errors import UsageError
from syncd.store import Directory, Link, NoSnapshotError, Snapshot, Store, paths
from syncd.store.links import resolve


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
            paths.is_within(inner, path)
            and superseded.isdisjoint((inner, *paths.ancestors(inner)))
            and not patterns.match_file(inner[len(top) :].lstrip("/") + slash)
        )

    return select


def _superseded(snapshot: Snapshot, top: str) -> set[str]:
    """The checkpoints that are not the last of their series, and that no link leads to."""
    places = {
        path: (checkpoint.step or 0, entry.mtime_ns)
        for trial in snapshot.trials().values()
        for path, checkpoint in trial.checkpoints.items()
        if paths.is_within(path, top) and (entry := snapshot.lookup(path))
    }
    needed = {*{series_of(path): path for path in sorted(places, key=places.__getitem__)}.values()}
    for path, entry in snapshot.walk(top):
        if isinstance(entry, Link):
            with contextlib.suppress(OSError):
                real, _ = resolve(snapshot, path)
                needed.update((real, *paths.ancestors(real)))
    return places.keys() - needed
