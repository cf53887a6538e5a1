"""The ranking that `--keep-best` goes by: the one that `syncd checkpoints --sort` shows."""

from collections.abc import Sequence

from syncd.browsing.checkpoints import is_lower_better, list_checkpoints
from syncd.store import Store
from syncd.store.scores import Score


def rank(store: Store, wanted: str, logs: Sequence[str] = ()) -> list[Score]:
    """`wanted` is "METRIC", "METRIC:min" or "METRIC:max"."""
    metric, _, way = wanted.rpartition(":")
    if way not in ("min", "max"):
        metric, way = wanted, "min" if is_lower_better(wanted) else "max"
    return [
        Score(item.path, item.snapshot, item.value if way == "min" else -item.value)
        for item in list_checkpoints(store, metric, logs=logs)
        if item.value is not None
    ]
