"""Takes apart the URLs that syncd prints: `syncd://@14/trial/checkpoint-200::s3://bucket/sweep`."""

import re
from typing import NamedTuple

from syncd.base import paths
from syncd.errors import UsageError

_SCHEME = "syncd://"
_URL = re.compile(r"syncd://(?:@([0-9]{1,12})(?:/|(?=::)))?(.*?)::(.+)", re.DOTALL)


class Address(NamedTuple):
    store: str
    path: str = ""

    snapshot: int | None = None
    """None is the newest."""


def parse_url(url: str) -> Address:
    """A store's own URL stands for the root of its newest snapshot."""
    if not url.startswith(_SCHEME):
        return Address(url)
    if not (found := _URL.fullmatch(url)):
        raise UsageError(f"{url} names no store", "write it like syncd://PATH::STORE")
    return Address(found[3], paths.normalize(found[2]), int(found[1]) if found[1] else None)
