"""A metric goes by one name in its log, and may go by another in a tracker."""

import re
from collections.abc import Collection
from functools import lru_cache

_NOT_IN_A_WORD = re.compile(r"[\W_]+")
_HASH = re.compile(r"-[0-9a-f]{6}\Z")
_SPELLED_OUT = str.maketrans({"@": "_at_", "%": "_pct", "+": "_plus_", "=": "_eq_"})


def key_shown_as(shown: str, keys: Collection[str]) -> str | None:
    """The one of a log's keys that is meant. None if none is, or if two are as likely."""
    for distance in range(3):
        if found := [key for key in keys if distance_of(key, shown) == distance]:
            return found[0] if len(found) == 1 else None
    return None


@lru_cache(maxsize=4096)
def distance_of(key: str, shown: str) -> int | None:
    """None if a tracker would not show this key so.

    Hugging Face's `loss` is `train/loss` in its event files, and its `eval_loss` is `eval/loss`.
    MLflow gets `mAP50(B)` as `mAP50_B_` and a hash.
    """
    if key in (shown, shown.removeprefix("train/")):
        return int(key != shown)
    return 2 if _words(key) in (_words(shown), _words(_HASH.sub("", shown))) else None


def _words(key: str) -> str:
    return _NOT_IN_A_WORD.sub(" ", key.translate(_SPELLED_OUT)).strip()
