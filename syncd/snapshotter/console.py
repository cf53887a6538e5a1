"""Brings the transcripts of `syncd run` from the state directory into each commit."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from syncd.console.transcript import Transcript, Transcripts, home_in_store, surplus
from syncd.snapshotter.stored import Stored
from syncd.store import Change, Content, File, Writer


class ConsoleUploads:
    """For the loop's thread. The files only grow, so their sizes tell what the store lacks."""

    def __init__(self, transcripts: Transcripts, writer: Writer, trial: str) -> None:
        self._transcripts, self._writer, self._trial = transcripts, writer, trial
        self._is_ours = transcripts.is_of(writer.experiment.id, trial)
        self._sizes: dict[Transcript, dict[str, int]] = {}

    def look(self) -> bool:
        """Tells whether they have grown since the last look."""
        before, found = self._sizes, self._transcripts.all() if self._is_ours else ()
        self._sizes = {transcript: self._transcripts.sizes(transcript) for transcript in found}
        return self._sizes != before

    def changes(self, stored: Stored) -> Iterator[Change]:
        """Uploads what the last look saw and the store lacks."""
        for transcript, sizes in self._sizes.items():
            home = f"{home_in_store(self._trial)}/{transcript.name}"
            old = {n: e for n, e in stored.snapshot.list(home).items() if isinstance(e, File)}
            beyond_the_cap, put = surplus({*old, *sizes}), {}
            for name in sorted(sizes.keys() - beyond_the_cap):
                entry = old.get(name)
                previous = entry.content if entry else Content()
                is_lost = entry and stored.has_lost({name: entry})
                if sizes[name] > previous.size or (is_lost and sizes[name] == previous.size):
                    path = self._transcripts.directory(transcript) / name
                    if content := self._upload(path, sizes[name], previous):
                        put[f"{home}/{name}"] = File(0o600, time.time_ns(), content)
            if put:
                delete = [f"{home}/{name}" for name in beyond_the_cap if name in old]
                yield Change(self._trial, put, delete, restored=True)

    def _upload(self, path: os.PathLike[str], size: int, previous: Content) -> Content | None:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None  # the scribe has just removed it
        try:
            return self._writer.upload(_Start(descriptor, size), previous=previous, append=True)
        finally:
            os.close(descriptor)


@dataclass(frozen=True, slots=True)
class _Start:
    descriptor: int
    size: int

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)
