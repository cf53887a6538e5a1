"""syncd for Ray Tune and Ray Train. See docs/ray.md, and docs/clusters.md for several nodes."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from syncd.errors import MissingExtraError

if find_spec("ray") is None:
    raise MissingExtraError.of("syncd_ray", "ray", "ray")

if TYPE_CHECKING:
    from syncd_ray.callback import SyncdCallback
    from syncd_ray.cluster.filesystem import local_first
    from syncd_ray.loading import locate
    from syncd_ray.stock import MLflowLoggerCallback, WandbLoggerCallback
    from syncd_ray.train import SyncdTrainCallback
    from syncd_ray.tune.resuming import restore_or_start

__all__ = [
    "MLflowLoggerCallback",
    "SyncdCallback",
    "SyncdTrainCallback",
    "WandbLoggerCallback",
    "local_first",
    "locate",
    "restore_or_start",
]

# Imported on first use, so that a node's agent loads neither Tune nor Train.
_HOMES = {
    "MLflowLoggerCallback": "stock",
    "SyncdCallback": "callback",
    "SyncdTrainCallback": "train",
    "WandbLoggerCallback": "stock",
    "local_first": "cluster.filesystem",
    "locate": "loading",
    "restore_or_start": "tune.resuming",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"syncd_ray.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'syncd_ray' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
