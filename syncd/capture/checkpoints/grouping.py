"""Which files belong to one save, and which saves follow each other."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from syncd.capture.checkpoints import names
from syncd.capture.logs import log_format
from syncd.capture.recognition import GIVEN, SINGLE_FILE, Kinds
from syncd.capture.view import Claim, Role

_MAY_BE_STATE = re.compile(
    r".*\d.*\.(json|ya?ml|pkl|pickle|np[yz]|bin|msgpack|joblib|zip|tar|state|pd[a-z]+)"
    r"|.*\.(index|meta)"
)


def group_files(
    kinds: Kinds, files: Collection[str], kind_of: Callable[[str], str | None]
) -> dict[str, Claim]:
    """The checkpoints among the files of one directory, by name.

    Files that share a step are one save. Its main file has the claim, and the others are parts.
    """
    claimed = {name: kind for name in files if (kind := kind_of(name))}
    if not claimed:
        return {}
    companions = (n for n in files if n not in claimed and _MAY_BE_STATE.fullmatch(n))
    members = claimed | {name: SINGLE_FILE for name in companions if not log_format(name)}
    steps = steps_of(kinds, members)
    saves: dict[object, list[str]] = defaultdict(list)
    for name, kind in members.items():
        key = _shared_by_siblings(name, steps[name]) if kind in {SINGLE_FILE, GIVEN} else None
        saves[key or name].append(name)
    claims = {}
    for save in saves.values():
        if main := min((name for name in save if name in claimed), key=_as_a_main, default=None):
            siblings = tuple(sorted(set(save) - {main}))
            claims[main] = Claim(Role.CHECKPOINT, claimed[main], steps[main], siblings)
            claims |= dict.fromkeys(siblings, Claim(Role.PART, main=main))
    return claims


def with_series(claims: Mapping[str, Claim]) -> dict[str, Claim]:
    """Saves are of one series if any of their files have names that differ only in numbers."""
    series: dict[str, str] = {}
    named = dict(claims)
    saves = (name for name, claim in claims.items() if claim.role is Role.CHECKPOINT)
    for name in sorted(saves, key=lambda name: (-len(claims[name].siblings), name)):
        patterns = [names.pattern_of(file) for file in (name, *claims[name].siblings)]
        own = next((series[pattern] for pattern in patterns if pattern in series), patterns[0])
        for pattern in patterns:
            series.setdefault(pattern, own)
        named[name] = replace(claims[name], series=own)
    return named


def steps_of(kinds: Kinds, saves: Mapping[str, str]) -> dict[str, int | None]:
    """The step of each name, given with its kind: the number so called, else the one that grows."""
    steps = {name: kinds.step(kind, name) for name, kind in saves.items()}
    alike = defaultdict(list)
    for name, kind in saves.items():
        if not (names.label_in(name) or kinds.has_its_own_steps(kind)):
            alike[names.pattern_of(name)].append(name)
    for series in alike.values():
        columns = zip(*map(names.counters_in, series), strict=False)
        growing = max(columns, key=lambda column: (len(set(column)), max(column)), default=())
        if len(set(growing)) > len({steps[name] for name in series}):
            steps.update(zip(series, growing, strict=True))
    return steps


def is_saved_into_again(kinds: Kinds, files: Collection[str], own_step: int | None) -> bool:
    """Whether a directory's files are checkpoints in their own right, and not parts of one."""
    weights = [name for name in files if kinds.of_file(name)]
    # Numbers that start at 0 count ranks or shards.
    counted = {names.pattern_of(name) for name in weights if names.step_in(name) == 0}

    def stands_alone(name: str) -> bool:
        if (step := names.step_in(name)) is None:
            return bool(re.search(r"(?i)(?<![a-z])(last|latest|best)(?![a-z])", name))
        is_called_so = names.label_in(name) or names.OF_A_WHOLE_STATE.search(name)
        is_large = step >= 10 and names.pattern_of(name) not in counted
        return step != own_step and bool(is_called_so or is_large)

    return any(map(stands_alone, weights))


class Series:
    """The checkpoints of one directory in their order.

    Those without a step go by `committed`, which gives each name's place among the commits.
    """

    def __init__(
        self, kinds: Kinds, claims: Mapping[str, Claim], committed: Callable[[str], Any]
    ) -> None:
        self.claims = claims = with_series(claims)
        saves = {n: claim.kind for n, claim in claims.items() if claim.role is Role.CHECKPOINT}
        self.steps = steps = steps_of(kinds, saves)
        self.members: dict[str, list[str]] = defaultdict(list)
        self._places: dict[str, tuple[Any, ...]] = {
            name: (0, committed(name)) if step is None else (1, names.epoch_in(name), step)
            for name, step in steps.items()
        }
        self._positions = {}
        for name in sorted(saves, key=lambda name: (self._places[name], name)):
            members = self.members[claims[name].series]
            self._positions[name] = len(members)
            members.append(name)

    def main_of(self, name: str) -> str | None:
        """The name of the checkpoint that this file or directory is, or is a part of."""
        name = self.claims[name].main or name if name in self.claims else name
        return name if name in self._positions else None

    def before(self, name: str) -> Iterator[str]:
        """The earlier members of its series, nearest first."""
        return self._walk(name, range(self._positions.get(name, 0) - 1, -1, -1))

    def after(self, name: str) -> Iterator[str]:
        members = self.members[self.claims[name].series] if name in self._positions else ()
        return self._walk(name, range(self._positions.get(name, 0) + 1, len(members)))

    def _walk(self, name: str, positions: Iterable[int]) -> Iterator[str]:
        others = (self.members[self.claims[name].series][position] for position in positions)
        return (other for other in others if self._places[other] != self._places[name])


def _shared_by_siblings(name: str, step: int | None) -> object:
    if names.OF_A_SIDE_FILE.search(name) or names.OF_A_BEST.search(name):
        return None
    if step is not None:
        return names.label_in(name), names.identity_in(name), step
    shard = names.shard_in(name)
    prefix, _, extension = name.rpartition(".")
    return (shard[0],) if shard else (prefix,) if extension in {"index", "meta"} else None


def _as_a_main(name: str) -> tuple[bool, bool, int, str]:
    is_named_so = names.OF_A_WHOLE_STATE.search(name) or names.OF_A_MODEL.search(name)
    return bool(names.OF_A_PART.search(name)), not is_named_so, len(name), name
