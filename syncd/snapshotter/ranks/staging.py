"""Where the parts of a checkpoint wait in the store, and the changes that move them."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

from syncd.base.paths import join
from syncd.snapshotter.stored import Stored
from syncd.store import PARTS, Change, Checkpoint, Directory, Entry, Link


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """What one rank says about one checkpoint. That of rank 0 is the announcement."""

    path: str
    trial: str
    kind: str
    step: int | None
    state: Literal["started", "in", "declined"]

    token: str
    """The announcement's. Empty if the rank had to end before it saw one."""

    time_ns: int

    newest_ns: int
    """The latest mtime in the part."""

    has_marker: bool = False


# How far apart the parts of one save may be written, when no token ties them together.
_ONE_SAVE_NS = 600 * 10**9


@dataclass(frozen=True)
class Staging:
    stored: Stored
    home: str
    notes: Mapping[int, Note]

    @classmethod
    def of(cls, path: str, stored: Stored) -> "Staging":
        return cls._at(f"{_digest(stored.prefix)}-{_digest(path)}", stored)

    @classmethod
    def all(cls, stored: Stored) -> Iterator["Staging"]:
        for name in stored.snapshot.list(PARTS):
            if name.startswith(_digest(stored.prefix)) and (staging := cls._at(name, stored)).notes:
                yield staging

    @classmethod
    def _at(cls, name: str, stored: Stored) -> "Staging":
        notes = {
            int(rank): msgspec.convert(json.loads(entry.target), Note)
            for rank, entry in stored.snapshot.list(f"{PARTS}/{name}").items()
            if isinstance(entry, Link)
        }
        return cls(stored, f"{PARTS}/{name}", notes)

    @property
    def subject(self) -> Note:
        return self.notes[min(self.notes)]

    def answer(self, rank: int) -> Note | None:
        """The rank's note, unless it is about another save than the announced one."""
        announcement, note = self.notes.get(0), self.notes.get(rank)
        if not announcement or not note or note.token == announcement.token:
            return note
        is_close = abs(note.newest_ns - announcement.newest_ns) <= _ONE_SAVE_NS
        return note if not note.token and is_close else None

    def ranks(self, state: str) -> set[int]:
        return {r for r in self.notes if (note := self.answer(r)) and note.state == state}

    def say(self, rank: int, note: Note, part: Mapping[str, Entry] | None = None) -> Change:
        """Record a note, and with it the rank's part, by path under the root."""
        put: dict[str, Entry] = {
            self._files(rank) + path.removeprefix(note.path): entry
            for path, entry in (part or {}).items()
        }
        put[f"{self.home}/{rank}"] = Link(json.dumps(msgspec.to_builtins(note)), note.time_ns)
        delete = [self._files(rank)]
        if rank == 0 and 0 in self.notes and self.notes[0].token != note.token:
            delete = [self.home]  # the other parts were of an earlier save
        return Change(self.stored.name(note.trial), put, delete, restored=True, rank=rank)

    def assemble(self, rank: int) -> Change:
        """Put the parts together. Of a file that several ranks have, the lowest rank's counts."""
        snapshot, announcement = self.stored.snapshot, self.notes[0]
        target = self.stored.name(announcement.path)
        before = {path: entry.version for path, entry in snapshot.subtree(target)}
        put: dict[str, Entry] = {}
        for other in sorted(self.notes):
            for staged, entry in snapshot.subtree(self._files(other)):
                path = target + staged.removeprefix(self._files(other))
                # A restore gives each node all shards, and it saves over its own alone.
                if path not in put or put[path].version == before.get(path):
                    put[path] = entry
        top = put[target]
        newest = max(note.newest_ns for note in self.notes.values())
        put[target] = Directory(top.mode if isinstance(top, Directory) else 0o755, newest)
        return Change(
            self.stored.name(announcement.trial),
            put,
            delete=[target, self.home],
            expects=self._versions(),
            checkpoints={target: Checkpoint(announcement.kind, announcement.step)},
            restored=True,
            rank=rank,
        )

    def discard(self, rank: int) -> Change:
        trial = self.stored.name(self.subject.trial)
        return Change(trial, delete=[self.home], expects=self._versions(), restored=True, rank=rank)

    def _versions(self) -> dict[str, str | None]:
        entries = self.stored.snapshot.list(self.home).items()
        return {
            join(self.home, n): entry.version for n, entry in entries if isinstance(entry, Link)
        }

    def _files(self, rank: int) -> str:
        return f"{self.home}/{rank}.part"


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=8).hexdigest()
