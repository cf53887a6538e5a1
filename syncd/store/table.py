"""A snapshot's sorted table: pages in packs, overridden by the recent rows in its manifest.

Most commits only add to the recent rows, so they write no page, and a rebase reads one object.
When those rows grow too many, a commit folds them into the pages that they belong to.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from heapq import merge

from syncd.config.units import KIB
from syncd.store.entries import Extent
from syncd.store.packs import PackSeries
from syncd.store.pages import Page, Pages

Rows = dict[bytes, bytes | None]

_PAGE_SIZE = 32 * KIB
_MOST_PACKS = 16  # that the pages may be spread over, since a cold start reads from each


class Table:
    def __init__(self, pages: Pages, index: Extent | None, recent: Rows) -> None:
        self.pages = pages
        self.index = index
        self.recent = recent
        self._recent_keys = sorted(recent)
        self._directory: Page[Extent] | None = None if index else Page([], [])
        self._last_read: tuple[int, Page[bytes]] = -1, Page([], [])

    def copy(self) -> "Table":
        return Table(self.pages, self.index, dict(self.recent))

    def get(self, key: bytes) -> bytes | None:
        return self.recent[key] if key in self.recent else self._get_from_pages(key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The rows whose keys start with a prefix, in order. Do not `set` meanwhile."""
        keys = self._recent_keys
        recent = ((key, self.recent[key]) for key in keys[_range(keys, prefix)])
        paged = (row for row in self._scan_pages(prefix) if row[0] not in self.recent)
        return ((key, value) for key, value in merge(recent, paged) if value is not None)

    def set(self, key: bytes, value: bytes | None) -> None:
        """Change a row, or remove it with None. Only for a copy that no one else sees."""
        if value is None and self._get_from_pages(key) is None:
            if key in self.recent:
                del self.recent[key], self._recent_keys[bisect_left(self._recent_keys, key)]
            return
        if key not in self.recent:
            insort(self._recent_keys, key)
        self.recent[key] = value

    def directory(self) -> Page[Extent]:
        """The first key and the place of each page."""
        if self._directory is None:
            assert self.index
            self._directory = self.pages.index(self.index)
        return self._directory

    def page(self, position: int) -> Page[bytes]:
        return self.pages.page(self.directory().values, position)

    def extents(self) -> list[Extent]:
        """Where the table itself is kept."""
        return [self.index, *self.directory().values] if self.index else []

    def _get_from_pages(self, key: bytes) -> bytes | None:
        position = bisect_right(self.directory().keys, key) - 1
        if position < 0:
            return None
        at, page = self._last_read  # lookups come in runs, and the shared cache takes a lock
        if at != position:
            self._last_read = _, page = position, self.page(position)
        row = bisect_left(page.keys, key)
        return page.values[row] if row < len(page.keys) and page.keys[row] == key else None

    def _scan_pages(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        inside = _range(self.directory().keys, prefix)
        for position in range(max(inside.start - 1, 0), inside.stop):
            page = self.page(position)
            rows = _range(page.keys, prefix)
            yield from zip(page.keys[rows], page.values[rows], strict=True)


@dataclass(frozen=True, slots=True)
class Fold:
    """Pages that have absorbed some recent rows. They stay useful when a commit is rebased."""

    old_index: Extent | None
    new_index: Extent
    absorbed: Rows

    def applied_to(self, table: Table) -> Table:
        """The same rows over the new pages. The table must have `old_index`."""
        recent = {key: table.get(key) for key in (*self.absorbed, *table.recent)}
        for key, value in self.absorbed.items():
            if recent[key] == value:
                del recent[key]
        return Table(table.pages, self.new_index, recent)


def fold(table: Table) -> Fold:
    """Write the pages that the recent rows change, and a new index."""
    old = table.directory()
    changes: dict[int, Rows] = defaultdict(dict)
    for key, value in table.recent.items():
        changes[max(bisect_right(old.keys, key) - 1, 0)][key] = value
    spread = Counter(place.pack for at, place in enumerate(old.values) if at not in changes)
    staying = {*spread} if len(spread) < _MOST_PACKS else dict(spread.most_common(_MOST_PACKS // 2))

    series = PackSeries(table.pages.backend, table.pages.limits.chunk_size)
    index: Page[Extent] = Page([], [])
    rows: Rows = {}  # of a run of changed pages, so that small ones merge

    def write_rows() -> None:
        for page in _paginate(rows):
            index.keys.append(page.keys[0])
            index.values.append(table.pages.write(page, series))
        rows.clear()

    for position, place in enumerate(old.values):
        if position in changes or place.pack not in staying:
            page = table.page(position)
            rows.update(zip(page.keys, page.values, strict=True))
            rows.update(changes.pop(position, {}))
            table.pages.demote(place)
        else:
            write_rows()
            index.keys.append(old.keys[position])
            index.values.append(place)
    rows.update(changes.get(0, {}))  # left only when there was no page yet
    write_rows()
    new_index = table.pages.write(index, series)
    series.flush()
    return Fold(table.index, new_index, dict(table.recent))


def _paginate(rows: Mapping[bytes, bytes | None]) -> Iterator[Page[bytes]]:
    """Pages of about equal size, so that a split leaves no tiny one."""
    present = sorted((key, value) for key, value in rows.items() if value is not None)
    total = sum(len(key) + len(value) for key, value in present)
    target = total / (total // _PAGE_SIZE + 1)
    page: Page[bytes] = Page([], [])
    size = 0
    for key, value in present:
        page.keys.append(key)
        page.values.append(value)
        size += len(key) + len(value)
        if size >= target:
            yield page
            page, size = Page([], []), 0
    if page.keys:
        yield page


def _range(keys: list[bytes], prefix: bytes) -> slice:
    end = bisect_right(keys, prefix, key=lambda key: key[: len(prefix)])
    return slice(bisect_left(keys, prefix), end)
