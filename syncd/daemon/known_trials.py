"""The trials that earlier daemons have stored or begun runs for."""

import json
import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from syncd.base.threads import in_thread
from syncd.errors import SyncdError
from syncd.store import Store

log = logging.getLogger(__name__)

_SECONDS_FOR_THE_STORE = 20.0


def known_trials(state_dir: Path, open_store: Callable[[], Store] | None) -> set[str]:
    """Changes neither the journal nor the store. Asked only when a job has a further start."""
    known = set()
    for path in (state_dir / "metrics").glob("journal-*.db"):
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with suppress(sqlite3.Error, ValueError), closing(sqlite3.connect(uri, uri=True)) as db:
            records = (json.loads(record) for (record,) in db.execute("SELECT record FROM trials"))
            known |= {r.get("home") or r["name"] for r in records if r["rows"]}
    if open_store:
        try:
            known |= in_thread("trials", lambda: _stored(open_store)).result(_SECONDS_FOR_THE_STORE)
        except (SyncdError, TimeoutError) as error:
            log.debug("the store did not say which trials it has", exc_info=error)
    return known


def _stored(open_store: Callable[[], Store]) -> set[str]:
    with open_store() as store:
        return set(store.snapshot().trials())
