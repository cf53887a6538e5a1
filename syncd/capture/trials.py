"""Finds trials from what frameworks leave in their directories."""

import re
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Flag, IntEnum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from syncd.base.paths import ancestors, join, name_of, parent_of
from syncd.capture.logs import LogFormat, log_format
from syncd.capture.root import Listing

_PART_OF_A_TRIAL = re.compile(
    r"logs?|metrics|csv|csv_logs|tb|tb_logs|tensorboard|tensorboard_logs|summaries|events"
    r"|lightning_logs|train|validation|val|eval|test"
    r"|checkpoints?|ckpts?|weights|models|saved_models"
)
_CONFIGS = ("args.yaml", "hparams.yaml", "params.json")
_LIGHTNING_VERSION = re.compile(r"version_\d+")
_DATED_RUN = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_TRAINER_EVENT_TAG = b"args/text_summary"
_BARE_EVENT_FILE_BYTES = 100


class Strength(IntEnum):
    CHECKPOINTS = 1
    """Counts only if no directory above is a trial."""
    METRICS = 2
    FRAMEWORK = 3
    """Ray or Hydra made the directory for one training, so nothing below is a trial of its own."""


class Found(Flag):
    """What a sign consists of."""

    CHECKPOINTS = auto()
    STATES = auto()
    """Metrics inside checkpoints."""
    EVENTS = auto()
    LOGS = auto()
    RAY = auto()


class Sign(NamedTuple):
    trial: str
    strength: Strength
    found: Found = Found.LOGS


class Readers(Protocol):
    """What the readers of metrics can tell about a file."""

    def is_metrics(self, path: str) -> bool: ...


@dataclass(frozen=True)
class TrialFinder:
    root: Path
    readers: Readers
    single_run: bool = False
    """Each start of the trainer is an attempt of one trial, whatever directory it opens."""

    def sign(
        self, directory: str, listings: Mapping[str, Listing], checkpoints: Iterable[str]
    ) -> Sign | None:
        """The trial that a directory's entries speak of. `checkpoints` are names in it."""
        entries = listings[directory].entries
        if "params.json" in entries and ("params.pkl" in entries or "result.json" in entries):
            return Sign(directory, Strength.FRAMEWORK, Found.RAY)
        if ".hydra" in entries:
            return Sign(directory, Strength.FRAMEWORK)
        if metrics := self.metrics_in(directory, listings):
            return self._sign_of_metrics(directory, listings, metrics)
        if _LIGHTNING_VERSION.fullmatch(name_of(directory)) and "hparams.yaml" in entries:
            return Sign(self._holder(directory, listings), Strength.METRICS)
        inner = [join(directory, name) for name in checkpoints]
        if not inner:
            return None
        if any(self.metrics_in(path, listings) for path in inner if path in listings):
            return Sign(self._holder(directory, listings), Strength.METRICS, Found.STATES)
        return Sign(self._holder(directory, listings), Strength.CHECKPOINTS, Found.CHECKPOINTS)

    def metrics_in(self, directory: str, listings: Mapping[str, Listing]) -> list[str]:
        return [
            name
            for name, stamp in listings[directory].entries.items()
            if stat.S_ISREG(stamp.mode) and self.readers.is_metrics(join(directory, name))
        ]

    def _sign_of_metrics(
        self, directory: str, listings: Mapping[str, Listing], names: list[str]
    ) -> Sign | None:
        if name_of(parent_of(directory)) == "runs" and _DATED_RUN.fullmatch(name_of(directory)):
            # SummaryWriter's default directory is a trial. Hugging Face gives one of the same
            # name to each start of the trial above, and signs its first record.
            above = parent_of(parent_of(directory))
            starts = [self._start_of(join(directory, name)) for name in names]
            if (
                self.single_run
                or any(_TRAINER_EVENT_TAG in start for start in starts)
                or any(name.startswith("checkpoint-") for name in listings[above].entries)
            ):
                return Sign(above, Strength.METRICS, Found.EVENTS)
            if all(len(start) <= _BARE_EVENT_FILE_BYTES for start in starts):
                return None
        if all(map(_is_event_file, names)):
            # add_scalars and add_hparams open folders below that of their writer.
            writers = (
                a for a in ancestors(directory) if any(map(_is_event_file, listings[a].entries))
            )
            holder = self._holder(next(writers, directory), listings)
            return Sign(holder, Strength.METRICS, Found.EVENTS)
        return Sign(self._holder(directory, listings), Strength.METRICS)

    def _holder(self, directory: str, listings: Mapping[str, Listing]) -> str:
        """The directory itself, or the one above if it is only a trial's `logs` or the like."""
        while directory and self._is_part(directory, listings[directory]):
            directory = parent_of(directory)
        return directory

    def _is_part(self, directory: str, listing: Listing) -> bool:
        name = name_of(directory)
        if _LIGHTNING_VERSION.fullmatch(name):
            return self.single_run
        if any(config in listing.entries for config in _CONFIGS):
            return False  # Ultralytics calls its first trial "train"
        return bool(_PART_OF_A_TRIAL.fullmatch(name))

    def _start_of(self, path: str) -> bytes:
        try:
            with open(self.root / path, "rb") as file:
                return file.read(1024) if _is_event_file(name_of(path)) else b""
        except OSError:
            return b""


def _is_event_file(name: str) -> bool:
    return log_format(name) is LogFormat.EVENTS


def choose_trials(strengths: Mapping[str, Strength]) -> set[str]:
    """The trials among the directories with a sign."""

    def is_overruled(trial: str, strength: Strength) -> bool:
        above = max((strengths.get(a, 0) for a in ancestors(trial)), default=0)
        if strength is Strength.CHECKPOINTS:
            return above > strength
        return above is Strength.FRAMEWORK

    return {trial for trial, strength in strengths.items() if not is_overruled(trial, strength)}
