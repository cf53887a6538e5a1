"""Turns --bandwidth, --concurrency and --memory into limits that agree with each other."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from syncd.config.s3_options import needs_s3fs
from syncd.config.units import KIB, MIB
from syncd.errors import UsageError

CHUNK = 8 * MIB

_USUAL_MEMORY = 200 * MIB
_USUAL_CONCURRENCY = 8
_OPEN_PACKS = 4 * CHUNK
# At a lower rate, the chunks in flight would take so long that a flush saw no progress.
_RATE_PER_CHUNK = 256 * KIB


class _Footprint(NamedTuple):
    """Measured, and rounded up."""

    program: int
    per_chunk: int

    def of(self, concurrency: int) -> int:
        return self.program + _OPEN_PACKS + concurrency * self.per_chunk

    def chunks_in(self, memory: int) -> int:
        return (memory - self.of(0)) // self.per_chunk


_LEAN = _Footprint(72 * MIB, 10 * MIB)
# These libraries are larger, and copy what they send.
_AZURE = _Footprint(80 * MIB, 16 * MIB)
_OTHERS = _Footprint(96 * MIB, 24 * MIB)


@dataclass(frozen=True, slots=True)
class Budget:
    concurrency: int
    bandwidth: int | None


def budget_for(
    store: str | None, *, bandwidth: int | None, concurrency: int | None, memory: int | None
) -> Budget:
    """None stands for auto, which follows the settings that are given."""
    footprint = _footprint_of(store or "")
    if bandwidth is not None:
        _check_bandwidth(bandwidth, concurrency)
    if memory is not None:
        _check_memory(memory, concurrency, footprint)
    if concurrency is None:
        fitting = footprint.chunks_in(memory or _USUAL_MEMORY)
        # More memory than usual is asked for in order to go faster, within reason.
        concurrency = min(fitting, _USUAL_CONCURRENCY * (4 if memory else 1))
        if bandwidth is not None:
            concurrency = min(concurrency, bandwidth // _RATE_PER_CHUNK)
    return Budget(concurrency, bandwidth)


def _footprint_of(store: str) -> _Footprint:
    scheme, is_url, _ = store.partition("://")
    if not is_url or scheme in {"file", "local"} or (scheme in {"s3", "s3a"} and not needs_s3fs()):
        return _LEAN
    return _AZURE if scheme in {"az", "abfs", "abfss"} else _OTHERS


def _check_bandwidth(bandwidth: int, concurrency: int | None) -> None:
    if bandwidth >= (needed := (concurrency or 1) * _RATE_PER_CHUNK):
        return
    remedy = f"give --bandwidth {needed // KIB}KiB/s or more"
    if bandwidth < _RATE_PER_CHUNK:
        raise UsageError("--bandwidth is too low to move a chunk in time", remedy)
    raise UsageError(
        f"--bandwidth is too low to move the chunks of --concurrency {concurrency} in time",
        f"{remedy}, or --concurrency {bandwidth // _RATE_PER_CHUNK} or less",
    )


def _check_memory(memory: int, concurrency: int | None, footprint: _Footprint) -> None:
    if memory >= (needed := footprint.of(concurrency or 1)):
        return
    remedy = f"give --memory {math.ceil(needed / MIB)}MiB or more"
    if memory < footprint.of(1):
        raise UsageError("--memory is too little for syncd and one chunk of this store", remedy)
    raise UsageError(
        f"--memory is too little for the chunks of --concurrency {concurrency}",
        f"{remedy}, or --concurrency {footprint.chunks_in(memory)} or less",
    )
