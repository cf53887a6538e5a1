"""Every checkpoint version that a store can still give back, ranked by a metric."""

import difflib
import fnmatch
import functools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from syncd.base import paths
from syncd.base.words import listed
from syncd.browsing.keys import key_shown_as
from syncd.browsing.logs import Logs, Series
from syncd.browsing.matching import agreed, points_at
from syncd.browsing.position import (
    Position,
    marked_result,
    position_by_name,
    position_of,
    rllib_iteration,
    tune_iterations,
)
from syncd.capture.checkpoints.names import pattern_of
from syncd.errors import UsageError
from syncd.metrics.readers import Catalog, names
from syncd.metrics.readers.huggingface import STATE_FILE
from syncd.metrics.readers.values import flatten
from syncd.store import Checkpoint, DamageError, File, NoSnapshotError, Snapshot, Store, kept
from syncd.store.filesystem import url_of

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|[wc]er|r?mse|mae|s?mape|fid|bp[bcd]|kl|cost"
    r"|regret|distance|latency|runtime|time)(?![a-z])"
)
_VALUE_IN_NAME = re.compile(r"([A-Za-z_]\w*)=(-?\d+\.\d+(?:e-?\d+)?)")
_RUN_NOTE = "run "
_KEYS_SHOWN = 12


class UnknownMetricError(UsageError):
    """No log of a store's checkpoints has the metric."""


@dataclass(frozen=True, slots=True)
class Listed:
    trial: str
    path: str
    kind: str
    step: int | None

    value: float | None
    """Of the metric that was asked for. None unless a row is known to be this checkpoint's."""

    size: int

    snapshot: int
    """The last that holds this version. It is `current` if that is the newest."""

    current: bool
    url: str

    runs: list[str]
    """Links to the trial's runs."""

    store: str


@dataclass(slots=True)
class _Version:
    trial: str
    path: str
    checkpoint: Checkpoint
    first: int
    last: int

    files: Snapshot | None = None
    """Only if its snapshots are pruned, and with them the logs of its time."""

    is_inherited: bool = False

    @property
    def series(self) -> str:
        return paths.join(paths.parent_of(self.path), pattern_of(paths.name_of(self.path)))


def is_lower_better(metric: str) -> bool:
    return bool(_LOWER_IS_BETTER.search(metric.lower()))


def list_checkpoints(
    store: Store, metric: str | None = None, *, lowest: bool = True, logs: Sequence[str] = ()
) -> list[Listed]:
    """The best first and those without a value last; without a metric, by trial and step."""
    head = store.snapshot()
    versions, runs = _survey(store, head)
    scorer = _Scorer(store, head, versions, Logs(metric, Catalog(logs))) if metric else None
    listed = []
    for version in versions:
        is_current = version.last == head.id
        item = Listed(
            trial=version.trial,
            path=version.path,
            kind=version.checkpoint.kind,
            step=None if version.checkpoint.kind == "ray" else version.checkpoint.step,
            value=None,
            size=version.checkpoint.size,
            snapshot=version.last,
            current=is_current,
            url=url_of(store, version.path, None if is_current else version.last),
            runs=runs[version.trial],
            store=store.url,
        )
        listed.append(scorer.score(item, version) if scorer else item)
    if scorer and listed:
        scorer.check_metric()
    listed.sort(key=lambda item: (item.trial, item.step is None, item.step or 0, item.path))
    return ranked(listed, lowest=lowest)


def ranked(listed: Iterable[Listed], *, lowest: bool) -> list[Listed]:
    sign = 1 if lowest else -1
    return sorted(listed, key=lambda item: (item.value is None, sign * (item.value or 0)))


def _survey(store: Store, head: Snapshot) -> tuple[list[_Version], dict[str, list[str]]]:
    """The versions, and each trial's run links."""
    versions: dict[tuple[str, str], _Version] = {}
    runs = {}
    for number in (info.id for info in store.snapshots() if info.id <= head.id):
        try:
            trials = store.snapshot(number).trials()
        except NoSnapshotError:  # pruned meanwhile
            continue
        except DamageError as error:
            log.warning("going on without snapshot %d: %s", number, error)
            continue
        for name, trial in trials.items():
            runs[name] = [url for note, url in trial.notes.items() if note.startswith(_RUN_NOTE)]
            for path, checkpoint in trial.checkpoints.items():
                new = _Version(name, path, checkpoint, number, number)
                versions.setdefault((path, checkpoint.version), new).last = number
    for old, files in kept.contents(head).items():
        new = _Version(
            old.trial, old.path, old.checkpoint, old.last, old.last, files, old.inherited
        )
        versions.setdefault((old.path, old.checkpoint.version), new)
        runs.setdefault(old.trial, [])
    return [*versions.values()], runs


