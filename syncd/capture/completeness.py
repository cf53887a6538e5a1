"""Decides whether a checkpoint directory is complete, given that a marker can outlive its truth."""

import stat
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from syncd.capture.exclusions import Reason
from syncd.capture.kind import COMPLETE_MARKER, Verdict, without_numbers
from syncd.capture.recognition import Kinds, candidates
from syncd.capture.root import Listing, join, name_of, parent_of
from syncd.capture.trial import Stamp
from syncd.capture.view import stamps_under
from syncd.capture.writers import NotReadyError, Readiness

DOUBT_SECONDS = 60.0

_CLOCK_SLACK_NS = 5_000_000
_IF_IT_IS_COMPLETE = f"if it is complete, put a file {COMPLETE_MARKER} in it"

Shape = Counter[str]


class StoredVersionStandsError(Exception):
    """The store has the better version of a checkpoint, so nothing is to be done."""


class OnlyLostFilesError(StoredVersionStandsError):
    """The checkpoint is being deleted."""


class EmptyCheckpointError(NotReadyError):
    def __init__(self) -> None:
        super().__init__("is empty")


@dataclass(frozen=True)
class History:
    """What the store has of a checkpoint's past. Paths are relative to the checkpoint."""

    own: Mapping[str, tuple[int, int]]
    """Size and mtime of each file in its stored version; empty if there is none."""

    predecessor: Collection[str] = ()
    """The files of the stored checkpoint that comes before it in its series."""

    is_part: bool = False
    """Other nodes have the rest of it. Its neighbours may be restored, and so larger than it."""

    has_marker: bool = True
    """False on the nodes that do not write the marker."""


