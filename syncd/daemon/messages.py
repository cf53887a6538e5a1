"""What a supervisor and its daemon say to each other. Deadlines are monotonic times.

The supervisor sends `Start`, then numbered orders. The daemon answers an order with `Done` once
its successor need not hear it again.
"""

from typing import Any

from msgspec import Struct

from syncd.capture.checkpoints.endings import Ending
from syncd.daemon.vitals import Vitals
from syncd.status import Status


class _Message(Struct, tag=True, kw_only=True):
    number: int | None = None


class Start(_Message):
    root: str
    options: dict[str, Any]


class CountAttempt(_Message):
    trial: str


class TakeOver(_Message):
    trial: str


class Announce(_Message):
    """Never answered, so that every successor hears it."""

    trial: str
    state: str


class AnnounceJob(_Message):
    """Never answered either."""

    state: str
    began: float


class BeginCommand(_Message):
    """Never answered either."""

    attempt: Any
    """The metrics' `Attempt`, which a supervisor is to be spared importing."""


class Annotate(_Message):
    trial: str
    notes: dict[str, str]


class Refer(_Message):
    trial: str
    checkpoint: str
    step: int | None


class RequestPass(_Message):
    pass


class Hurry(_Message):
    deadline: float


class Ask(_Message):
    """For the status."""


class Flush(_Message):
    deadline: float
    final: bool


class Ended(_Message):
    ending: Ending


class Stop(_Message):
    crashed: bool = False


Order = (
    Start
    | CountAttempt
    | TakeOver
    | Announce
    | AnnounceJob
    | BeginCommand
    | Annotate
    | Refer
    | RequestPass
    | Hurry
    | Ask
    | Flush
    | Ended
    | Stop
)


class Started(_Message):
    pass


class Refused(_Message):
    problem: str
    remedy: str
    is_usage: bool


class Progress(_Message):
    """Sent often. In a grace it has the status, should the last answer come too late."""

    upload: tuple[int, int]
    status: Status | None
    vitals: Vitals | None = None


class Done(_Message):
    status: Status | None = None


Answer = Started | Refused | Progress | Done
