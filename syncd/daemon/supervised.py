"""A daemon that can crash or hang without harm to the process that uses it."""

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Hashable
from importlib import import_module
from typing import TYPE_CHECKING, Self

from syncd.config.settings import Settings
from syncd.errors import SyncdError, UsageError
from syncd.process.link import Link
from syncd.process.wire import Message

if TYPE_CHECKING:
    from syncd.metrics import State
    from syncd.status import Status

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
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
        self._start: Message = {"kind": "start", "root": self.settings.root, "options": options}
        self._place = os.getcwd(), dict(os.environ)
        self._keeper = threading.Thread(target=self._keep, name="syncd-keeper", daemon=True)
        self._lock = threading.RLock()  # a signal handler may give an order too
        self._link: Link | None = None
        self._numbers = itertools.count()
        self._orders: dict[Hashable, Message] = {}
        """All that a new child must be told, oldest first."""
        self._has_started = threading.Event()
        self._is_needed = threading.Event()
        self._is_over = self._has_stopped = False
        self._refusal: SyncdError | None = None
        self._deaths, self._last_death = 0, ""
        self._deadline = math.inf
        self._progress = (0, 0)
        self._interim: Message = {}
        """The last status that a hurried child sent unasked."""
        self._stopping = threading.Lock()
        self._last: Status | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        """Of the child, while there is one."""
        return link.pid if (link := self._link) else None

    def start(self) -> None:
        """Returns once the root is scanned and the store has been tried."""
        self._keeper.start()
        try:
            import_module("syncd.status")  # now, and not in the last seconds of a grace
            while not self._has_started.wait(_POLL_SECONDS) and not self._is_over:
                if self._refusal or self._deaths >= _MOST_DEATHS_IN_A_WAIT:
                    problem = f"the daemon cannot start: it {self._last_death}"
                    raise self._refusal or SyncdError(problem, "the log above may say why")
        except BaseException:
            self._end()
            raise

    def begin_attempt(self, trial: str | os.PathLike[str]) -> None:
        """A trial starts, or starts again, on this node, which so takes it and its runs over.

        `trial` is its directory: absolute, or relative to the root.
        """
        with self._lock:
            self._order_on(trial, "count")
            self._order_on(trial, "take_over")
            self.announce(trial, "running")

    def announce(self, trial: str | os.PathLike[str], state: "State") -> None:
        """Set the state of a trial's runs, after the rows that are written by now."""
        self._order_on(trial, "announce", state=str(state))

    def request_pass(self) -> None:
        """Have a pass start within seconds, however long the interval is."""
        self._order("pass", {"kind": "pass"})

    def hurry(self, grace: float) -> None:
        """Have `stop` return within `grace` seconds from now, with pass after pass till then."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        to_answer = min(_SECONDS_TO_END, grace / 10)
        self._order("hurry", {"kind": "hurry", "deadline": self._deadline - to_answer})
        self._is_needed.set()

    def status(self, timeout: float = 5.0) -> "Status":
        """Asks neither the store nor a tracker. It follows every order given before it."""
        return self._ask({"kind": "status"}, time.monotonic() + timeout)

    def flush(self, timeout: float | None = None) -> "Status":
        """Wait until all that is written now is safe, or cannot be; `is_safe` tells which.

        Gives up after `timeout` seconds, and after two minutes without progress.
        """
        end = math.inf if timeout is None else time.monotonic() + timeout
        return self._ask({"kind": "flush", "deadline": end}, end + _SECONDS_TO_ANSWER)

    def stop(self, grace: float | None = None, *, crashed: bool = False) -> "Status":
        """Make a last pass and end. With `grace` that takes no longer, whatever is left.

        `crashed` says that the trainer failed, perhaps in the middle of a save.
        """
        if grace is not None:
            self.hurry(grace)
        with self._stopping:
            if self._last is None:
                self._last = self._ask({"kind": "stop", "crashed": crashed}, math.inf)
                self._end()
            return self._last

    def _order_on(self, trial: str | os.PathLike[str], kind: str, **fields: object) -> None:
        path = os.path.normpath(self.settings.root / trial)
        self._order((kind, path), {"kind": kind, "trial": path, **fields})

    def _order(self, subject: Hashable, order: Message) -> None:
        """It replaces an earlier order on the same subject."""
        with self._lock:
            order["number"] = next(self._numbers)
            self._orders.pop(subject, None)
            self._orders[subject] = order
            if self._link:
                self._link.send(order)

    def _ask(self, order: Message, deadline: float) -> "Status":
        import msgspec

        from syncd.status import Status

        subject, deaths = object(), self._deaths
        self._order(subject, order)
        try:
            while True:
                is_running = self._keeper.is_alive()  # first, since an answer may be its last act
                if "status" in order:
                    return msgspec.convert(order["status"], Status)
                if not is_running:
                    return self._last or Status(problems=("the daemon is not running",))
                if self._deaths - deaths >= _MOST_DEATHS_IN_A_WAIT:
                    return Status(problems=(f"the daemon {self._last_death}, time after time",))
                if time.monotonic() >= min(deadline, self._deadline):
                    interim = msgspec.convert(self._interim, Status)
                    problems = ("the daemon did not answer in time", *interim.problems)
                    return msgspec.structs.replace(interim, problems=problems)
                if order["kind"] != "status":
                    self._is_needed.set()
                time.sleep(_POLL_SECONDS)
        finally:
            with self._lock:
                self._orders.pop(subject, None)

    def _end(self) -> None:
        with self._lock:
            self._is_over = True
            if self._link:
                self._link.kill()
        self._is_needed.set()
        if self._keeper.is_alive():
            self._keeper.join(_SECONDS_TO_END)

    # The keeper's thread

    def _keep(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._is_over:
            born = time.monotonic()
            try:
                self._last_death = self._live()
            except OSError as error:
                self._last_death = f"could not be started ({error.strerror})"
            is_refused = self._refusal and not self._has_started.is_set()
            if self._is_over or self._has_stopped or is_refused:
                return
            self._deaths += 1
            if time.monotonic() - born > _HEALTHY_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            cause = f"could not start: {self._refusal}" if self._refusal else self._last_death
            log.warning("the daemon %s; starting it again in %g s", cause, pause)
            self._refusal = None
            self._is_needed.clear()
            self._is_needed.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _live(self) -> str:
        """Run one child until it ends, and tell how it did."""
        link = Link(*self._place)
        try:
            with self._lock:
                self._link = link
                for message in [{**self._start, "supervisor": os.getpid()}, *self._orders.values()]:
                    link.send(message)
                if self._is_over:
                    link.kill()
            for message in link.messages():
                self._hear(message)
        finally:
            self._link = None
            ending = link.close()
        return ending

    def _hear(self, message: Message) -> None:
        match message["kind"]:
            case "alive":
                self._progress = tuple(message["progress"])
            case "status":
                self._interim = message["status"]
            case "started":
                self._has_started.set()
            case "refused":
                kind = UsageError if message["is_usage"] else SyncdError
                self._refusal = kind(message["problem"], message["remedy"])
            case "done":
                self._settle(message)

    def _settle(self, answer: Message) -> None:
        with self._lock:
            for subject, order in list(self._orders.items()):
                if order["number"] == answer["number"]:
                    del self._orders[subject]
                    order["status"] = answer["status"]
                    self._has_stopped |= order["kind"] == "stop"


class JobDaemon(DaemonProcess):
    """With what `syncd run` needs beyond the public methods."""

    def upload_progress(self) -> tuple[int, int]:
        return self._progress

    def annotate(self, trial: str, notes: dict[str, str]) -> None:
        self._order_on(trial, "annotate", notes=notes)

    def wait_for_attempts(self, timeout: float) -> None:
        """Until rows that are written from now on are sure to count as the new attempts'."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                if all(order["kind"] != "count" for order in self._orders.values()):
                    return
            time.sleep(_POLL_SECONDS)
