"""Maps any name to one that MLflow accepts."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

KEY = "syncd.id"
INCOMPLETE = "syncd.incomplete"
UNSET = "-"

# MLflow charts keys under system/ apart from the model's.
ROW = "system/syncd/row"  # the value is the row's id, the step its position
ATTEMPT = "system/syncd/attempt"  # logged with an attempt's first row, with that row's position

_LONGEST = 250
_ILLEGAL = re.compile(r"[^\w\-./ ]")
_SPELLED = {"@": "_at_", "%": "_pct", "+": "_plus_", "=": "_eq_"}
_OURS = ("system/syncd/", "syncd.")


@lru_cache(maxsize=8192)
def legal_name(name: str, prefix: str = "") -> str:
    """`prefix + name` if that is legal, else the nearest legal name and a hash of the original.

    The result depends on no other name, so every node maps alike and no two names meet.
    """
    spelled = _ILLEGAL.sub(lambda illegal: _SPELLED.get(illegal[0], "_"), name)
    parts = [part for part in spelled.split("/") if part.strip(".")]
    legal = prefix + ("/".join(parts).lstrip(".") or "_")
    if legal == prefix + name and len(legal) <= _LONGEST and not name.startswith(_OURS):
        return legal
    return _with_hash(legal, name)


def may_collide(name: str, others: Iterable[str]) -> bool:
    """MySQL ignores case and accents, and the file store cannot keep `loss` beside `loss/aux`."""
    ours = _folded(name)
    return any(ours.startswith(path) or path.startswith(ours) for path in map(_folded, others))


@lru_cache(maxsize=8192)
def distinct_name(name: str) -> str:
    """For a legal name that the server cannot keep beside another."""
    return _with_hash(name.replace("/", "_"), name)


@lru_cache(maxsize=8192)
def _folded(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold().rstrip())
    return "".join(letter for letter in letters if not unicodedata.combining(letter)) + "/"


def _with_hash(legal: str, name: str) -> str:
    suffix = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{legal[: _LONGEST - 7]}-{suffix}"
