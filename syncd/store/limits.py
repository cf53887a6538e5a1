"""How much of the machine, and how much time, the store may use."""

from dataclasses import dataclass
from typing import Self

from syncd.config.budget import CHUNK, Budget
from syncd.config.units import KIB, MIB

LARGEST_EXTENT = 64 * MIB


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Transfers hold about `(concurrency + 4) * chunk_size` bytes, beside the table's cache."""

    chunk_size: int = CHUNK
    """Bytes in one chunk of a big file, and in a full pack of small pieces. At most 64 MiB."""

    concurrency: int = 8
    """Chunks in flight, for all uploads of a writer together, or for one restore."""

    bandwidth: int | None = None
    """Bytes a second, in both directions together."""

    cache_size: int = 32 * MIB
    """Bytes of table pages that a store keeps in memory."""

    timeout: float = 20
    """Seconds that a request may take, plus one for each `slowest_rate` bytes that it moves."""

    slowest_rate: int = 256 * KIB
    """Bytes a second. It is halved whenever a large request times out."""

    patience: float = 60
    """Seconds for which a failing request is repeated."""

    first_patience: float = 3
    """The same until the store has answered once, so that a wrong setting shows at once."""

    def __post_init__(self) -> None:
        if not 2 <= self.chunk_size <= LARGEST_EXTENT or self.concurrency < 1:
            raise ValueError("chunk_size must be 2 bytes to 64 MiB, and concurrency 1 or more")
        if self.bandwidth is not None and self.bandwidth < 1:
            raise ValueError("bandwidth must be 1 or more, or None")

    @classmethod
    def within(cls, budget: Budget) -> Self:
        return cls(concurrency=budget.concurrency, bandwidth=budget.bandwidth)
