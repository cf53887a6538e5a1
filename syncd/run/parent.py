"""`--init-from`: the checkpoint of another experiment that a job starts from."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from syncd.browsing.fetching import fetch, holder_of
from syncd.browsing.urls import parse_url
from syncd.errors import UsageError
from syncd.snapshotter.stored import Stored
from syncd.store import Store
from syncd.store.filesystem import url_of
from syncd.store.remains import unguarded

log = logging.getLogger(__name__)


class Parent(NamedTuple):
    url: str
    """With the number of a snapshot, so it names the same bytes for good."""

    path: Path
    """In the cache and not in the root, so neither its files nor its rows become the job's."""


def fetch_parent(given: str, recorded: str, progress: Callable[[int, int], None]) -> Parent:
    """A job that starts again before its first save gets the version that it `recorded`."""
    address = parse_url(given)
    if not address.path:
        remedy = "give the URL of one, as `syncd checkpoints` prints it"
        raise UsageError(f"--init-from names no checkpoint in {address.store}", remedy)
    with Store(address.store) as store:
        number = address.snapshot
        if recorded and (earlier := parse_url(recorded))[:2] == (store.url, address.path):
            number = number or earlier.snapshot
        snapshot = holder_of(store, number, address.path)
        record = Stored(unguarded(snapshot), "").record_of(address.path)
        url = url_of(store, address.path, record.snapshot if record else snapshot.id)
        log.info("starting from %s", url)
        return Parent(url, fetch(store, snapshot.id, address.path, progress=progress))
