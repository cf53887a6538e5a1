"""The text that a run shows as its console: the command's output, or the trial's own logs."""

import contextlib
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from syncd.capture.logs import LogFormat, log_format
from syncd.capture.trial import Trial
from syncd.config.units import format_size
from syncd.console.masking import Masker
from syncd.console.screen import Screen
from syncd.console.transcript import Transcript, Transcripts, segments
from syncd.metrics.identity import digest
from syncd.metrics.protocol import Printed
from syncd.metrics.readers import names

_HEAD, _TAIL = 64 * 1024, 448 * 1024
_MOST_LOGS = 8
_FIRST_LINE = 256


class Console(NamedTuple):
    name: str
    size: int

    read: Callable[[int, int], bytes]
    """From an offset, up to a number of bytes."""

    def since(self, start: int) -> Printed | None:
        """Its whole lines from there on, less the middle of a long stretch."""
        if self.size - start <= _HEAD + _TAIL:
            data = _whole_lines(self.read(start, self.size - start))
            return Printed(self.name, _clean(data), start + len(data)) if data else None
        head = _whole_lines(self.read(start, _HEAD))
        torn, newline, rest = self.read(self.size - _TAIL, _TAIL).partition(b"\n")
        resumes, tail = self.size - _TAIL + len(torn + newline), _whole_lines(rest)
        gap = f"[syncd: {format_size(resumes - start - len(head))} left out; see `syncd logs`]\n"
        return Printed(self.name, _clean(head) + gap + _clean(tail), resumes + len(tail))


def of_the_command(transcripts: Transcripts, since: float) -> list[Console]:
    """Those of the attempts that began at that time or later."""
    consoles = []
    for transcript in transcripts.all():
        sizes = transcripts.sizes(transcript)
        ends = [start + sizes[name] for start, name in segments(sizes).items()]
        if ends and transcript.started_ms >= int(since * 1000):
            name = f"attempt-{transcript.attempt}.{transcript.started_ms // 1000}"
            consoles.append(Console(name, ends[-1], partial(_read_on, transcripts, transcript)))
    return consoles


def console_logs(trial: Trial) -> list[str]:
    """The paths of the newest few, oldest first."""
    paths = [
        path
        for path in trial.files
        if log_format(names.file_name(path)) is LogFormat.CONSOLE
        and not (names.is_tracker_copy(path) or names.is_in_checkpoint(path))
    ]
    return sorted(paths, key=lambda path: (trial.files[path].mtime_ns, path))[-_MOST_LOGS:]


def of_a_log(directory: Path, path: str) -> Console | None:
    """A log that is written anew with another first line is another console."""
    read = partial(_read_file, directory / path)
    with contextlib.suppress(OSError):
        first, newline, _ = read(0, _FIRST_LINE).partition(b"\n")
        if newline or len(first) == _FIRST_LINE:
            name = f"{path.removesuffix('.log')}.{digest(first.hex())[:6]}"
            return Console(name, (directory / path).stat().st_size, read)
    return None


def _read_on(transcripts: Transcripts, transcript: Transcript, start: int, length: int) -> bytes:
    """A gap reads as a line that says so and is as long, which keeps the offsets true."""
    text = b""
    while len(text) < length:
        offset, data = transcripts.read(transcript, start + len(text))
        if not data:
            break
        if gap := min(offset - start, length) - len(text):
            text += b"[syncd: lines left out]".ljust(gap, b"\0")[: gap - 1] + b"\n"
        text += data
    return text[:length]


def _read_file(path: Path, start: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        return os.pread(descriptor, length, start)
    finally:
        os.close(descriptor)


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


def _clean(data: bytes) -> str:
    screen, text = Screen(), data.replace(b"\0", b"").decode("utf-8-sig", "replace")
    return _masker().mask("".join(f"{line}\n" for line in screen.feed(text) + screen.finish()))


@cache
def _masker() -> Masker:
    return Masker(os.environ)
