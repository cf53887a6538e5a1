"""The consoles that a store holds: those of `syncd run`, or else a trial's own console logs."""

import codecs
import os
from collections.abc import Iterator
from typing import NamedTuple

from syncd.base.paths import ancestors, is_under, name_of
from syncd.capture.logs import LogFormat, log_format
from syncd.config.units import MIB, format_size
from syncd.console.masking import Masker
from syncd.console.screen import Screen
from syncd.console.transcript import Transcript, home_in_store, segments
from syncd.store import File, Snapshot


class Console(NamedTuple):
    title: str

    parts: dict[int, tuple[str, int]]
    """The path and size of each file, by its offset in the text."""

    transcript: Transcript | None = None


def consoles_in(snapshot: Snapshot, top: str = "") -> list[Console]:
    """Those of the trials at and below `top`. Each trial's are oldest first."""
    trials = snapshot.trials()
    found, recorded = [], set()
    for trial in sorted(name for name in trials if is_under(name, top)):
        for transcript in Transcript.among(snapshot.list(home_in_store(trial))):
            home = f"{home_in_store(trial)}/{transcript.name}"
            sizes = {n: e.size for n, e in snapshot.list(home).items() if isinstance(e, File)}
            parts = {at: (f"{home}/{name}", sizes[name]) for at, name in segments(sizes).items()}
            title = f"{trial}{': ' * bool(trial)}attempt {transcript.attempt}"
            title += f", rank {transcript.rank}" if transcript.rank else ""
            if parts:
                found.append(Console(title, parts, transcript))
                recorded.add(trial)
    if top in recorded:
        return found
    passed_over = recorded.union(*(record.checkpoints for record in trials.values()))
    return found + [
        Console(path, {0: (path, entry.size)})
        for path, entry in snapshot.subtree(top)
        if isinstance(entry, File)
        and log_format(name_of(path)) is LogFormat.CONSOLE
        and passed_over.isdisjoint(ancestors(path))
    ]


class ConsoleReader:
    """Reads on in one console, from snapshot to snapshot. Its lines are safe to print."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._screen = Screen()
        self._masker = Masker(os.environ)

    def read(self, snapshot: Snapshot, console: Console, *, is_last: bool) -> Iterator[str]:
        """The lines that are new. Only the last read gives those that may yet change."""
        if self._offset > max(start + size for start, (_, size) in console.parts.items()):
            yield from self._finish()
            yield "[syncd: the log begins anew]"
            self._offset = 0
        for start, (path, size) in console.parts.items():
            if start > self._offset:
                yield from self._finish()
                yield f"[syncd: {format_size(start - self._offset)} left out]"
                self._offset = start
            if start + size > self._offset:
                with snapshot.open(path) as file:
                    file.seek(self._offset - start)
                    while data := file.read(MIB):
                        self._offset += len(data)
                        yield from self._masked(self._screen.feed(self._decoder.decode(data)))
        if is_last:
            yield from self._finish()

    def _finish(self) -> list[str]:
        return self._masked(self._screen.finish())

    def _masked(self, lines: list[str]) -> list[str]:
        return self._masker.mask("\n".join(lines)).split("\n") if lines else []
