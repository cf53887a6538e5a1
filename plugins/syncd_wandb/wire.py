"""The messages between the daemon and its W&B worker."""

from typing import Any

import msgspec

from syncd.errors import TrackerError
from syncd.metrics import RowRefusedError, RunLostError, TrackerDeniedError


class BusyError(TrackerError):
    retry_after = 2.0  # the SDK does not pass the server's headers on


ERRORS = {
    kind.__name__: kind
    for kind in (TrackerError, TrackerDeniedError, RunLostError, RowRefusedError, BusyError)
}


class Project(msgspec.Struct, frozen=True):
    """Where runs go, and what the URL says of all of them."""

    entity: str
    name: str
    group: str | None = None
    job_type: str | None = None
    notes: str | None = None
    tags: tuple[str, ...] = ()


class Request(msgspec.Struct, frozen=True):
    number: int
    method: str

    run: str | None
    """The run whose method it is, or None for a method of the project."""

    arguments: list[Any]


class Reply(msgspec.Struct, frozen=True):
    number: int
    result: Any = None

    error: tuple[str, str, str] | None = None
    """Its kind, problem and remedy."""
