"""Tells which sweep a store holds, and refuses one that would take its place."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ray.tune.experiment import Trial

import syncd
from syncd.errors import UsageError
from syncd.store import NoSnapshotError, Snapshot
from syncd_ray import private
from syncd_ray.files import TRIAL, read_facts
from syncd_ray.log import log
from syncd_ray.tune.states import newest_of


@dataclass(frozen=True)
class Identity:
    name: str | None
    trial_ids: frozenset[str]

    @classmethod
    def of(cls, state: bytes) -> "Identity | None":
        """None if the state is torn or has no trial."""
        try:
            trials = [json.loads(trial) for trial, _ in json.loads(state)["trial_data"]]
            ids = frozenset(trial["trial_id"] for trial in trials)
            return cls(private.experiment_name_in(trials[0]), ids)
        except (ValueError, LookupError, TypeError):
            return None

    @classmethod
    def stored_in(cls, snapshot: Snapshot) -> "Identity | None":
        if not (newest := newest_of(snapshot.list())):
            return None
        with snapshot.open(newest) as file:
            return cls.of(file.read())

    def is_in(self, root: Path, trial_ids: Collection[str]) -> bool:
        """By trials, as a sweep may be renamed. `restart_errored` leaves only their directories."""
        if not self.trial_ids.isdisjoint(trial_ids):
            return True
        found = (read_facts(path.parent) for path in root.glob(f"*/{TRIAL}"))
        return any(facts and facts.trial_id in self.trial_ids for facts in found)

    def refusal(self, url: str, intruder: str) -> UsageError:
        name = self.name or "NAME"
        return UsageError(
            f"{url} holds the sweep {name}, and {intruder} would take its place",
            "to go on with the stored sweep, write\n"
            f'    syncd_ray.restore_or_start(..., run_config=RunConfig(name="{name}", ...))\n'
            "and for another sweep, give SyncdCallback or local_first a store of its own, such as\n"
            f'    "{_beside(url)}"',
        )


def check_store(url: str, restored: Sequence[Trial]) -> None:
    """Raise if the store holds another sweep. A new one has no `restored` trials."""
    try:
        with syncd.Store(url) as store:
            stored = Identity.stored_in(store.snapshot())
    except NoSnapshotError:
        return
    except syncd.SyncdError as error:  # the daemon tells an outage from what must end the sweep
        log.warning("syncd: cannot tell whether the store holds another sweep: %s", error)
        return
    if stored and not restored:
        raise stored.refusal(url, "this Tuner starts a new one, which")
    if stored and not stored.is_in(Path(restored[0].path).parent, [t.trial_id for t in restored]):
        raise stored.refusal(url, f"the other one in {Path(restored[0].path).parent}")


def _beside(url: str) -> str:
    base, mark, query = url.partition("?")
    return f"{base.rstrip('/')}-2{mark}{query}"
