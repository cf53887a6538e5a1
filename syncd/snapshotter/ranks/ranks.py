"""One rank's side of the protocol: when it sends its part, declines, assembles and tidies up."""

import logging
import math
import secrets
import stat
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from syncd.base.paths import join, name_of, parent_of
from syncd.capture.capturer import Capture, Capturer
from syncd.capture.checkpoints.evidence import History, files_of
from syncd.capture.checkpoints.looks import Files
from syncd.capture.checkpoints.names import pattern_of
from syncd.capture.readiness import Cause, NotReadyError, Stopwatch
from syncd.capture.root import VanishedError
from syncd.capture.trial import Stamp
from syncd.capture.view import Item
from syncd.config.settings import Settings
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.ranks.naming import rank_of
from syncd.snapshotter.ranks.staging import Note, Staging
from syncd.snapshotter.stored import Stored
from syncd.snapshotter.task import Task
from syncd.store import Change, Entry, Writer

log = logging.getLogger(__name__)


def _awaiting(reason: str, *, is_promising: bool = False) -> NotReadyError:
    """`is_promising` says that the ranks in question are at work, or may be about to be."""
    return NotReadyError(reason, cause=Cause.RANKS_AT_WORK if is_promising else Cause.RANKS)


class Ranks:
    """`announce` and `stage` run on workers, and the rest on the thread that makes passes."""

    def __init__(self, settings: Settings, capturer: Capturer, writer: Writer) -> None:
        self.rank = rank_of(writer.name)
        self._everyone = set(range(settings.nodes))
        self._timings = settings.timings
        self._silence = Stopwatch()
        self._capturer = capturer
        self._writer = writer
        self._prefix = settings.trial or ""
        self._polled = -math.inf
        self._last_parts: dict[str, Files] = {}

    def poll(self) -> None:
        if time.monotonic() - self._polled >= self._timings.rank_poll:
            self._writer.refresh()
            self._polled = time.monotonic()

    def asked_for(self) -> set[str]:
        """The announced checkpoints that this rank has not answered."""
        self.poll()
        return {
            staging.subject.path
            for staging in Staging.all(self._stored)
            if 0 in staging.notes
            and not staging.ranks("declined")
            and not staging.answer(self.rank)
        }

    def has_its_turn(self, task: Task, lineage: Lineage, *, is_ending: bool) -> bool:
        """Whether this rank should send its part now, or never. Raises if it has to wait."""
        self.poll()
        staging = Staging.of(task.path, self._stored)
        is_asked = 0 in staging.notes and not staging.answer(self.rank)
        if self._is_assembled(task.path, task.item.stamps):
            if not is_asked:
                return False
            if self._waited(task.path, staging) < self._timings.rank_silence:
                raise _awaiting("was saved again by rank 0, but not yet on this node")
        own = staging.answer(self.rank)
        if own and own.state != "started" and own.newest_ns == _newest(task.item.stamps):
            self._await_others(task, staging)
        elif self.rank == 0 and not is_ending:
            self._await_the_series(task)
        elif 0 not in staging.notes and self.rank:
            # Only rank 0 may rotate, and it has gone on to a later one.
            if any(map(self._stored.has, lineage.later(task.path))):
                return False
            if not is_ending:
                raise _awaiting("waits for rank 0 to announce it")
        return True

    def history(self, task: Task, history: History) -> History:
        """Only rank 0 has the marker, and a part can be compared only with this rank's last."""
        if not task.item.is_directory:  # a file is this rank's alone, and its siblings are not
            return History(history.own, count_members=history.count_members, has_marker=False)
        predecessor = self._last_parts.get(task.item.series, {})
        naming = None if self.rank else history.naming
        announcement = Staging.of(task.path, self._stored).notes.get(0) if self.rank else None
        return History(
            predecessor=predecessor,
            candidate=history.candidate,
            naming=naming,
            has_marker=not self.rank,
            is_marked_elsewhere=bool(announcement and announcement.has_marker),
        )

    def note_on(self, task: Task, capture: Capture) -> Note:
        staging, newest = Staging.of(task.path, self._stored), _newest(capture.stamps)
        announcement = staging.notes.get(0)
        note = Note(
            path=task.path,
            trial=task.trial,
            kind=task.item.kind,
            step=task.item.step,
            state="started",
            token=announcement.token if announcement else "",
            time_ns=time.time_ns(),
            newest_ns=newest,
            has_marker=capture.has_marker,
        )
        if self.rank == 0:
            is_same_save = announcement and announcement.newest_ns == newest
            if not is_same_save or staging.ranks("declined"):
                return replace(note, token=secrets.token_hex(8))
        elif announcement and task.item.step is None and newest > announcement.time_ns:
            # A name with no step is saved over, so this may be the next save. Rank 0 can tell.
            self.announce(replace(note, state="declined"))
            raise _awaiting("waits for rank 0 to announce it again", is_promising=True)
        return note

    def announce(self, note: Note) -> None:
        self._writer.commit([Staging.of(note.path, self._stored).say(self.rank, note)])

    def stage(self, note: Note, item: Item, capture: Capture, part: Mapping[str, Entry]) -> Change:
        self._last_parts[item.series] = files_of(Item(item.path, item.role, capture.stamps))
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
            if self.rank == 0 and task.item.step is None:
                return  # to announce it again
            raise _awaiting(f"cannot be completed: {_named(declined)} had moved on")
        missing = self._everyone - staging.ranks("in")
        is_early = self._waited(task.path, staging) < self._timings.rank_start
        raise _awaiting(
            f"has this node's part stored, and waits for {_named(missing)}",
            is_promising=is_early or missing <= staging.ranks("started"),
        )

    def _await_the_series(self, task: Task) -> None:
        """One at a time, or ranks of different speeds would never finish the same one."""
        for other in Staging.all(self._stored):
            path = other.subject.path
            is_open = 0 in other.notes and not other.ranks("declined")
            if is_open and path != task.path and _series_of(path) == _series_of(task.path):
                missing = _named(self._everyone - other.ranks("in"))
                raise _awaiting(f"comes after {path}, which waits for {missing}")

    def _answers(self, staging: Staging) -> Iterator[Change]:
        announcement, own = staging.notes.get(0), staging.answer(self.rank)
        if not announcement or (own and own.state != "started"):
            return
        path, is_here = announcement.path, self._capturer.root.may_exist(announcement.path)
        if self._has_moved_on(announcement) and not (is_here and own):
            if not is_here or self._waited(path, staging) >= self._timings.rank_silence:
                yield staging.say(self.rank, replace(announcement, state="declined"))
        elif not is_here and announcement.step is None:
            # Rank 0 often writes the final model alone.
            is_over = self._capturer.endings.is_over
            if self.rank == 0:
                yield staging.discard(self.rank)
            elif is_over or self._waited(path, staging) >= self._timings.rank_silence:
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
            _series_of(path) == _series_of(note.path)
            and (self._capturer.kinds.step(note.kind, path) or 0) > note.step
            for path in (join(parent_of(note.path), name) for name in beside)
        )

    def _waited(self, path: str, staging: Staging) -> float:
        """Seconds since the ranks last said anything new about a checkpoint."""
        return self._silence.since(path, frozenset(staging.notes.items()))


def _series_of(path: str) -> tuple[str, str]:
    return parent_of(path), pattern_of(name_of(path))


def _newest(stamps: Mapping[str, Stamp]) -> int:
    return max((s.mtime_ns for s in stamps.values() if not stat.S_ISDIR(s.mode)), default=0)


def _named(ranks: set[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"
