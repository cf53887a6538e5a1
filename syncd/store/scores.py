"""The scores of checkpoints for `--keep-best`. The store cannot read logs, so a caller does."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from syncd.errors import SyncdError
from syncd.store.records import OldVersion


class Score(NamedTuple):
    path: str

    snapshot: int
    """Any that holds this version."""

    value: float
    """Lower is better."""


Ranker = Callable[[str], Iterable[Score]]
"""Is given the text of `--keep-best`."""


class Scores:
    """Asks once in a prune at most, and only if an old version has no score yet."""

    def __init__(self, metric: str | None, rank: Ranker | None) -> None:
        self.failure: str | None = None
        self._metric = metric
        self._rank = rank
        self._by_path: dict[str, list[Score]] | None = None

    def added_to(self, versions: list[OldVersion]) -> list[OldVersion]:
        """A recorded score stands: it was read while the logs of its time were there."""
        metric = self._metric
        if not metric or all(metric in version.scores for version in versions):
            return versions
        if self._by_path is None:
            self._by_path = self._ask(metric)

        def scored(version: OldVersion) -> OldVersion:
            value = self.of(version.path, version.checkpoint.snapshot, version.last)
            new = {} if value is None else {metric: value}
            return replace(version, scores={**new, **version.scores})

        return [*map(scored, versions)]

    def of(self, path: str, first: int, last: int) -> float | None:
        scores = (self._by_path or {}).get(path, ())
        return next((score.value for score in scores if first <= score.snapshot <= last), None)

    def _ask(self, metric: str) -> dict[str, list[Score]]:
        by_path = defaultdict(list)
        try:
            if not self._rank:
                raise SyncdError("this prune cannot read logs", "run `syncd prune`")
            for score in self._rank(metric):
                by_path[score.path].append(score)
        except Exception as error:  # noqa: BLE001 - whatever it is, it must delete nothing
            self.failure = str(error) if isinstance(error, SyncdError) else repr(error)
            return {}
        return by_path
