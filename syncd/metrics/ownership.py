"""One sender a run: who may write, and when.

A sender writes only within a lease of seeing its own claim on the run. So whoever replaces
a claim need only wait that long, plus the time that writes stay in flight, to be alone.
"""

import time

from syncd.metrics.cursor import RunCursor
from syncd.metrics.protocol import Claim


class Ownership:
    def __init__(self, node: str, cursor: RunCursor, abandoned_after: float) -> None:
        self._node = node
        self._abandoned_after = abandoned_after
        self._cursor = cursor
        self._stuck: tuple[int, float] | None = None

    def holds(self, shown: Claim | None) -> bool:
        return shown is not None and shown.sender == self._node

    def is_displaced(self, shown: Claim | None) -> bool:
        """A node that never held the run is not displaced: it is the successor."""
        ours = self._cursor.saved.claim
        return bool(shown and ours and shown > ours and not self.holds(shown))

    def next_claim(self, shown: Claim | None, source: str) -> Claim:
        ours = self._cursor.saved.claim
        if ours and (shown is None or shown < ours):
            # A displaced sender overwrote our claim before it noticed.
            return Claim(ours.epoch, self._node, source)
        epoch = shown.epoch if shown else 0
        return Claim(epoch if self.holds(shown) else epoch + 1, self._node, source)

    def start_waiting_anew(self) -> None:
        """Whatever kept this node from the server may have kept the successor from it too."""
        self._stuck = None

    def may_return_in(self, length: int, slack: float) -> float | None:
        """The seconds until a displaced node may take the run back. None if it may not.

        It may if the trial has moved back here: its logs go on from the successor's newest row,
        and the successor does not send what follows. Merely restarting gives a node neither.
        `slack` is how long a successor that is alive can take to get a row to the server.
        """
        cursor = self._cursor.saved
        if not (
            self._cursor.pending
            and cursor.length > cursor.reach
            and self._cursor.is_continued_here()
        ):
            self._stuck = None
            return None
        length = max(length, cursor.length)
        if self._stuck is None or self._stuck[0] != length:
            self._stuck = (length, time.monotonic())
        return max(0.0, self._stuck[1] + self._abandoned_after + slack - time.monotonic())
