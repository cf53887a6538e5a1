"""The console of one attempt on one rank: a directory, alike in the state and in the store.

Its text is UTF-8 in whole lines, cut into segments that are named by their offset in it. Only the
newest segment grows. The first one and the newest few are kept, so the text may have a gap.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from syncd.base.paths import PARTS, join

SEGMENT_BYTES = 1 << 20
SEGMENTS = 10

ROWS = "rows.jsonl"
"""What `--parse` has found. It is a log like any other, so it has no cap."""

_ATTEMPTS_ON_A_NODE = 10
_LAST_BYTES = 16 << 10
_NAME = re.compile(r"attempt-([0-9]{1,9})\.rank-([0-9]{1,9})\.([0-9]{1,15})")
_SEGMENT = re.compile(r"([0-9]{15})\.log")
_OWNER = "owner"


class Transcript(NamedTuple):
    """They sort oldest first."""

    attempt: int
    rank: int

    started_ms: int
    """Attempts share a number if no store has counted them."""

    @property
    def name(self) -> str:
        return f"attempt-{self.attempt}.rank-{self.rank}.{self.started_ms}"

    @classmethod
    def among(cls, names: Iterable[str]) -> list[Self]:
        return sorted(cls(*map(int, n.groups())) for n in map(_NAME.fullmatch, names) if n)


def home_in_store(trial: str) -> str:
    """Under the one name that no restore gives back, whichever release makes it."""
    return join(f"{PARTS}/console", trial)


def segments(names: Iterable[str]) -> dict[int, str]:
    """The names of segments by their offsets, in order."""
    return {int(found[1]): found[0] for found in map(_SEGMENT.fullmatch, sorted(names)) if found}


def surplus(names: Iterable[str]) -> list[str]:
    """The segments that are beyond the cap."""
    return [*segments(names).values()][1 : 1 - SEGMENTS]


class Transcripts:
    """Those in a state directory. Any process may read them while a scribe writes."""

    def __init__(self, state_dir: Path) -> None:
        self.home = state_dir / "console"

    def all(self) -> list[Transcript]:
        return Transcript.among(_names(self.home))

    def directory(self, transcript: Transcript) -> Path:
        return self.home / transcript.name

    def sizes(self, transcript: Transcript) -> dict[str, int]:
        """Of its files, by name."""
        sizes, directory = {}, self.directory(transcript)
        for name in _names(directory):
            with contextlib.suppress(OSError):  # it was beyond the cap
                sizes[name] = (directory / name).stat().st_size
        return sizes

    def read(self, transcript: Transcript, offset: int = 0) -> tuple[int, bytes]:
        """Up to a segment of whole lines from `offset` on, and their own offset.

        That is greater than `offset` after a gap. There are no lines once all has been read.
        """
        sizes = self.sizes(transcript)
        for start, name in segments(sizes).items():
            if start + sizes[name] > offset:
                with (
                    contextlib.suppress(OSError),
                    open(self.directory(transcript) / name, "rb") as file,
                ):
                    file.seek(max(0, offset - start))
                    if data := b"".join(file.read().rpartition(b"\n")[:2]):
                        return max(start, offset), data
        return offset, b""

    def last_lines(self, transcript: Transcript, count: int) -> list[str]:
        sizes = self.sizes(transcript)
        end = max((start + sizes[name] for start, name in segments(sizes).items()), default=0)
        text, offset = b"", max(0, end - _LAST_BYTES)
        while (found := self.read(transcript, offset))[1]:
            text, offset = text + found[1], found[0] + len(found[1])
        return text.decode(errors="replace").splitlines()[-count:]

    def is_of(self, experiment_id: str, trial: str) -> bool:
        with contextlib.suppress(OSError):
            return (self.home / _OWNER).read_bytes() == os.fsencode(f"{experiment_id}/{trial}")
        return False

    def dedicate(self, experiment_id: str, trial: str) -> None:
        """A root may be used again for another job, which must not inherit this one's console."""
        if not self.is_of(experiment_id, trial):
            shutil.rmtree(self.home, ignore_errors=True)
            self.home.mkdir(mode=0o700, exist_ok=True)
            (self.home / _OWNER).write_bytes(os.fsencode(f"{experiment_id}/{trial}"))

    def begin(self, attempt: int, rank: int) -> Transcript:
        for old in sorted(self.all(), key=lambda old: old.started_ms)[: 1 - _ATTEMPTS_ON_A_NODE]:
            for name in segments(self.sizes(old)).values():
                (self.directory(old) / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it has rows
                self.directory(old).rmdir()
        transcript = Transcript(attempt, rank, time.time_ns() // 10**6)
        self.directory(transcript).mkdir(parents=True)
        return transcript


class TextWriter:
    """Appends to a transcript's text. An `OSError` leaves a gap, and nothing worse."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._start = self._end = 0
        for start, name in segments(_names(directory)).items():  # of a scribe that was killed
            self._start = self._end = start + (directory / name).stat().st_size

    def write(self, lines: bytes) -> None:
        while lines:
            room = SEGMENT_BYTES - (self._end - self._start)
            if not (size := lines.rfind(b"\n", 0, room) + 1):
                self._start = self._end
                continue
            try:
                self._append(lines[:size])
            except OSError:
                self._start = self._end = self._end + len(lines)
                raise
            self._end, lines = self._end + size, lines[size:]

    def _append(self, lines: bytes) -> None:
        path, is_new = self._directory / f"{self._start:015}.log", self._start == self._end
        for name in surplus({*_names(self._directory), path.name}) if is_new else ():
            (self._directory / name).unlink()
        try:
            with open(path, "ab") as file:
                file.write(lines)
        except OSError:
            if is_new:  # or empty segments would take the places of full ones
                path.unlink(missing_ok=True)
            raise


def _names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []
