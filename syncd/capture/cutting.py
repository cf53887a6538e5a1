"""Decides how much of a log to take. Only a log in flight is cut, or one that ends in a stump."""

from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from syncd.base.paths import name_of
from syncd.capture import logs
from syncd.capture.logs import LogFormat
from syncd.capture.open_file import OpenFile
from syncd.capture.readiness import Cause, NotReadyError, Settling, Stopwatch

FindEnd = Callable[[str, BinaryIO, int], int | None]
"""Asks a plugin's reader where the whole records of a path end, of which so many bytes are known.

None if no plugin reads it.
"""

# A rewritten log that is written on without pause never settles. By then the rewrite is over.
_REWRITE_SETTLE_TIMES = 5


class Cut(NamedTuple):
    size: int
    may_gain_its_tail: bool = False
    unsettled_tail: float | None = None
    is_trimmed: bool = False


class Cutter:
    def __init__(self, settling: Settling, find_end: FindEnd) -> None:
        self._settling = settling
        self._find_end = find_end
        self._rewrites = Stopwatch()

    def is_made_of_records(self, file: OpenFile) -> bool:
        with file.descriptor() as descriptor:
            form = logs.log_format(name_of(file.path))
            return form is None or not logs.belies_its_name(descriptor, form)

    def cut(self, file: OpenFile, stored_size: int, *, extends_stored: bool) -> Cut:
        path, size, settling = file.path, file.stamp.size, self._settling
        with file.descriptor() as descriptor:
            has_writer = settling.writers.has_writer(path, descriptor, file.device)
            settles_in = settling.left(path, [file.stamp])
            start = stored_size if extends_stored else 0
            cut = self._cut(path, descriptor, start, size, has_writer, settles_in)
        if extends_stored or not stored_size:
            return cut
        is_in_flight = settles_in and (has_writer is not False or cut.size < size or not size)
        if is_in_flight and self._rewrites.since(path) < _REWRITE_SETTLE_TIMES * settling.seconds:
            raise NotReadyError("is being rewritten", ready_in=settles_in, cause=Cause.REWRITTEN)
        if not cut.size and (size or path.endswith(".json")):
            raise NotReadyError("was rewritten and has no whole record")
        return cut

    def forget(self, path: str) -> None:
        self._rewrites.forget(path)

    def _cut(
        self,
        path: str,
        descriptor: int,
        start: int,
        size: int,
        has_writer: bool | None,
        settles_in: float,
    ) -> Cut:
        form = logs.log_format(name_of(path))
        is_closed = has_writer is False or (has_writer is None and not settles_in)
        torn_at = (
            logs.start_of_a_stump(descriptor, form, start, size) if form and is_closed else None
        )
        if (
            is_closed
            and torn_at is None
            and (not settles_in or _needs_no_rest(descriptor, form, size))
        ):
            return Cut(size)
        end = self._end_of_records(path, descriptor, form, start, size)
        if size and not end and path.endswith(".json"):
            # It may be no log, but one document that is replaced sooner than it settles.
            if not is_closed or torn_at is not None:
                raise NotReadyError("has no whole record")
            return Cut(size)
        if torn_at is not None and not settles_in:
            return Cut(torn_at, is_trimmed=True)
        has_a_tail = end < size
        return Cut(end, has_a_tail, settles_in if has_a_tail and not has_writer else None)

    def _end_of_records(
        self, path: str, descriptor: int, form: LogFormat | None, start: int, size: int
    ) -> int:
        if form is None:
            with open(descriptor, "rb", closefd=False) as file:
                if (end := self._find_end(path, file, start)) is not None:
                    return end
        return logs.end_of_records(descriptor, form or LogFormat.CONSOLE, start, size)


def _needs_no_rest(descriptor: int, form: LogFormat | None, size: int) -> bool:
    """A writer that opens its log for each write may be in the middle of a row, as in 1,0.2."""
    return form not in {LogFormat.TABLE, None} or logs.ends_a_line(descriptor, size)
