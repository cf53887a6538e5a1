"""Makes one trial of a job's folders: a dated one for each start, and those with checkpoints.

A joined trial feeds the run that its first folder of logs would have by itself. So the run stays
the same when folders are joined later on, or fall apart again because the job is a sweep.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from syncd.base.paths import ancestors, is_under, join, name_of, parent_of
from syncd.base.text import decode
from syncd.capture.root import Listing
from syncd.capture.starts import is_of_one_start, undated
from syncd.capture.trial import Stamp, Trial
from syncd.capture.trials import Found
from syncd.capture.view import TrialView

_CONFIGS = (
    *(
        f"{name}.{kind}"
        for name in ("config", "args", "hparams", "params")
        for kind in ("json", "yaml")
    ),
    ".hydra/config.yaml",
)
_CONFIG_BYTES = 64 * 1024
_NUMERIC_SETTING = re.compile(r"(?<!\w)(\w+)\"?: *(-?[0-9][0-9.e+-]*)(?=[,}\r\n]|\Z)")
_DVCLIVE_TABLES = re.compile(r"((.*/)?plots)/metrics/.+")


@dataclass(frozen=True, slots=True)
class JoinedTrial(Trial):
    homes: Sequence[str] = ()
    """The folders that have its logs, by their paths under the root. The oldest is first."""

    @property
    def home(self) -> str:
        """What its run is known by."""
        return self.homes[0] or "."

    def parts(self) -> list[tuple[str, Trial]]:
        """Each home as a trial, with what goes before its paths to make them this trial's."""
        folders = [f"{home[len(self.name) :]}/".lstrip("/") for home in self.homes]
        files: dict[str, dict[str, Stamp]] = {folder: {} for folder in folders}
        deepest_first = sorted(folders, key=len, reverse=True)
        for path, stamp in self.files.items():
            if (folder := next(filter(path.startswith, deepest_first), None)) is not None:
                files[folder][path[len(folder) :]] = stamp
        return [
            (folder, Trial(home, self.directory / folder, files[folder], False, self._kept(folder)))
            for home, folder in zip(self.homes, folders, strict=True)
        ]

    def _kept(self, folder: str) -> Callable[[str], bool]:
        if not folder:
            return self.is_kept_above
        return lambda name: join(parent_of(folder[:-1]), name) in self.files


@dataclass(frozen=True)
class JoinedView(TrialView):
    homes: Sequence[str]

    def as_trial(self, root: Path, name: str | None = None) -> Trial:
        trial = super().as_trial(root, name)
        return JoinedTrial(trial.name, trial.directory, trial.files, homes=self.homes)


@dataclass(frozen=True)
class SliceView(TrialView):
    """A slice of an offline W&B run that shares its `wandb` folder with an older run."""

    slices: Mapping[str, Listing]
    """In the first slice, all of the run's. The others have none, and so no run."""

    def as_trial(self, root: Path, name: str | None = None) -> Trial:
        files = {
            join(name_of(folder), log): listing.entries[log]
            for folder, listing in self.slices.items()
            for log in listing.logs
            if log.endswith(".wandb")
        }
        return Trial(self.directory, root / parent_of(self.directory), files)


@dataclass(frozen=True)
class Group:
    homes: tuple[str, ...]
    members: tuple[str, ...]
    """The homes, and the folders that have only checkpoints."""

    @property
    def directory(self) -> str:
        return os.path.commonpath(self.members)


