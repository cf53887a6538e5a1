"""The output of a job's commands, from one attempt to the next."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from syncd.base.threads import wait_until
from syncd.base.timing import Deadline
from syncd.config.settings import Settings
from syncd.console.scribe import Orders
from syncd.console.tap import Tap
from syncd.console.transcript import Transcript, Transcripts
from syncd.run.command import Command

log = logging.getLogger(__name__)

_SECONDS_TO_RECORD = 60.0
_LAST_LINES = 10


class Output:
    def __init__(self, settings: Settings, state_dir: Path) -> None:
        self._settings = settings
        self._transcripts = Transcripts(state_dir)
        self._patterns = () if settings.node_rank else settings.parse
        self._taps: list[Tap] = []
        self._transcript: Transcript | None = None
        self._has_missed_one = False

    def problems(self) -> list[str]:
        is_whole = not self._has_missed_one and all(tap.is_whole for tap in self._taps)
        lost = "rows that the command printed may be missing, since --parse did not read it all"
        return [lost] if self._patterns and not is_whole else []

    def start(
        self, arguments: Sequence[str], environment: Mapping[str, str], attempt: int
    ) -> Command:
        """Start the command, with our own streams if its output is not to be kept, or cannot be."""
        if self._patterns:  # or Python would hold its rows back, and lose them if it is killed
            environment = {"PYTHONUNBUFFERED": "1", **environment}
        if not (tap := self._tap(environment, attempt)):
            return Command(arguments, environment, {})
        self._taps.append(tap)
        try:
            return Command(arguments, environment, tap.streams)
        finally:
            tap.release()

    def finish(self, give_up: Callable[[], bool]) -> None:
        """The command has ended. Wait until the transcript has its last words."""
        patience = Deadline(_SECONDS_TO_RECORD)
        for tap in self._taps[-1:]:
            tap.finish()
            wait_until(tap.is_recorded.is_set, lambda: patience.is_over() or give_up())

    def last_lines(self) -> list[str]:
        transcript = self._transcript
        return self._transcripts.last_lines(transcript, _LAST_LINES) if transcript else []

    def is_forwarded(self) -> bool:
        """A slow reader must be waited for, since in a container the relay ends with us."""
        return all(tap.is_forwarded.is_set() for tap in self._taps)

    def _tap(self, environment: Mapping[str, str], attempt: int) -> Tap | None:
        settings = self._settings
        if settings.no_console and not self._patterns:
            return None
        try:
            self._transcript = self._transcripts.begin(attempt, settings.node_rank)
            directory = self._transcripts.directory(self._transcript)
            orders = Orders(
                str(directory), settings.log_format, not settings.no_console, self._patterns
            )
            # The scribe masks the values of variables with such names.
            secrets = {f"NOTIFIER_SECRET_{n}": url for n, url in enumerate(settings.notify)}
            return Tap(orders, {**environment, **secrets})
        except OSError as error:
            log.warning("the console of attempt %d is not kept: %s", attempt, error)
            self._has_missed_one = True
            return None
