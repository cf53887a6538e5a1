"""Has SIGTERM end a sweep as Ctrl-C does. Ray's own handler exits without saving its state."""

import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from syncd_ray import private


class Sigterm:
    """Holds the signal back until `release`. A handler of the script's own is left alone."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal = on_signal
        self._earlier: Any = signal.getsignal(signal.SIGTERM)
        self.has_come = False
        if isinstance(abandoned := getattr(self._earlier, "__self__", None), Sigterm):
            self._earlier = abandoned._earlier
        is_stock = self._earlier == signal.SIG_DFL or private.is_rays_handler(self._earlier)
        if is_stock and _is_main_thread() and callable(signal.getsignal(signal.SIGUSR1)):
            signal.signal(signal.SIGTERM, self._handle)

    def release(self) -> None:
        """Ends the process if the signal came, so that no script takes the sweep for finished."""
        if signal.getsignal(signal.SIGTERM) == self._handle and _is_main_thread():
            signal.signal(signal.SIGTERM, self._earlier)
            if self.has_come:
                signal.raise_signal(signal.SIGTERM)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        # An exception can end Tune's loop without the last hook, and then nothing would release.
        if not any(private.is_tunes_loop(each) for each, _line in traceback.walk_stack(frame)):
            self.has_come = True
            self.release()
        elif not self.has_come:  # a launcher may pass on a signal that the whole group got
            self.has_come = True
            self._on_signal()
            signal.raise_signal(signal.SIGUSR1)  # Tune's Ctrl-C, which no variable turns off


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
