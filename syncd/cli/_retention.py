"""What `prune` and `du` share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from syncd.store import Retention

RETENTION = ("keep", "keep_within", "keep_checkpoints")


def retention_of(options: Mapping[str, object]) -> "Retention":
    from syncd.config.settings import Settings
    from syncd.store import Retention

    settings = Settings.of(".", options)
    keep = 10 if settings.keep == "auto" else settings.keep
    return Retention(keep, settings.keep_within, settings.keep_checkpoints)
