"""Checks of the root: can it be read, and will its writers and its changes be seen."""

import dataclasses
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from syncd.base import linux
from syncd.base.linux import nearest_existing
from syncd.base.paths import join
from syncd.base.words import count, listed
from syncd.capture.events import Events
from syncd.capture.exclusions import Exclusions
from syncd.capture.omissions import Omissions
from syncd.capture.root import Root, VanishedError
from syncd.capture.trial import Stamp
from syncd.capture.writers import Writers
from syncd.config.settings import Settings
from syncd.config.units import format_size
from syncd.daemon import wiring
from syncd.doctor.finding import Finding
from syncd.errors import SyncdError
from syncd.metrics.readers.preview import previews
from syncd.metrics.readers.printed import ConsoleLogReader

MOST_WATCHES = Path("/proc/sys/fs/inotify/max_user_watches")

_FILES_PROBED = 200
_OMISSIONS_SHOWN = 10
_AS_THE_TRAINER = "run syncd as the trainer's user"
_RAISE_THE_LIMITS = "raise fs.inotify.max_user_watches and max_user_instances, or give --poll"


def check_root(settings: Settings, ours: Sequence[Path], *, is_run: bool) -> Iterator[Finding]:
    path = settings.root
    if fault := _fault_of(path, ours, is_run=is_run):
        yield Finding("root", "failed", *fault)
        return
    files: dict[str, Stamp] = {}
    try:
        rules = Exclusions(path, include=settings.include, exclude=settings.exclude, ours=ours)
    except SyncdError as error:
        yield Finding.of("root", error)
        return
    root = Root(path, rules)
    if path.exists():
        files, unreadable = _survey(root)
        yield _check_reading(path, files, unreadable)
        yield from _check_checkpoints(settings, ours)
    else:
        yield Finding("root", "ok", f"{path} will be created")
    if settings.parse:
        yield from _check_parsing(settings, files)
    if kind := linux.network_filesystem(nearest_existing(path)):
        yield Finding(
            "writers",
            "warning",
            f"the root is on a network filesystem ({kind}), so it is polled, and a file counts as "
            f"whole after {settings.settle:g} s of rest",
            "train on a local disk, or raise --settle above the longest stall of a save",
        )
        return
    yield _check_writers(root, files)
    if path.exists() and not settings.poll:
        yield _check_events(path)


def _fault_of(root: Path, ours: Sequence[Path], *, is_run: bool) -> tuple[str, str] | None:
    if root in ours:
        return f"{root} is also the store or the state", "give each a directory of its own"
    nearest = nearest_existing(root)
    if not nearest.is_dir():
        return f"{nearest} is not a directory", "give the directory that the trainer writes to"
    if not os.access(nearest, os.R_OK | os.X_OK):
        return f"user {os.geteuid()} cannot read {nearest}", _AS_THE_TRAINER
    if is_run and not os.access(nearest, os.W_OK):
        return f"user {os.geteuid()} cannot write in {nearest}", "choose a root that it can write"
    if nearest != root and not is_run:
        return f"{root} does not exist", "create it, or check the path"
    return None


def _survey(root: Root) -> tuple[dict[str, Stamp], list[str]]:
    """The regular files, and the paths that cannot be read."""
    files, unreadable, unread = {}, [], [""]
    while unread:
        with suppress(VanishedError):
            listing = root.list(directory := unread.pop())
            unreadable += [directory] if listing.error else []
            unread.extend(join(directory, name) for name in listing.directories)
            for name, stamp in listing.entries.items():
                if stat.S_ISREG(stamp.mode):
                    files[join(directory, name)] = stamp
    unreadable += [p for p in files if not os.access(root.path / p, os.R_OK) and root.stamp(p)]
    return files, sorted(unreadable)


def _check_reading(root: Path, files: Mapping[str, Stamp], unreadable: list[str]) -> Finding:
    if unreadable:
        paths = listed([str(root / path) for path in unreadable], 1)
        text = f"user {os.geteuid()} cannot read {paths}"
        return Finding("root", "failed", text, f"{_AS_THE_TRAINER}, or --exclude it")
    size = format_size(sum(stamp.size for stamp in files.values()))
    return Finding("root", "ok", f"{root} is readable: {count(len(files), 'file')}, {size}")


def _check_checkpoints(settings: Settings, ours: Sequence[Path]) -> Iterator[Finding]:
    try:
        polled = dataclasses.replace(settings, poll=True)
        scanner, capturer = wiring.capture_for(polled, wiring.catalog_for(settings), [*ours])
    except SyncdError as error:
        yield Finding.of("checkpoints", error)
        return
    scanner.scan(full=True)
    omissions = Omissions(settings.root, capturer.kinds).of(scanner.views.values())
    for omission in omissions[:_OMISSIONS_SHOWN]:
        yield Finding("checkpoints", "warning", omission.problem, omission.remedy)


def _check_parsing(settings: Settings, files: Mapping[str, Stamp]) -> Iterator[Finding]:
    try:
        found = [
            *previews(ConsoleLogReader(settings.parse), settings.root, files, settings.step_key)
        ]
    except SyncdError as error:
        yield Finding.of("parse", error)
        return
    for preview in (preview for preview in found if preview.records):
        yield Finding("parse", "ok", f"{preview}; the first is {preview.examples()[0]}")
    if not found:
        remedy = "put the output of an earlier run there, as train.log"
        yield Finding("parse", "warning", "the root has no console log to try --parse on", remedy)
    elif not any(preview.records for preview in found):
        yield Finding("parse", "warning", str(found[0]), "compare the pattern with its lines")


def _check_writers(root: Root, files: Mapping[str, Stamp]) -> Finding:
    """The newest files tell best whose the next ones will be."""
    writers = Writers(root.path)
    newest = sorted(files, key=lambda path: -files[path].mtime_ns)[:_FILES_PROBED]
    blind = next((path for path in newest if writers.is_written(root, path) is None), None)
    if not newest:
        with tempfile.TemporaryFile() as file:
            is_ours = os.geteuid() in (0, nearest_existing(root.path).stat().st_uid)
            blind = None if is_ours and linux.has_writer(file.fileno()) else "a file of this root"
    if blind is None:
        return Finding("writers", "ok", "files that are open for writing can be seen")
    return Finding(
        "writers",
        "warning",
        f"cannot see whether {blind} is open for writing, so only the settle time shows it whole",
        f"{_AS_THE_TRAINER} or with CAP_LEASE, or raise --settle",
    )


def _check_events(root: Path) -> Finding:
    events = Events(root)
    events.start()
    is_watched = events.active
    events.stop()
    if not is_watched:
        text = "cannot watch the root for events, so it would be polled"
        return Finding("events", "warning", text, _RAISE_THE_LIMITS)
    try:
        limit = int(MOST_WATCHES.read_text())
    except (OSError, ValueError):
        return Finding("events", "ok", "the root can be watched")
    needed = sum(1 for _ in os.walk(root))  # what is left out is watched too
    text = f"the root takes {needed:,} of {limit:,} inotify watches"
    if 2 * needed > limit:
        return Finding("events", "warning", f"{text}, and will grow", _RAISE_THE_LIMITS)
    return Finding("events", "ok", text)
