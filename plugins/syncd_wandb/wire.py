"""The messages between the daemon and its W&B worker."""

from typing import Any

import msgspec

from syncd.errors import TrackerError
from syncd.metrics import RowRefusedError, RunLostError, TrackerBusyError, TrackerDeniedError

ERRORS = {
    kind.__name__: kind
    for kind in (TrackerError, TrackerDeniedError, RunLostError, RowRefusedError, TrackerBusyError)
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

    queries: int = 0
    """How many the worker has made in its life."""

    error: tuple[str, str, str] | None = None
    """Its kind, problem and remedy."""

    retry_after: float = 0.0
