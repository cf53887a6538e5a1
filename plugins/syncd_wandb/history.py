"""Which rows a W&B run has. Its history can lag or leave rows out, so its counts have a say."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from syncd.metrics import Receipt, Row

# W&B makes no chart of a key that starts with an underscore.
ROW, ATTEMPT = "_syncd_row", "_syncd_attempt"

_POSITIONS_PER_PAGE = 10_000
_HOLES_PER_PAGE = 8
_POSITIONS_PER_QUERY = 1000
_CONTESTED_SECONDS = 120


class History:
    def __init__(self, spend: Callable[[int], None]) -> None:
        self.length = 0
        """The position after the summary's row, which may itself still be on its way."""

        self._spend = spend
        self._contested_until = 0.0
        self._run: Any = None
        self._lines = 0
        self._gaps = 0  # positions that have no line, less lines that share a position
        self._sent: dict[int, Receipt] = {}

    @property
    def stored(self) -> int:
        """The position up to which the server counts a line for each row."""
        return min(self.length, self._lines + self._gaps)

    @property
    def is_counted(self) -> bool:
        """Whether the counts alone show that all our rows up to the summary's have arrived."""
        return self._is_uncontested() and self._counts_vouch(min(self._sent))

    def see(self, run: Any) -> None:
        self._run = run
        self.length = int(run.summary_metrics.get("_step", -1)) + 1
        self._lines = int(run.historyLineCount or 0)

    def take_over(self) -> None:
        """The previous sender may still write for a while, and its lines count like ours."""
        self._contested_until = time.monotonic() + _CONTESTED_SECONDS

    def expect(self, row: Row) -> None:
        self._sent[row.position] = Receipt(row.id, row.position, row.attempt)

    def read_back(self, start: int) -> tuple[list[Receipt], int | None]:
        """One page, and where the next one starts."""
        self._sent = {place: receipt for place, receipt in self._sent.items() if place >= start}
        if self._is_uncontested():
            if counted := self._counted(start):
                return counted, None
            if start >= max(self.length, self._lines + self._gaps):
                return [], None  # by both counts nothing has arrived, which saves the queries
        receipts, position, is_last = self._scan(start)
        return (receipts + self._counted(position), None) if is_last else (receipts, position)

    def _is_uncontested(self) -> bool:
        return bool(self._sent) and time.monotonic() > self._contested_until

    def _counts_vouch(self, start: int) -> bool:
        """Whether the summary is of a row of ours, and each from `start` on has added a line."""
        places = range(start, self.length)
        return (
            bool(places)
            and self._lines + self._gaps == self.length
            and all(place in self._sent for place in places)
            and self._run.summary_metrics.get(ROW) == f"{self._sent[places[-1]].id:x}"
        )

    def _counted(self, start: int) -> list[Receipt]:
        places = range(start, self.length) if self._counts_vouch(start) else ()
        return [self._sent.pop(place) for place in places]

    def _scan(self, start: int) -> tuple[list[Receipt], int, bool]:
        """The rows up to a position, that position, and whether nothing follows it for now."""
        end = int((self._run.historyKeys or {}).get("lastStep", -1)) + 1
        stop = min(start + _POSITIONS_PER_PAGE, end)
        shown = self._ours(range(start, stop))
        holes = _holes(range(start, stop), shown)
        if len(holes) > _HOLES_PER_PAGE:
            holes, stop = holes[:_HOLES_PER_PAGE], holes[_HOLES_PER_PAGE].start
        missing = [place for hole in holes for place in self._fill(hole, shown)]
        if len(missing) > max(0, min(self.length, end) - self._lines):
            # The server counts lines for them. Passing over these would have them sent again.
            stop = end = missing[0]
        elif stop == end and missing[-1:] == [end - 1]:
            stop = end = holes[-1].start  # the newest row exists, so it is not readable yet
        elif stop == end == self.length:
            self._gaps = self.length - self._lines
        receipts = [receipt for place, receipt in sorted(shown.items()) if place < stop]
        return receipts, max(start, stop), stop == end

    def _fill(self, hole: range, shown: dict[int, Receipt]) -> list[int]:
        """Ask for a hole alone. Returns the positions at which there is still no row."""
        shown |= self._ours(hole)
        if all(place in shown for place in hole):
            return []
        # With a key, since a scan without one downloads the whole history.
        others = {int(row["_step"]) for row in self._rows(hole, "_timestamp")} - shown.keys()
        if others:
            shown |= self._ours(hole)  # ours may have appeared since the last question
            shown |= {place: Receipt(None, place, 0) for place in others - shown.keys()}
        return [place for place in hole if place not in shown]

    def _ours(self, places: range) -> dict[int, Receipt]:
        rows = (row for row in self._rows(places, ROW, ATTEMPT) if row.get(ROW))
        receipts = (Receipt(int(r[ROW], 16), int(r["_step"]), int(r[ATTEMPT])) for r in rows)
        return {receipt.position: receipt for receipt in receipts}

    def _rows(self, places: range, *keys: str) -> Iterable[Any]:
        if not places:
            return ()
        # The SDK first asks where the history ends and where it is kept.
        self._spend(2 + math.ceil(len(places) / _POSITIONS_PER_QUERY))
        scan = self._run.scan_history(["_step", *keys], min_step=places.start, max_step=places.stop)
        return list(scan)


def _holes(places: range, shown: dict[int, Receipt]) -> list[range]:
    edges = [places.start - 1, *sorted(place for place in shown if place in places), places.stop]
    return [range(low + 1, high) for low, high in pairwise(edges) if high > low + 1]
