"""What `prune` and `du` share."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from syncd.store import Retention, Store
    from syncd.store.scores import Ranker

RETENTION = ("keep", "keep_within", "keep_checkpoints", "keep_best")


def retention_of(
    options: Mapping[str, object], remembered: "Retention", *, yields: bool = False
) -> "Retention":
    """The options over what the store remembers. With `yields`, only over its defaults."""
    from syncd.config.settings import Settings
    from syncd.store import Retention

    settings, default = Settings.of(".", options), Retention()
    given = [n for n in options if not yields or getattr(remembered, n) == getattr(default, n)]
    return replace(remembered, **{name: getattr(settings, name) for name in given})


def ranker_of(store: "Store") -> "Ranker":
    from syncd.browsing.best import rank

    return partial(rank, store)
