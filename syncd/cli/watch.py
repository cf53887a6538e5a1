"""syncd watch"""

import logging
import signal
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from syncd.base.grace import Grace, exit_now
from syncd.base.tuning import raise_descriptor_limit
from syncd.cli._options import SYNCING, RootArgument, with_settings
from syncd.cli._terminal import showing_progress
from syncd.config.settings import Settings

if TYPE_CHECKING:
    from syncd.daemon.daemon import Daemon

PANEL = SYNCING
EXAMPLE = "syncd watch runs --to s3://bucket/sweep --track mlflow://sweep"

log = logging.getLogger(__name__)


@with_settings("watch")
def command(root: RootArgument, options: dict[str, object]) -> None:
    """Snapshot a directory and forward its metrics, until a signal comes."""
    if (settings := Settings.of(root, options)).dry_run:
        from syncd.cli._dry_run import dry_run

        dry_run(settings)
        return
    ending = _Ending(settings.grace)  # before the imports, which take a while
    from syncd.capture.checkpoints.endings import Ending
    from syncd.daemon.daemon import Daemon

    raise_descriptor_limit()
    daemon = Daemon(root, **options)
    ending.hurry(daemon)
    daemon.start()
    with showing_progress("uploading", daemon.upload_progress):
        if not settings.once:
            ending.wait()
            # The same signal may have killed the trainer. One that lives will write on.
            daemon.note_ending(Ending.death(settings.settle))
            log.info("finishing within %g s", settings.grace)
            daemon.wait_until_quiet(ending.cannot_wait)
        status = daemon.stop()
    status.write_to_log()
    exit_now(0 if status.is_safe else 1)


class _Ending:
    """The first signal starts the grace. Ctrl-C waits for no trainer, and a second for nothing."""

    def __init__(self, seconds: float) -> None:
        self.grace = Grace(seconds)
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._is_interrupted = False
        self._daemon: Daemon | None = None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self._handle)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's early warning
            signal.signal(number, self._request_pass)

    def wait(self) -> None:
        while not self.grace.has_begun:
            with suppress(Empty):  # a signal that another thread takes does not end the wait
                self._signals.get(timeout=0.5)

    def cannot_wait(self) -> bool:
        return self._is_interrupted or self.grace.is_time_for_the_last_pass

    def hurry(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        if self.grace.has_begun:
            daemon.hurry(self.grace.left)

    def _request_pass(self, *_: object) -> None:
        if self._daemon:
            self._daemon.request_pass()

    def _handle(self, number: int, _: object) -> None:
        self.grace.begin(0 if number == signal.SIGINT and self._is_interrupted else None)
        self._is_interrupted |= number == signal.SIGINT
        self._signals.put(number)
        if self._daemon:
            self.hurry(self._daemon)
