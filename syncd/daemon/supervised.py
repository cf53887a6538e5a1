"""A daemon that can crash or hang without harm to the process that uses it."""

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from syncd.base.threads import POLL_SECONDS, spawn, wait_until
from syncd.base.timing import Backoff, Deadline
from syncd.capture.checkpoints.endings import Ending
from syncd.config.settings import Settings
from syncd.daemon import messages
from syncd.daemon.vitals import Vitals
from syncd.errors import SyncdError, UsageError
from syncd.process import Child
from syncd.status import State, Status

if TYPE_CHECKING:
    from syncd.metrics.protocol import Attempt

log = logging.getLogger(__name__)

_RESTARTS = Backoff(0.25, 30)
_HEALTHY_SECONDS = 60.0
_MOST_DEATHS_IN_A_WAIT = 3
_SECONDS_TO_ANSWER = 1.0
_SECONDS_TO_END = 0.25


class DaemonProcess:
    """A `Daemon`, with its options, in a child process that is started again whenever it dies.

    Any thread may call any method. Only the constructor and `start` raise, and only `start`,
    `status`, `flush` and `stop` wait. If this process ends first, however it does, the child
    pauses the running trials, makes a last pass within the grace, and ends too.
    """

    def __init__(self, root: str | os.PathLike[str], **options: object) -> None:
        self.settings = Settings.of(root, options)
        options.pop("timings", None)  # a test's are for this side
        self._start = messages.Start(str(self.settings.root), options)
        self._directory, self._environment = os.getcwd(), dict(os.environ)
        self._keeper: threading.Thread | None = None
        self._lock = threading.RLock()  # a signal handler may give an order too
        self._child: Child | None = None
        self._numbers = itertools.count()
        self._orders: dict[Hashable, messages.Order] = {}
        """All that a new child must be told, oldest first."""
        self._answers: dict[Hashable, Status] = {}
        self._is_needed = threading.Event()
        self._has_started = self._is_over = self._has_stopped = False
        self._refusal: SyncdError | None = None
        self._deaths, self._last_death = 0, ""
        self._grace = Deadline()
        self._progress = messages.Progress((0, 0), None)
        self._stopping = threading.Lock()
        self._last: Status | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        self.stop(crashed=kind is not None)

    @property
    def pid(self) -> int | None:
        """Of the child, while there is one."""
        return child.pid if (child := self._child) else None

    def start(self) -> None:
        """Returns once the root is scanned and the store has been tried."""
        self._keeper = spawn("keeper", self._keep)
        try:
            if not wait_until(
                lambda: self._has_started or self._is_over,
                lambda: bool(self._refusal) or self._deaths >= _MOST_DEATHS_IN_A_WAIT,
            ):
                problem = f"the daemon cannot start: it {self._last_death}"
                raise self._refusal or SyncdError(problem, "the log above may say why")
        except BaseException:
            self._end()
            raise

    def begin_attempt(self, trial: str | os.PathLike[str]) -> None:
        """Say that a trial starts, or starts again. This node then takes it and its runs over.

        `trial` is its directory: absolute, or relative to the root.
        """
        with self._lock:
            self._order(messages.CountAttempt(self._path(trial)))
            self._order(messages.TakeOver(self._path(trial)))
            self.announce(trial, "running")

    def announce(self, trial: str | os.PathLike[str], state: State) -> None:
        """Set the state of a trial's runs, after the rows that are written by now."""
        self._order(messages.Announce(self._path(trial), str(state)))

    def refer(self, trial: str | os.PathLike[str], checkpoint: str, step: int | None) -> None:
        """Have a trial's runs refer to a checkpoint that another writer has stored.

        `checkpoint` is its path from the root.
        """
        self._order(
            messages.Refer(self._path(trial), checkpoint, step), (messages.Refer, checkpoint)
        )

    def request_pass(self) -> None:
        """Have a pass start within seconds, however long the interval is."""
        self._order(messages.RequestPass())

    def hurry(self, grace: float) -> None:
        """Have `stop` return within `grace` seconds from now, with pass after pass till then."""
        self._grace.shorten(grace)
        self._order(messages.Hurry(Deadline(within=[self._grace], margin=_SECONDS_TO_END).at))
        self._is_needed.set()

    def status(self, timeout: float = 5.0) -> Status:
        """Asks neither the store nor a tracker. It follows every order given before it."""
        return self._ask(messages.Ask(), timeout)

    def flush(self, timeout: float | None = None, *, final: bool = False) -> Status:
        """Wait until all that is written now is safe, or cannot be; `is_safe` tells which.

        Gives up after `timeout` seconds, and after two minutes without progress. `final` says
        that the trainer has ended well, so that its last save is whole whatever its looks.
        """
        end = Deadline(timeout)
        return self._ask(messages.Flush(end.at, final), end.left + _SECONDS_TO_ANSWER)

    def stop(self, grace: float | None = None, *, crashed: bool = False) -> Status:
        """Make a last pass and end. With `grace` that takes no longer, whatever is left.

        `crashed` says that the trainer failed, perhaps in the middle of a save.
        """
        if grace is not None:
            self.hurry(grace)
        with self._stopping:
            if self._last is None:
                self._last = self._ask(messages.Stop(crashed), math.inf)
                self._end()
            return self._last

    # For `syncd run`. These are not part of the public API.

    def upload_progress(self) -> tuple[int, int]:
        return self._progress.upload

    def announce_job(self, state: State, began: float) -> None:
        """For the store's heartbeat, which covers all trials that have moved since `began`."""
        self._order(messages.AnnounceJob(state, began))

    def vitals(self) -> Vitals:
        return self._progress.vitals or Vitals()

    def begin_command(self, attempt: "Attempt") -> None:
        self._order(messages.BeginCommand(attempt), subject=attempt.started)

    def note_ending(self, ending: Ending) -> None:
        self._order(messages.Ended(ending), subject=ending)

    def annotate(self, trial: str, notes: dict[str, str]) -> None:
        self._order(messages.Annotate(self._path(trial), notes))

    def wait_for_attempts(self, timeout: float) -> None:
        """Wait until rows that are written from now on are sure to count as the new attempts'."""

        def are_counted() -> bool:
            return not any(isinstance(o, messages.CountAttempt) for o in [*self._orders.values()])

        wait_until(are_counted, Deadline(timeout).is_over)

    def _path(self, trial: str | os.PathLike[str]) -> str:
        return os.path.normpath(self.settings.root / trial)

    def _order(self, order: messages.Order, subject: Hashable = None) -> None:
        """It replaces an earlier order on the same subject: by default, its kind and its trial."""
        subject = subject or (type(order), getattr(order, "trial", None))
        with self._lock:
            order.number = next(self._numbers)
            self._orders.pop(subject, None)
            self._orders[subject] = order
            if self._child:
                self._child.send(order)

    def _ask(self, order: messages.Order, timeout: float) -> Status:
        subject, deaths, deadline = object(), self._deaths, Deadline(timeout, within=[self._grace])
        self._order(order, subject)
        try:
            while True:
                # First, since an answer may be the keeper's last act.
                is_running = self._keeper and self._keeper.is_alive()
                if subject in self._answers:
                    return self._answers[subject]
                if not is_running:
                    return self._last or Status(problems=("the daemon is not running",))
                if self._deaths - deaths >= _MOST_DEATHS_IN_A_WAIT:
                    return Status(problems=(f"the daemon {self._last_death}, time after time",))
                if deadline.is_over():
                    interim = self._progress.status or Status()
                    problems = ("the daemon did not answer in time", *interim.problems)
                    return replace(interim, problems=problems)
                if not isinstance(order, messages.Ask):
                    self._is_needed.set()
                time.sleep(POLL_SECONDS)
        finally:
            with self._lock:
                self._orders.pop(subject, None)
                self._answers.pop(subject, None)

    def _end(self) -> None:
        with self._lock:
            self._is_over = True
            if self._child:
                self._child.kill()
        self._is_needed.set()
        if self._keeper:
            self._keeper.join(_SECONDS_TO_END)

    # The keeper's thread

    def _keep(self) -> None:
        in_a_row = 0
        while not self._is_over:
            healthy = Deadline(_HEALTHY_SECONDS)
            try:
                self._last_death = self._live()
            except OSError as error:
                self._last_death = f"could not be started ({error.strerror})"
            if self._is_over or self._has_stopped or (self._refusal and not self._has_started):
                return
            self._deaths += 1
            in_a_row = 1 if healthy.is_over() else in_a_row + 1
            pause = _RESTARTS.pause(in_a_row)
            cause = f"could not start: {self._refusal}" if self._refusal else self._last_death
            log.warning("the daemon %s; starting it again in %g s", cause, pause)
            self._refusal = None
            vitals = replace(self.vitals(), alarms=(f"the daemon {cause}",))
            self._progress = replace(self._progress, vitals=vitals)
            self._is_needed.clear()
            self._is_needed.wait(pause)

    def _live(self) -> str:
        """Run one child until it ends, and tell how it did."""
        child = Child(
            "syncd.daemon.child", directory=self._directory, environment=self._environment
        )
        try:
            with self._lock:
                self._child = child
                for order in [self._start, *self._orders.values()]:
                    child.send(order)
                if self._is_over:
                    child.kill()
            for answer in child.messages(messages.Answer, self.settings.timings.missed_heartbeats):
                self._hear(answer)
        finally:
            ending = child.close()  # first, or `run` would reap it as an orphan
            self._child = None
        return ending

    def _hear(self, answer: messages.Answer) -> None:
        match answer:
            case messages.Progress():
                self._progress = answer
            case messages.Started():
                self._has_started = True
            case messages.Refused(problem, remedy, is_usage):
                self._refusal = (UsageError if is_usage else SyncdError)(problem, remedy)
            case messages.Done(status):
                with self._lock:
                    for subject in [
                        s for s, o in self._orders.items() if o.number == answer.number
                    ]:
                        self._has_stopped |= isinstance(self._orders.pop(subject), messages.Stop)
                        if status:
                            self._answers[subject] = status
