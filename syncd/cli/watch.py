"""syncd watch"""

import logging
import os
import signal
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from syncd.base.grace import Grace, exit_now
from syncd.base.threads import wait_until
from syncd.base.tuning import raise_descriptor_limit
from syncd.cli._options import SYNCING, RootArgument, with_settings
from syncd.cli._terminal import showing_progress
from syncd.config.settings import Settings
from syncd.errors import SyncdError

if TYPE_CHECKING:
    from syncd.daemon.daemon import Daemon
    from syncd.daemon.watchman import Watchman
    from syncd.process.spot import Notice
    from syncd.status import Status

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
    from syncd.daemon.daemon import Daemon
    from syncd.daemon.watchman import Watchman
    from syncd.process.spot import watch_for_notice
    from syncd.status import Status

    raise_descriptor_limit()
    daemon, watchman = Daemon(root, **options), Watchman(settings)
    ending.hurry(daemon)
    if settings.spot:
        watch_for_notice(settings.spot, settings.spot_endpoint, ending.hear, threading.Event())
    try:
        status = _watch(daemon, watchman, ending)
        status.write_to_log()
        watchman.has_ended(status)
    except SyncdError as error:
        watchman.has_ended(Status(problems=(str(error),)), "could not start")
        raise
    finally:
        watchman.close(lambda: not ending.grace.left)
    exit_now(0 if status.is_safe else 1)


def _watch(daemon: "Daemon", watchman: "Watchman", ending: "_Ending") -> "Status":
    from syncd.capture.checkpoints.endings import Ending

    settings = daemon.settings
    daemon.start()
    with showing_progress("uploading", daemon.upload_progress):
        if settings.once:
            return daemon.stop_after_one_pass()
        watchman.start(daemon.vitals)
        ending.wait()
        notice = ending.notice
        seconds = notice.seconds if notice else settings.grace
        log.info("%s: finishing within %g s", ending.cause, round(seconds, 1))
        watchman.is_stopped("is preempted" if notice else "is stopped", ending.cause, seconds)
        if notice:
            _wait_for_the_trainer(settings, ending)
        # The same signal may have killed the trainer. One that lives will write on.
        daemon.note_ending(Ending.death(settings.settle))
        daemon.wait_until_quiet(ending.cannot_wait)
        return daemon.stop()


def _wait_for_the_trainer(settings: Settings, ending: "_Ending") -> None:
    """One that has not heard of the notice trains on, so syncing goes on for as long as it can."""
    from syncd.daemon.trainers import is_running, signal_trainers

    told = signal_trainers(settings)
    wait_until(lambda: told and not any(map(is_running, told)), ending.cannot_wait)


class _Ending:
    """A signal or notice starts the grace. Ctrl-C waits for no trainer, a second for nothing."""

    def __init__(self, seconds: float) -> None:
        self.grace = Grace(seconds)
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        # Only this thread runs handlers, and a signal that another one takes would not wake it.
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self._is_interrupted = False
        self._daemon: Daemon | None = None
        self.cause = ""
        self.notice: Notice | None = None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self._handle)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's early warning
            signal.signal(number, self._request_pass)

    def wait(self) -> None:
        while not self.grace.has_begun:
            os.read(self._woken, 1)

    def cannot_wait(self) -> bool:
        return self._is_interrupted or self.grace.is_time_for_the_last_pass

    def hurry(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        if self.grace.has_begun:
            daemon.hurry(self.grace.left)

    def hear(self, notice: "Notice") -> None:
        if not self.grace.has_begun:
            self.cause, self.notice = notice.cause, notice
        self._begin(notice.seconds)

    def _request_pass(self, *_: object) -> None:
        if self._daemon:
            self._daemon.request_pass()

    def _handle(self, number: int, _: object) -> None:
        self.cause = self.cause or signal.Signals(number).name
        self._begin(0 if number == signal.SIGINT and self._is_interrupted else None)
        self._is_interrupted |= number == signal.SIGINT

    def _begin(self, seconds: float | None) -> None:
        self.grace.begin(seconds)
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")
        if self._daemon:
            self.hurry(self._daemon)