class Joiner:
    """`known` gives the trials that the store or the journal has. Each keeps a run of its own."""

    def __init__(self, root: Path, known: Callable[[], Collection[str]]) -> None:
        self._root = root
        self._known = known
        self._has_own_run: dict[str, bool] = {}

    def fold_tables(self, trials: Iterable[str]) -> dict[str, str]:
        """DVCLive makes a folder for each part of a metric's name. These map to their trial."""
        found = (match for trial in trials if (match := _DVCLIVE_TABLES.fullmatch(trial)))
        has_own_run = self._asker()
        return {match[0]: match[1] for match in found if not has_own_run(match[0])}

    def join(self, trials: Mapping[str, Found]) -> dict[str, Group]:
        """The groups of more than one of the trials, by the directory that holds each."""
        has_own_run = self._asker()
        with_logs = [trial for trial in trials if trials[trial] & ~Found.CHECKPOINTS]
        groups = self._starts(with_logs, trials, has_own_run)
        groups = _with_side_logs(groups, trials, has_own_run)
        joined = _place(_with_checkpoints(groups, trials), with_logs, trials)
        later = {home for group in joined.values() for home in group.homes[1:]}
        self._has_own_run |= {trial: True for trial in with_logs if trial not in later}
        return joined

    def _asker(self) -> Callable[[str], bool]:
        known = cache(self._known)

        def has_own_run(trial: str) -> bool:
            if trial not in self._has_own_run:
                self._has_own_run[trial] = trial in known()
            return self._has_own_run[trial]

        return has_own_run

    def _starts(
        self, folders: Iterable[str], trials: Mapping[str, Found], is_apart: Callable[[str], bool]
    ) -> list[Group]:
        """Folders whose paths differ only in a date are one run, unless their settings differ."""
        series: dict[str, list[list[str]]] = defaultdict(list)
        for folder in sorted(folders, key=_by_numbers):
            runs = series[folder if Found.OWN_RUN in trials[folder] else undated(folder)]
            if runs and not (is_apart(folder) or self._differ(runs[-1][0], folder)):
                runs[-1].append(folder)
            else:
                runs.append([folder])
        return [Group(tuple(run), tuple(run)) for runs in series.values() for run in runs]

    def _differ(self, one: str, other: str) -> bool:
        first, second = self._settings(one), self._settings(other)
        return any(first[key] != second[key] for key in first.keys() & second.keys())

    def _settings(self, folder: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for path in (self._root / folder / name for name in _CONFIGS):
            with suppress(OSError):
                if path.is_file():
                    with path.open("rb") as file:
                        found.update(_NUMERIC_SETTING.findall(decode(file.read(_CONFIG_BYTES))))
        return {key: value for key, value in found.items() if not is_of_one_start(key)}


def _with_side_logs(
    groups: list[Group], trials: Mapping[str, Found], has_own_run: Callable[[str], bool]
) -> list[Group]:
    """Episodes, and the metrics in checkpoints, go with the job's one folder of proper logs."""

    def logs_of(group: Group) -> Found:
        return trials[group.homes[0]] & ~Found.CHECKPOINTS

    sides = [group for group in groups if logs_of(group) in {Found.EPISODES, Found.STATES}]
    proper = [group for group in groups if group not in sides[:2]]
    if len(proper) != 1 or len(sides) != 1 or Found.OWN_RUN in logs_of(proper[0]):
        return groups
    (main,), (side,) = proper, sides
    if logs_of(side) == Found.STATES and (
        logs_of(main) != Found.EVENTS or has_own_run(side.homes[0])
    ):
        return groups
    return [Group(main.homes + side.homes, main.members + side.members)]


def _with_checkpoints(groups: list[Group], trials: Mapping[str, Found]) -> list[Group]:
    """A folder of checkpoints goes with the nearest logs, if those are of one run."""
    below: dict[str, set[int]] = defaultdict(set)
    for number, group in enumerate(groups):
        for home in group.homes:
            for directory in (home, *ancestors(home)):
                below[directory].add(number)
    for folder in (trial for trial in trials if trials[trial] == Found.CHECKPOINTS):
        nearest = next(filter(None, map(below.get, (folder, *ancestors(folder)))), set())
        if (
            len(nearest) == 1
            and Found.OWN_RUN not in trials[groups[number := min(nearest)].homes[0]]
        ):
            groups[number] = replace(groups[number], members=(*groups[number].members, folder))
    return groups


def _place(
    groups: Iterable[Group], with_logs: Collection[str], trials: Collection[str]
) -> dict[str, Group]:
    """A directory can be only one trial. The groups that come too late for theirs stay apart."""
    placed: dict[str, Group] = {}
    for group in (group for group in groups if len(group.members) > 1):
        directory = group.directory
        between = {a for m in group.members for a in ancestors(m) if is_under(a, directory)}
        if directory not in placed and (between - {*group.members}).isdisjoint(with_logs):
            held = (folder for folder in between if folder in trials)
            placed[directory] = replace(group, members=(*group.members, *held))
    return placed


def _by_numbers(path: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
