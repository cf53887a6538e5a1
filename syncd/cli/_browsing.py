"""What the commands that read a store share."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from syncd.errors import SyncdError, UsageError

log = logging.getLogger(__name__)

AtOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="The last snapshot by then: '2026-03-01 14:30', '2h ago'."),
]
TrialOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a store, only this trial and those in it.")
]


@contextmanager
def looking_in(snapshot: int, path: str) -> Iterator[None]:
    """Words the OSError of a path that is not there, or is not what the command needs."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read {path or '.'} in snapshot {snapshot}: {error.strerror}",
            "`syncd ls` shows what it has",
        ) from None


def fail_with(failures: Sequence[SyncdError]) -> None:
    """After the answers of the other stores under a prefix."""
    for failure in failures[:-1]:
        log.error("%s", failure)
    if failures:
        raise failures[-1]


def numbers(ids: Sequence[int]) -> str:
    """Like "1-4, 7"."""
    present = set(ids)
    starts = [n for n in sorted(present) if n - 1 not in present]
    ends = [n for n in sorted(present) if n + 1 not in present]
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
