"""Whether a log still begins with its stored version, at a cost that does not grow with it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from syncd.base.priority import Background
from syncd.capture.open_file import OpenFile
from syncd.capture.trial import Stamp
from syncd.store import Content

_CHECKED_WHOLE = 32 << 20
_END_BYTES = 1 << 20


class _Visit(NamedTuple):
    stamp: Stamp

    position: int
    """The extent at which the next look at the middle begins."""


Visits = dict[str, _Visit]
"""The last look at each long log, by path."""


class LogCheck:
    """One look at one log. `is_thorough` has all of it read.

    Of a long log that has grown since the last look, both ends and the next stretch of the middle
    are read. Truncating, rotating and rewriting show at the ends. An edit in the middle that moves
    no byte shows when its turn comes, or in the first pass that finds the log at rest.
    """

    def __init__(
        self, stored: Content, visits: Visits, background: Background, *, is_thorough: bool
    ) -> None:
        self.is_partial = False
        self._stored = stored
        self._visits = visits
        self._background = background
        self._is_thorough = is_thorough

    def extends_stored(self, file: OpenFile) -> bool:
        last, now = self._visits.pop(file.path, None), file.stamp
        sizes = [extent.size for extent in self._stored.extents]
        if sum(sizes) <= _CHECKED_WHOLE:
            return self._matches(self._stored, file, range(len(sizes)))
        chosen, position = set(range(len(sizes))), 0
        has_grown = last and last.stamp.inode == now.inode and last.stamp.size < now.size
        if last and has_grown and not self._is_thorough:
            middle = _first(range(last.position, len(sizes)), sizes, _CHECKED_WHOLE)
            chosen = {*_ends(sizes), *middle}
            position = (middle[-1] + 1) % len(sizes) if middle else 0
        if not self._matches(self._stored, file, chosen):
            return False
        self.is_partial = len(chosen) < len(sizes)
        self._visits[file.path] = _Visit(now, position)
        return True

    def only_grew(self, file: OpenFile, uploaded: Content) -> bool:
        """Two reads that agree show that the log was not rewritten while it was uploaded."""
        chosen: Iterable[int] = range(len(uploaded.extents))
        if self.is_partial:
            old = set(self._stored.extents)
            fresh = (n for n, extent in enumerate(uploaded.extents) if extent not in old)
            chosen = [*_ends([extent.size for extent in uploaded.extents]), *fresh]
        return self._matches(uploaded, file, chosen)

    def _matches(self, content: Content, file: OpenFile, extents: Iterable[int]) -> bool:
        return self._background.run(content.size, partial(content.is_prefix_of, file, {*extents}))


def _ends(sizes: Sequence[int]) -> list[int]:
    return [0, *_first(reversed(range(len(sizes))), sizes, _END_BYTES)]


def _first(numbers: Iterable[int], sizes: Sequence[int], wanted: int) -> list[int]:
    """As many of these extents as it takes to have that many bytes."""
    taken = []
    for number in numbers:
        taken.append(number)
        if (wanted := wanted - sizes[number]) <= 0:
            break
    return taken
