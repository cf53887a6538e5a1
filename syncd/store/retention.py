"""What prune keeps. Pure functions of the head's records and the store's clock."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from syncd.errors import UsageError
from syncd.store.records import Checkpoint, OldVersion, Summary, TrialRecord

HOUR = 3600
RECENT = 10
"""The most snapshots that "auto" keeps for being the newest, and what it means in format 1."""

NO_BEST = "off"

# Of a checkpoint that is overwritten in place, the first version of each period is kept for a
# time: (period, time). Periods are aligned to the clock, so the choice never changes.
_SPACING = ((HOUR // 4, 2 * HOUR), (6 * HOUR, 24 * HOUR))


@dataclass(frozen=True, slots=True)
class Retention:
    keep: int | Literal["auto"] | None = "auto"
    """This many of the newest snapshots, and whole snapshots for the checkpoints below. None keeps
    all. "auto" keeps the checkpoints alone, and up to ten new snapshots that cost little more."""

    keep_within: float | None = None
    """Also every snapshot younger than this many seconds."""

    keep_checkpoints: int = 3
    """Also this many of each trial's last checkpoint versions: with "auto", beside those that it
    has now. Unless it is 0, also the version with the highest step, and a few spaced versions of
    what was overwritten during the last day."""

    keep_best: str | None = None
    """Also each trial's best checkpoint by "METRIC", "METRIC:min" or "METRIC:max". None is the
    metric that the store remembers, and "off" is none."""

    def __post_init__(self) -> None:
        if self.keep not in (None, "auto") and not (isinstance(self.keep, int) and self.keep > 0):
            raise UsageError(f"cannot keep {self.keep} snapshots", "give --keep 1 or more, or all")
        if self.keep_checkpoints < 0 or (self.keep_within or 0) < 0:
            raise UsageError("--keep-checkpoints and --keep-within cannot be negative")


class Stay(NamedTuple):
    reason: str

    until: float = math.inf
    """When time alone ends it."""


Scorer = Callable[[str, int, int], float | None]
"""For a checkpoint's path and its first and last snapshot, the score. Lower is better."""


def snapshots_to_keep(
    retention: Retention,
    chain: Mapping[int, Summary],
    times: Mapping[int, float],
    trials: Collection[str],
    pinned: Collection[int],
    now: float,
) -> dict[int, Stay]:
    """Those that stay for their own sake, each with its most lasting reason."""
    numbers = sorted(chain)
    stays = {n: stay for n in numbers if (stay := _while_young(retention, times[n], now))}
    count = 1 if retention.keep == "auto" else retention.keep or len(numbers)
    stays |= dict.fromkeys(numbers[-count:], Stay("recent"))
    stays |= {n: Stay("takeover") for n in numbers if any(t in trials for t in chain[n].taken_over)}
    return stays | {number: Stay("pinned") for number in numbers if number in pinned}


def versions_to_keep(
    retention: Retention,
    versions: Iterable[OldVersion],
    trials: Mapping[str, TrialRecord],
    pinned: Collection[int],
    score: Scorer,
    now: float,
) -> dict[OldVersion, Stay]:
    """Each trial is judged by its own versions alone."""
    stays: dict[OldVersion, Stay] = {}
    by_trial = defaultdict(list)

    def keep(version: OldVersion, stay: Stay) -> None:
        stays[version] = max(stay, stays.get(version, stay), key=lambda each: each.until)

    for version in sorted(versions, key=lambda version: (version.last, version.path)):
        by_trial[version.trial].append(version)
        if stay := _while_young(retention, version.held_at, now):
            keep(version, stay)
        if any(map(version.was_in, pinned)):
            keep(version, Stay("checkpoint"))
    for name in by_trial.keys() & trials.keys():
        old, live = by_trial[name], trials[name].checkpoints
        if retention.keep_best:
            for version, reason in _by_score(old, live, retention.keep_best, score):
                keep(version, Stay(reason))
        if retention.keep_checkpoints:
            for version in _by_rank(old, live.values(), retention):
                keep(version, Stay("checkpoint"))
            for version, until in _by_age(old, now):
                keep(version, Stay("checkpoint", until))
    return stays


def _while_young(retention: Retention, time: float, now: float) -> Stay | None:
    if retention.keep is None:
        return Stay("recent")
    if retention.keep_within is not None and now - time <= retention.keep_within:
        return Stay("recent", time + retention.keep_within)
    return None


def _by_rank(
    old: list[OldVersion], live: Iterable[Checkpoint], retention: Retention
) -> Iterator[OldVersion]:
    """The newest versions, and the one that training had got furthest in."""
    versions: list[tuple[OldVersion | None, Checkpoint]] = [(v, v.checkpoint) for v in old]
    versions += [(None, checkpoint) for checkpoint in live]
    versions.sort(key=lambda version: (version[1].snapshot, version[1].step or 0), reverse=True)
    furthest = max(versions, key=lambda version: version[1].step or 0)
    counted = [version for version in versions if version[0] or retention.keep != "auto"]
    return (v for v, _ in (*counted[: retention.keep_checkpoints], furthest) if v)


def _by_age(old: list[OldVersion], now: float) -> Iterator[tuple[OldVersion, float]]:
    """Bad weights that are saved again and again would soon be all of the newest versions."""
    for period, duration in _SPACING:
        first: dict[tuple[str, bool, float], OldVersion] = {}
        for version in old:
            # A version ages from when it was overwritten, which may be days after it was stored.
            if version.overwritten and now - version.retired_at < duration:
                slot = version.path, version.inherited, version.held_at // period
                first.setdefault(slot, version)
        yield from ((version, version.retired_at + duration) for version in first.values())


def _by_score(
    old: list[OldVersion], live: Mapping[str, Checkpoint], metric: str, score: Scorer
) -> Iterator[tuple[OldVersion, str]]:
    """The best, and all without a score, until a later one's shows that the logs have none."""
    # Of equals the newest is the best, since it is likely to stay anyway.
    ranked = [
        (value, -checkpoint.snapshot)
        for path, checkpoint in live.items()
        if (value := score(path, checkpoint.snapshot, 2**63)) is not None
    ]
    ranked += [(v.scores[metric], -v.checkpoint.snapshot) for v in old if metric in v.scores]
    best, newest = min(ranked, default=None), max((-first for _, first in ranked), default=0)
    for version in old:
        if metric not in version.scores:
            if version.checkpoint.snapshot >= newest:
                yield version, "checkpoint" if ranked else "unranked"
        elif (version.scores[metric], -version.checkpoint.snapshot) == best:
            yield version, "best"
