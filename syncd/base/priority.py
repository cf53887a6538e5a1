"""Runs heavy work at low CPU and I/O priority, so that the trainer's goes first."""

import threading
from collections.abc import Callable
from typing import TypeVar

from syncd.base import linux
from syncd.base.threads import in_thread

Result = TypeVar("Result")

WORTH_A_THREAD = 256 * 1024
"""Bytes. Less is mostly Python's work, and a low thread that holds the GIL holds up all."""

_this_thread = threading.local()


class Background:
    """A thread cannot get its priority back, so each piece of work has a thread of its own.

    That also keeps leases, which block the trainer while they are held, on normal threads.
    """

    def __init__(self) -> None:
        self.is_urgent = False
        """Time is short, so work that starts from now on has normal priority."""

    def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Wait for `work`, which handles `size` bytes."""
        if self.is_urgent or size < WORTH_A_THREAD or is_in_background():
            return work()

        def serve() -> Result:
            enter_background()
            return work()

        return in_thread("background", serve).result()


def enter_background() -> None:
    """For the rest of this thread's life."""
    linux.lower_priority()
    _this_thread.is_low = True


def is_in_background() -> bool:
    return getattr(_this_thread, "is_low", False)
