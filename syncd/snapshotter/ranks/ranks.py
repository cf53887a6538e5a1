"""One rank's side of the protocol: when it sends its part, declines, assembles and tidies up."""

import logging
import math
import secrets
import stat
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from syncd.capture.capturer import Capture, Capturer
from syncd.capture.completeness import DOUBT_SECONDS, History, StoredVersionStandsError
from syncd.capture.recognition import series_of
from syncd.capture.root import VanishedError, join, parent_of
from syncd.capture.trial import Stamp
from syncd.capture.writers import NotReadyError
from syncd.snapshotter.ranks.naming import rank_of
from syncd.snapshotter.ranks.staging import Note, Staging
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import Task
from syncd.store import Change, Entry, Writer

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_SECONDS_FOR_A_RANK_TO_START = 10.0


class AwaitingRanksError(NotReadyError):
    """`is_promising` says that the ranks in question are at work, or may be about to be."""

    def __init__(self, reason: str, *, is_promising: bool = False) -> None:
        super().__init__(reason)
        self.is_promising = is_promising


class Ranks:
    """`announce` and `stage` run on workers, and the rest on the thread that makes passes."""

    def __init__(self, nodes: int, capturer: Capturer, writer: Writer, prefix: str) -> None:
        self.rank = rank_of(writer.name)
        self._everyone = set(range(nodes))
        self._capturer = capturer
        self._writer = writer
        self._prefix = prefix
        self._polled = -math.inf
        self._last_parts: dict[str, list[str]] = {}

    def poll(self) -> None:
        if time.monotonic() - self._polled >= _POLL_SECONDS:
            self._writer.refresh()
            self._polled = time.monotonic()

    def asked_for(self) -> set[str]:
        """The announced checkpoints that this rank has not answered."""
        return {
            staging.subject.path
            for staging in Staging.all(self._stored)
            if 0 in staging.notes
            and not staging.ranks("declined")
            and not staging.answer(self.rank)
        }

    def require_turn(self, task: Task, *, is_ending: bool) -> None:
        """Raise unless this rank should send its part now."""
        self.poll()
        staging = Staging.of(task.path, self._stored)
        is_asked = 0 in staging.notes and not staging.answer(self.rank)
        if self._is_assembled(task.path, task.item.stamps):
            if not is_asked:
                raise StoredVersionStandsError
            if self._waited(task.path, staging) < DOUBT_SECONDS:
                raise AwaitingRanksError("was saved again by rank 0, but not yet on this node")
        own = staging.answer(self.rank)
        if own and own.state != "started" and own.newest_ns == _newest(task.item.stamps):
            self._await_others(task, staging)
        elif self.rank == 0 and not is_ending:
            self._await_the_series(task)
        elif 0 not in staging.notes and not is_ending:
            raise AwaitingRanksError("waits for rank 0 to announce it")

    def history(self, task: Task) -> History:
        """Only rank 0 has the marker, and a part can be compared only with this rank's last."""
        predecessor = self._last_parts.get(series_of(task.path), ())
        return History({}, predecessor, is_part=True, has_marker=self.rank == 0)

    def note_on(self, task: Task, capture: Capture) -> Note:
        staging, newest = Staging.of(task.path, self._stored), _newest(capture.stamps)
        announcement = staging.notes.get(0)
        note = Note(
            path=task.path,
            trial=task.trial,
            kind=task.item.kind,
            step=task.step,
            state="started",
            token=announcement.token if announcement else "",
            time_ns=time.time_ns(),
            newest_ns=newest,
        )
        if self.rank == 0:
            is_same_save = announcement and announcement.newest_ns == newest
            if not is_same_save or staging.ranks("declined"):
                return replace(note, token=secrets.token_hex(8))
        elif announcement and task.step is None and newest > announcement.time_ns:
            # A name with no step is saved over, so this may be the next save. Rank 0 can tell.
            self.announce(replace(note, state="declined"))
            raise AwaitingRanksError("waits for rank 0 to announce it again", is_promising=True)
        return note

    def announce(self, note: Note) -> None:
        self._writer.commit([Staging.of(note.path, self._stored).say(self.rank, note)])

    def stage(self, note: Note, capture: Capture, part: Mapping[str, Entry]) -> Change:
        start = len(note.path) + 1
        self._last_parts[series_of(note.path)] = [file.path[start:] for file in capture.files]
        return Staging.of(note.path, self._stored).say(self.rank, replace(note, state="in"), part)

    def follow_up(self) -> None:
        """Answer for the parts that this node lacks, then assemble what is complete."""
        for step in (self._answers, self._assemblies):
            changes = [change for staging in Staging.all(self._stored) for change in step(staging)]
            commit = self._writer.commit(changes)
            for at, change in enumerate(changes):
                for path in change.checkpoints if at not in commit.rejected else ():
                    log.info("snapshot %d: %s, from all ranks", commit.snapshot.id, path)

    @property
    def _stored(self) -> Stored:
        return Stored(self._writer.head, self._prefix)

    def _is_assembled(self, path: str, stamps: Mapping[str, Stamp]) -> bool:
        """The directory of an assembled checkpoint has the latest mtime of all its parts."""
        entries = self._stored.subtree(path)
        newest = max((entry.mtime_ns for entry in entries.values()), default=-math.inf)
        return newest >= _newest(stamps) and entries.keys() >= stamps.keys()

    def _await_others(self, task: Task, staging: Staging) -> None:
        if declined := staging.ranks("declined"):
            if self.rank == 0 and task.step is None:
                return  # to announce it again
            raise AwaitingRanksError(f"cannot be completed: {_named(declined)} had moved on")
        missing = self._everyone - staging.ranks("in")
        is_early = self._waited(task.path, staging) < _SECONDS_FOR_A_RANK_TO_START
        raise AwaitingRanksError(
            f"has this node's part stored, and waits for {_named(missing)}",
            is_promising=is_early or missing <= staging.ranks("started"),
        )

    def _await_the_series(self, task: Task) -> None:
        """One at a time, or ranks of different speeds would never finish the same one."""
        for other in Staging.all(self._stored):
            path = other.subject.path
            is_open = 0 in other.notes and not other.ranks("declined")
            if is_open and path != task.path and series_of(path) == task.series:
                missing = _named(self._everyone - other.ranks("in"))
                raise AwaitingRanksError(f"comes after {path}, which waits for {missing}")

    def _answers(self, staging: Staging) -> Iterator[Change]:
        announcement, own = staging.notes.get(0), staging.answer(self.rank)
        if not announcement or (own and own.state != "started"):
            return
        path, is_here = announcement.path, self._capturer.root.may_exist(announcement.path)
        if self._has_moved_on(announcement) and not (is_here and own):
            if not is_here or self._waited(path, staging) >= DOUBT_SECONDS:
                yield staging.say(self.rank, replace(announcement, state="declined"))
        elif not is_here and announcement.step is None:
            # Rank 0 often writes the final model alone.
            is_over = self._capturer.completeness.waives_doubts
            if self.rank == 0:
                yield staging.discard(self.rank)
            elif is_over or self._waited(path, staging) >= DOUBT_SECONDS:
                yield staging.say(self.rank, replace(announcement, state="in"))

    def _assemblies(self, staging: Staging) -> Iterator[Change]:
        subject = staging.subject
        if staging.ranks("in") >= self._everyone:
            yield staging.assemble(self.rank)
        elif self.rank == 0 and not self._capturer.root.may_exist(subject.path):
            beside = self._stored.children(parent_of(subject.path))
            if staging.ranks("declined") or self._has_a_successor(subject, beside):
                yield staging.discard(self.rank)

    def _has_moved_on(self, note: Note) -> bool:
        try:
            return self._has_a_successor(
                note, self._capturer.root.list(parent_of(note.path)).entries
            )
        except VanishedError:
            return False

    def _has_a_successor(self, note: Note, beside: Mapping[str, object]) -> bool:
        return note.step is not None and any(
            series_of(path) == series_of(note.path)
            and (self._capturer.kinds.step(note.kind, path) or 0) > note.step
            for path in (join(parent_of(note.path), name) for name in beside)
        )

    def _waited(self, path: str, staging: Staging) -> float:
        """Seconds since the ranks last said anything new about a checkpoint."""
        return self._capturer.readiness.since(f"{path}/ranks/", frozenset(staging.notes.items()))


def _newest(stamps: Mapping[str, Stamp]) -> int:
    return max((s.mtime_ns for s in stamps.values() if not stat.S_ISDIR(s.mode)), default=0)


def _named(ranks: set[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"