class _Scorer:
    def __init__(self, store: Store, head: Snapshot, versions: list[_Version], logs: Logs) -> None:
        self._snapshot = functools.lru_cache(maxsize=8)(store.snapshot)
        self._iterations = functools.lru_cache(maxsize=8)(self._read_iterations)
        self._head = head
        self._logs = logs
        self._siblings: dict[str, set[Position]] = defaultdict(set)
        self._series: dict[str, list[_Version]] = defaultdict(list)
        for version in versions:
            self._series[version.series].append(version)
            position = position_by_name(names.file_name(version.path), version.checkpoint.step)
            self._siblings[version.series].add(position)

    def score(self, item: Listed, version: _Version) -> Listed:
        try:
            step, value = self._find(version)
        except (DamageError, NoSnapshotError) as error:
            log.warning("no value for %s: %s", version.path, error)
            return item
        in_name = dict(_VALUE_IN_NAME.findall(names.file_name(version.path)))
        self._logs.keys.update(in_name)
        if value is None and (key := key_shown_as(self._logs.metric, in_name)):
            value = float(in_name[key])
        return replace(item, step=item.step if step is None else step, value=value)

    def check_metric(self) -> None:
        metric, keys = self._logs.metric, sorted(self._logs.keys)
        if any(key_shown_as(metric, [key]) for key in keys):
            return
        close = difflib.get_close_matches(metric, keys, n=3, cutoff=0.7)
        close += [key for key in keys if metric.lower() in key.lower() and key not in close]
        remedy = f"they have {listed(keys, _KEYS_SHOWN)}"
        if close or not keys:
            remedy = (
                f"did you mean {' or '.join(close[:3])}?" if close else "name them with --metrics"
            )
        raise UnknownMetricError(f"the checkpoints' logs have no metric {metric}", remedy)

    def _find(self, version: _Version) -> tuple[int | None, float | None]:
        """The trainer's step, and the metric there."""
        then, step = version.files or self._snapshot(version.first), version.checkpoint.step
        has_state = then.lookup(f"{version.path}/{STATE_FILE}")
        own = self._logs.read(then, version.path, STATE_FILE) if has_state else None
        if own and own.last_step:
            # Not the trial's logs: at the last step they may have the best model's evaluation.
            step = step if version.checkpoint.kind == "huggingface" else own.last_step
            point = agreed([point for point in own.points if point.step == step])
            return step, point.value if point else None
        logs = self._logs_of_attempt(version, then)
        if version.checkpoint.kind == "ray":
            return self._find_for_ray(version, logs)
        position = position_of(then, version.path, step)
        siblings = self._siblings[version.series]
        point = agreed([p for series in logs for p in points_at(position, siblings, series)])
        return position.step, point.value if point else None

    def _find_for_ray(
        self, version: _Version, logs: list[Series]
    ) -> tuple[int | None, float | None]:
        """The number in its name counts saves, and not steps."""
        holder, name = version.files or self._snapshot(version.last), names.file_name(version.path)
        states = self._head if version.files else holder
        if result := marked_result(holder, version.path):
            numbers = {k: v for k, v in flatten(result).items() if isinstance(v, int | float)}
            self._logs.keys.update(numbers)
            step = result.get("training_iteration")
            value = numbers.get(key_shown_as(self._logs.metric, numbers) or "", math.nan)
            return step if isinstance(step, int) else None, value if math.isfinite(value) else None
        logs.append(self._logs.of_ray_train(states, paths.parent_of(version.path)))
        points = [point for series in logs for point in series.points]
        named = [point for point in points if point.checkpoint == name]
        step = rllib_iteration(holder, version.path)
        if step is None and not named:
            experiment = paths.parent_of(paths.parent_of(version.path))
            inner = version.path[len(experiment) :].lstrip("/")
            step = self._iterations(states.id, experiment).get(inner)
        point = agreed(named or [p for p in points if step is not None and p.step == step])
        return (point.step, point.value) if point else (step, None)

    def _read_iterations(self, number: int, experiment: str) -> dict[str, int]:
        """A class trainable's results name no checkpoint, but Tune's state pairs the two."""
        snapshot = self._snapshot(number)
        files = (
            name for name, entry in snapshot.list(experiment).items() if isinstance(entry, File)
        )
        state = max(fnmatch.filter(files, "experiment_state-*.json"), default=None)
        return tune_iterations(snapshot, paths.join(experiment, state)) if state else {}

    def _logs_of_attempt(self, version: _Version, then: Snapshot) -> list[Series]:
        """A checkpoint in a folder like `version_1` goes with the logs in that folder alone."""
        if version.files and self._may_have_started_over(version):
            return []
        inner = version.path[len(version.trial) :].lstrip("/")
        attempts = (
            p for p in paths.ancestors(inner) if names.attempt_group(f"{names.file_name(p)}/")
        )
        folder = next(attempts, "")
        logs = self._logs.of_trial(version.trial, self._head if version.files else then, self._head)
        return [series for path, series in logs.items() if paths.is_under(path, folder)]

    def _may_have_started_over(self, version: _Version) -> bool:
        """Today's logs may then have another attempt's value at this version's step."""
        own, series = version.checkpoint, self._series[version.series]
        if own.step is None:
            return any(other.is_inherited and other.last >= version.last for other in series)
        later = (other.checkpoint for other in series if other.checkpoint.snapshot > own.snapshot)
        return any(other.step is not None and other.step <= own.step for other in later)
