"""The five operations that the store needs of a place that keeps bytes."""

from typing import NamedTuple, Protocol


class Listed(NamedTuple):
    name: str
    """Without its folder."""

    size: int

    time: float
    """When it was written, in seconds since 1970 by the store's clock."""


class RefusedError(Exception):
    """A failure that repeating the request will not mend."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


class FullError(RefusedError):
    """There is no space left."""


class UnsupportedError(RefusedError):
    """The server lacks a feature that the request used."""


class DeniedError(RefusedError):
    """The credentials are missing, expired or not enough. Fresh ones may mend it."""


class Backend(Protocol):
    """Named objects. Every call is thread-safe, ends in bounded time and may be repeated."""

    @property
    def creates_atomically(self) -> bool:
        """False if `create` may look first and write afterwards, which no probe would notice.

        It may take a `create` to find that out.
        """

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        """The object, or its bytes from start to end, or fewer. Raises FileNotFoundError."""

    def write(self, name: str, data: bytes) -> None:
        """Store the object durably, whole or not at all, in place of any other."""

    def create(self, name: str, data: bytes) -> bool:
        """Write only if absent. False may also mean that a reply to this very call was lost."""

    def list(self, folder: str, after: str = "") -> list[Listed]:
        """The objects in a folder whose names sort after `after`, in any order."""

    def delete(self, name: str) -> None:
        """Remove the object if it is there."""

    def close(self) -> None:
        """Release connections. A later call opens new ones, with credentials read afresh."""
