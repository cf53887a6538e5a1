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
from syncd.capture.offline_runs import OfflineRun, group_slices, is_slice
from syncd.capture.root import Listing
from syncd.capture.trial import Stamp

_PART_OF_A_TRIAL = re.compile(
    r"logs?|metrics|csv|csv_logs|tb|tb_logs|tensorboard|tensorboard_logs|summaries|events"
    r"|lightning_logs|train|validation|val|eval|test"
    r"|checkpoints?|ckpts?|weights|models|saved_models"
)
_CONFIGS = ("args.yaml", "hparams.yaml", "params.json")
_LIGHTNING_VERSION = re.compile(r"version_\d+")
_DATED_RUN = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_TRAINER_EVENT_TAG = b"args/text_summary"
BARE_EVENT_FILE_BYTES = 100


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
    EPISODES = auto()

    OWN_RUN = auto()
    """Its run is never joined with another."""

    SLICE = auto()
    """An offline W&B log, whose trial depends on the others beside it."""


class Sign(NamedTuple):
    trial: str
    strength: Strength
    found: Found = Found.LOGS


class Readers(Protocol):
    """What the readers of metrics can tell about a file."""

    def is_metrics(self, path: str) -> bool: ...

    def holds_history(self, root: Path, path: str, stamp: Stamp) -> bool: ...

    def offline_run(self, root: Path, path: str, stamp: Stamp) -> OfflineRun | None: ...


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
            return Sign(directory, Strength.FRAMEWORK, Found.OWN_RUN)
        if ".hydra" in entries:
            return Sign(directory, Strength.FRAMEWORK)
        if is_slice(directory):
            has_begun = self._offline_run(directory, listings[directory])
            return Sign(directory, Strength.METRICS, Found.SLICE) if has_begun else None
        if metrics := self.metrics_in(directory, listings) or self._histories(directory, entries):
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

    def offline_runs(
        self, begun: Iterable[str], listings: Mapping[str, Listing]
    ) -> tuple[list[Sign], list[list[str]]]:
        """The oldest run in a `wandb` folder is that of the directory above: these are its signs.

        Each further run there is a trial of its own: these are their slices.
        """
        signs, further = [], []
        for folder in sorted(set(map(parent_of, begun))):
            inside = (join(folder, name) for name in listings[folder].directories)
            slices = {
                path: self._offline_run(path, listings[path])
                for path in inside
                if is_slice(path) and path in listings
            }
            further += group_slices(slices, is_one_job=self.single_run)[1:]
            above = parent_of(folder) if name_of(folder) == "wandb" else folder
            signs.append(Sign(self._holder(above, listings), Strength.METRICS, Found.EVENTS))
        return signs, further

    def _offline_run(self, directory: str, listing: Listing) -> OfflineRun | None:
        for name in listing.logs:
            if name.endswith(".wandb") and self.readers.is_metrics(path := join(directory, name)):
                return self.readers.offline_run(self.root, path, listing.entries[name])
        return None

    def _histories(self, directory: str, entries: Mapping[str, Stamp]) -> list[str]:
        return [
            name
            for name, stamp in entries.items()
            if name.endswith(".json")
            and stat.S_ISREG(stamp.mode)
            and self.readers.holds_history(self.root, join(directory, name), stamp)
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
            if all(len(start) <= BARE_EVENT_FILE_BYTES for start in starts):
                return None
        if all(map(_is_event_file, names)):
            # add_scalars and add_hparams open folders below that of their writer.
            writers = (
                a for a in ancestors(directory) if any(map(_is_event_file, listings[a].entries))
            )
            holder = self._holder(next(writers, directory), listings)
            return Sign(holder, Strength.METRICS, Found.EVENTS)
        found = Found.EPISODES if all(map(is_monitor, names)) else Found.LOGS
        return Sign(self._holder(directory, listings), Strength.METRICS, found)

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


def is_monitor(name: str) -> bool:
    return name.lower().endswith("monitor.csv")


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