class Completeness:
    def __init__(self, root: Path, kinds: Kinds, readiness: Readiness) -> None:
        self.waives_doubts = False
        """Set when the trainer is known to be done, and nothing will clear a doubt up."""
        self._root = root
        self._kinds = kinds
        self._readiness = readiness
        self._static_files: dict[str, set[str]] = {}

    def require(
        self, path: str, kind: str, listings: Mapping[str, Listing], history: History
    ) -> None:
        """Raise unless it is complete. `listings` cover it, its parent and its siblings."""
        stamps = stamps_under(path, listings)
        files = _files(path, stamps)
        rewritten = {
            name
            for name, stamp in files.items()
            if history.own.get(name, (stamp.size, stamp.mtime_ns)) != (stamp.size, stamp.mtime_ns)
        }
        lost, added = history.own.keys() - files.keys(), files.keys() - history.own.keys()
        if lost and not rewritten and not added:
            raise OnlyLostFilesError
        if not files:
            raise EmptyCheckpointError
        verdict = self._judge(path, kind, listings, stamps) if history.has_marker else Verdict()
        marker = verdict.marker if verdict.marker in files else None
        if marker and (rewritten or lost) and marker not in rewritten | added:
            raise NotReadyError(f"is being saved again, and its {marker} is still the old one")
        is_thinned = _lost_an_entry_last(stamps, listings)
        later = {n for n, s in files.items() if marker and s.mtime_ns > files[marker].mtime_ns}
        if marker and not later and not is_thinned:
            return
        if marker != COMPLETE_MARKER or is_thinned:
            self._require_shape(path, kind, listings, history, against_successor=is_thinned)
        untouched = files.keys() - rewritten - added if rewritten and not marker else set()
        if later & rewritten:
            doubt: str | None = f"has files that were written after its {marker}"
        elif not marker and (lost or untouched - self._static_files.get(path, set())):
            doubt = "has been saved again only in part"
        else:
            doubt = verdict.doubt or _temporary_file(stamps, listings)
        self._wait_out(path, doubt, stamps.values())
        if untouched:
            self._static_files[path] = untouched

    def _judge(
        self, path: str, kind: str, listings: Mapping[str, Listing], stamps: Mapping[str, Stamp]
    ) -> Verdict:
        candidate = candidates(self._root, parent_of(path), listings)[name_of(path)]
        verdict = self._kinds.judge(self._kinds.of_directory(candidate) or kind, candidate)
        if verdict.lacks:
            raise NotReadyError(verdict.lacks)
        if verdict.marker:
            return verdict
        # Parts such as model/ and optimizer/ may have markers of their own.
        for directory in stamps.keys() & listings.keys():
            for name, part in candidates(self._root, directory, listings).items():
                part_kind = self._kinds.of_directory(part)
                if part_kind and (lacks := self._kinds.judge(part_kind, part).lacks):
                    raise NotReadyError(f"has a part, {name}, that {lacks}")
        return verdict

    def _require_shape(
        self,
        path: str,
        kind: str,
        listings: Mapping[str, Listing],
        history: History,
        *,
        against_successor: bool,
    ) -> None:
        """It must have what the one before it had, unless a neighbour confirms the new shape."""
        before, after = (
            {neighbour: stamps_under(neighbour, listings)} if neighbour else {}
            for neighbour in self._neighbours(path, kind, listings)
        )
        expected = _shape(history.predecessor)
        models = before | after if against_successor else before
        for other, stamps in () if history.is_part else models.items():
            expected |= _shape(_files(other, stamps))
        own = _shape(_files(path, stamps_under(path, listings)))
        if not (missing := expected - own):
            return
        for other, stamps in (before | after).items():
            theirs = _shape(_files(other, stamps))
            if theirs.total() >= own.total() and not missing - (expected - theirs):
                self._readiness.require_settled(other, stamps.values())
                return
        name = min(missing)
        raise NotReadyError(f"lacks {name}, which others of its series have; {_IF_IT_IS_COMPLETE}")

    def _neighbours(
        self, path: str, kind: str, listings: Mapping[str, Listing]
    ) -> tuple[str | None, str | None]:
        series = candidates(self._root, parent_of(path), listings)[name_of(path)].series
        by_step = sorted(series, key=lambda name: (self._kinds.step(kind, name) or 0, name))
        paths = [None, *(join(parent_of(path), name) for name in by_step), None]
        at = paths.index(path)
        return paths[at - 1], paths[at + 1]

    def _wait_out(self, path: str, doubt: str | None, stamps: Collection[Stamp]) -> None:
        if doubt and not self.waives_doubts:
            # Counting from the first doubt too keeps frequent saves from waiting for ever.
            waited = max(
                self._readiness.still_for(path, stamps), self._readiness.since(f"{path}/doubt/")
            )
            if waited < DOUBT_SECONDS:
                raise NotReadyError(f"{doubt}; {_IF_IT_IS_COMPLETE}")
        self._readiness.require_settled(path, stamps)


def _files(directory: str, stamps: Mapping[str, Stamp]) -> dict[str, Stamp]:
    start = len(directory) + 1
    return {path[start:]: stamp for path, stamp in stamps.items() if stat.S_ISREG(stamp.mode)}


def _shape(files: Iterable[str]) -> Shape:
    return Counter(without_numbers(name) for name in files if name != COMPLETE_MARKER)


def _lost_an_entry_last(stamps: Mapping[str, Stamp], listings: Mapping[str, Listing]) -> bool:
    """A directory modified later than all in it may be in the middle of `rmtree`."""
    newest_file = max(stamp.ctime_ns for stamp in stamps.values() if not stat.S_ISDIR(stamp.mode))
    for directory in stamps.keys() & listings.keys():
        listing = listings[directory]
        renames = (listing.entries[name].ctime_ns for name in listing.directories())
        if listing.stamp.mtime_ns > max((newest_file, *renames)) + _CLOCK_SLACK_NS:
            return True
    return False


def _temporary_file(stamps: Mapping[str, Stamp], listings: Mapping[str, Listing]) -> str | None:
    for directory in stamps.keys() & listings.keys():
        for name, reason in listings[directory].left_out.items():
            if reason is Reason.TEMPORARY:
                return f"still has the temporary file {name}"
    return None
