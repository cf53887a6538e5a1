"""What the commands that read a store share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from syncd.errors import UsageError

if TYPE_CHECKING:
    from syncd.store import Retention

AtOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="The last snapshot by then: '2026-03-01 14:30', '2h ago'."),
]
RETENTION = ("keep", "keep_within", "keep_checkpoints")


def retention_of(options: Mapping[str, object]) -> "Retention":
    from syncd.config.settings import Settings
    from syncd.store import Retention

    settings = Settings.of(".", options)
    keep = 10 if settings.keep == "auto" else settings.keep
    return Retention(keep, settings.keep_within, settings.keep_checkpoints)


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


def numbers(ids: Sequence[int]) -> str:
    """Like "1-4, 7"."""
    present = set(ids)
    starts = [n for n in sorted(present) if n - 1 not in present]
    ends = [n for n in sorted(present) if n + 1 not in present]
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
