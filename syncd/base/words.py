"""Pieces of messages: counts, abridged lists and suggestions."""

import difflib
from collections.abc import Collection, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: Sequence[str], most: int, total: int | None = None) -> list[str]:
    """The first few of `total` items, and then "and 12 more"."""
    more = (len(items) if total is None else total) - len(items[:most])
    return [*items[:most], *([f"and {more:,} more"] if more > 0 else [])]


def listed(items: Sequence[str], most: int) -> str:
    """As in "a, b and 12 more"."""
    return " ".join([", ".join(items[:most]), *abridged(items, most)[most:]])


def closest(word: str, known: Collection[str], cutoff: float = 0.7) -> str | None:
    """What a mistyped word may have been meant to be."""
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)
