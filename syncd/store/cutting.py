"""Where a file is cut into extents."""

from collections.abc import Sequence
from itertools import chain, pairwise

# A run of small extents is merged when it is this long, and this many times its largest member.
# So a byte is sent again only to land in an extent that is eight times as big.
_RUN = 16
_GROWTH = 8


def chunks(size: int, chunk_size: int) -> list[int]:
    whole, rest = divmod(size, chunk_size)
    return [chunk_size] * whole + [rest] * (rest > 0)


def extents_to_keep(sizes: Sequence[int], added: int, chunk_size: int) -> int:
    """How many of a log's extents stay when bytes are added. The others are sent again."""
    keep = len(sizes)
    total = largest = added
    for start in reversed(range(len(sizes) if added else 0)):
        if sizes[start] >= chunk_size // 2:
            break
        total += sizes[start]
        largest = max(largest, sizes[start])
        is_long_run = len(sizes) + 1 - start >= _RUN and total >= _GROWTH * largest
        # Nothing before a big extent is ever merged, so take along what is cheap to take.
        if is_long_run or (added >= chunk_size // 2 and total <= 2 * added):
            keep = start
    return keep


def around(tensors: Sequence[tuple[int, int]], size: int, chunk_size: int) -> list[int]:
    """Each tensor starts a chunk, so it has the same extents wherever it moves in the file."""
    edges = pairwise((0, *chain.from_iterable(tensors), size))
    return [piece for start, end in edges for piece in chunks(end - start, chunk_size)]
