"""Paths under the root and in a snapshot: relative, with `/` between names, and "" for the root."""

from collections.abc import Iterator

from syncd.errors import UsageError

PARTS = ".syncd-parts"
"""What a snapshot holds beside the root's files: the console, and each node's part of a checkpoint
while it waits for the others. Listings of the root skip it."""


def is_valid(path: str) -> bool:
    """Whether the path is in its one proper form, which cannot lead out of a root."""
    return not path or ("\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/")))


def normalize(path: str) -> str:
    """The proper form of a path that a user typed, like `./trial/`."""
    proper = "/".join(name for name in path.split("/") if name not in ("", "."))
    if not is_valid(proper):
        raise UsageError(f"{path!r} is not a path in the store", "give it from the root down")
    return proper


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory and name else directory or name


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(path: str) -> Iterator[str]:
    """From the parent up to the root."""
    while path:
        yield (path := parent_of(path))


def is_under(path: str, top: str) -> bool:
    return not top or path == top or path.startswith(f"{top}/")
