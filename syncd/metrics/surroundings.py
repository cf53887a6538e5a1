"""What a daemon knows of its trials beside their rows. It lives in memory, and may be lost."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from syncd.base.redaction import redact
from syncd.base.threads import repeat
from syncd.base.timing import Timings
from syncd.capture.trial import Trial
from syncd.console.transcript import Transcripts
from syncd.metrics import consoles
from syncd.metrics.consoles import Console
from syncd.metrics.origin import attempt_here
from syncd.metrics.protocol import Attempt, Checkpoint, Sample
from syncd.status import State

log = logging.getLogger(__name__)

_SAMPLES_KEPT = 30
_RUNS_WITH_THE_CONSOLE = 4  # or each trial of a sweep would get a copy of the driver's


class Surroundings:
    """Any thread may call any method."""

    def __init__(
        self,
        root: Path,
        state_dir: Path,
        store_error: Callable[[], object] = lambda: None,
        *,
        console: bool = True,
        system_metrics: bool = True,
        timings: Timings = Timings(),  # noqa: B008 - it is frozen
    ) -> None:
        self.root = root

        self.command: tuple[Attempt, ...] = ()
        """The attempts of `syncd run`."""

        self.newest: dict[str, Checkpoint] = {}
        """By trial."""

        self._store_error = store_error
        self._transcripts = Transcripts(state_dir) if console else None
        self._timings = timings
        self._samples: tuple[Sample, ...] = ()
        self._awaits_sampler = system_metrics
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._driver: Attempt | None = None
        self._running_since: dict[str, float] = {}
        self._continued: set[str] = set()
        self._with_console: list[str] = []
        self._trials: dict[str, Trial] = {}
        self._logs: dict[str, tuple[Trial, list[str]]] = {}

    def close(self) -> None:
        self._is_closed.set()

    def observe(self, trial: Trial) -> None:
        self._trials[trial.name] = trial

    def forget(self, name: str) -> None:
        self._trials.pop(name, None)
        self._logs.pop(name, None)

    def begin_command(self, attempt: Attempt) -> None:
        self.command += (attempt,)
        self._start_sampling()

    def begin_trial(self, name: str, *, is_continued: bool = False) -> None:
        """Whoever started this daemon has said that the trial runs."""
        self._driver = None if self.command else self._driver or attempt_here()
        self._running_since.setdefault(name, 0.0 if self.command else time.time())
        if is_continued:
            self._continued.add(name)
        self._start_sampling()

    def announce(self, name: str, state: State) -> None:
        if state == "running":
            self.begin_trial(name)
        elif self.command:  # its end may be the first that is said of it
            self._running_since.setdefault(name, 0.0)

    def samples_of(self, name: str, after: float, until: float) -> tuple[Sample, ...]:
        after = max(after, self._running_since.get(name, 0.0))
        return tuple(sample for sample in self._samples if after < sample.time <= until)

    def attempts(self, name: str, *, is_active: bool) -> tuple[Attempt, ...]:
        """Empty for a trial that is only watched. `is_active`: its run has been written to."""
        if name in self._running_since:
            return self.command or ((self._driver,) if self._driver else ())
        return self.command if is_active else ()

    def store_alert(self) -> str | None:
        error = self._store_error()
        return (
            f"new work is not safe, since the store fails: {redact(str(error))}" if error else None
        )

    def consoles(
        self, name: str, read_for_rows: Collection[str], *, is_ours: bool
    ) -> list[Console]:
        if self._transcripts is None:
            return []
        if self.command and is_ours and self._gets_the_console(name):
            since = 0 if name in self._continued else self.command[0].started
            return consoles.of_the_command(self._transcripts, since)
        if (trial := self._trials.get(name)) is None:
            return []
        known, paths = self._logs.get(name, (None, []))
        if known is not trial:
            paths = consoles.console_logs(trial)
            self._logs[name] = trial, paths
        found = (consoles.of_a_log(trial.directory, p) for p in paths if p not in read_for_rows)
        return [console for console in found if console]

    def _gets_the_console(self, name: str) -> bool:
        with self._lock:
            if name not in self._with_console and len(self._with_console) < _RUNS_WITH_THE_CONSOLE:
                self._with_console.append(name)
            return name in self._with_console

    def _start_sampling(self) -> None:
        with self._lock:
            is_first, self._awaits_sampler = self._awaits_sampler, False
        if not is_first:
            return
        from syncd.metrics.machine import Machine

        machine, started = None, time.monotonic()

        def sample() -> float:
            nonlocal machine
            try:
                if machine is None:
                    machine = Machine(self.root)
                else:
                    self._samples = (*self._samples[1 - _SAMPLES_KEPT :], machine.sample())
            except OSError as error:
                log.debug("cannot measure the machine", exc_info=error)
            is_young = not self._samples and time.monotonic() - started < self._timings.extras
            return self._timings.extras / (10 if is_young else 1)  # a short job gets one too

        repeat("machine", sample, self._is_closed, 0)
