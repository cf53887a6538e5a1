"""Ties a report to the files that it speaks of, so that no later change can pass for safe."""

import hashlib
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from syncd.base.paths import ancestors, join
from syncd.capture.exclusions import Exclusions
from syncd.capture.root import Listing, Root, VanishedError
from syncd.capture.trial import Stamp
from syncd.capture.view import TrialView
from syncd.daemon.reporting.report import Coverage, Report

NOTHING = Coverage(0, 0)


class Coverages:
    """Sums up views, and reads again only the listings that are new."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Listing, Coverage]] = {}

    def of(self, views: Mapping[str, TrialView]) -> dict[str, Coverage]:
        earlier, self._known = self._known, {}
        for view in views.values():
            for directory, listing in view.listings.items():
                known = earlier.get(directory)
                if known is None or known[0] is not listing:
                    known = listing, _cover(directory, listing)
                self._known[directory] = known
        return {
            trial: _sum(self._known[directory][1] for directory in view.listings)
            for trial, view in views.items()
        }


class Comparer:
    """Walks the root, as the daemon would, to find what a report does not account for."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[str, Listing] = {}

    def changes(self, report: Report) -> dict[str, list[str]]:
        """The changed paths by trial directory. A trial stands for those that cannot be named."""
        members: dict[str, dict[str, Listing]] = defaultdict(dict)
        for directory, listing in self._walk(report).items():
            above = (directory, *ancestors(directory))
            members[next((d for d in above if d in report.coverage), "")][directory] = listing
        changes = {}
        for trial, listings in members.items():
            covered = report.coverage.get(trial, NOTHING)
            found = _sum(_cover(directory, listing) for directory, listing in listings.items())
            if found not in (covered, NOTHING):
                newer = [
                    join(directory, name)
                    for directory, listing in listings.items()
                    for name, stamp in _files(listing)
                    if stamp.ctime_ns > covered.last_change_ns
                ]
                changes[trial] = sorted(newer) or [trial or "."]
        return changes

    def unreadable(self) -> dict[str, str]:
        """Why directories could not be read in the last walk."""
        return {path or ".": found.error for path, found in self._listings.items() if found.error}

    def _walk(self, report: Report) -> dict[str, Listing]:
        ours = [self._root / path for path in report.ours]
        rules = Exclusions(self._root, include=report.include, exclude=report.exclude, ours=ours)
        root, listings, unread = Root(self._root, rules), {}, [""]
        while unread:
            directory = unread.pop()
            try:
                listings[directory] = listing = root.list(directory)
            except VanishedError:
                continue
            unread.extend(join(directory, name) for name in listing.directories)
        self._listings = listings
        return listings


def _files(listing: Listing) -> Iterator[tuple[str, Stamp]]:
    return (entry for entry in listing.entries.items() if not stat.S_ISDIR(entry[1].mode))


def _cover(directory: str, listing: Listing) -> Coverage:
    # No inode numbers: another container's mount may show different ones.
    files = sorted((name, s.size, s.mtime_ns, s.ctime_ns) for name, s in _files(listing))
    if not files:
        return NOTHING
    digest = hashlib.blake2b(ascii((directory, files)).encode(), digest_size=6).digest()
    return Coverage(int.from_bytes(digest), max(file[3] for file in files))


def _sum(parts: Iterable[Coverage]) -> Coverage:
    digest = last_change_ns = 0
    for part in parts:
        digest ^= part.digest
        last_change_ns = max(last_change_ns, part.last_change_ns)
    return Coverage(digest, last_change_ns)
