"""Tells which sweep a store holds, and refuses one that would take its place."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ray.tune.experiment import Trial

import syncd
from syncd.errors import StoreError, UsageError
from syncd.store import File, NoSnapshotError, Snapshot
from syncd_ray import private
from syncd_ray.files import TRIAL, read_facts
from syncd_ray.tune.states import STATE_FILES, newest_of
from syncd_ray.tune.takeover import PlainSweep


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


def check_store(url: str, name: str, restored: Sequence[Trial]) -> None:
    """Raise unless the store can take a sweep and lose none. A new one has no `restored` trials."""
    with syncd.Store(url) as store:
        try:
            snapshot = store.snapshot()
            stored = Identity.stored_in(snapshot)
        except NoSnapshotError:
            stored = None
        except StoreError as error:
            raise StoreError(
                f"cannot tell whether the store holds another sweep: {error.problem}",
                error.remedy or "start the sweep again when the store answers",
            ) from error
        if not restored:
            plain = None if stored else PlainSweep.at(url, name)
            if found := Identity.of(plain.state) if plain else stored:
                raise found.refusal(url, "this Tuner starts a new one, which")
        elif stored:
            root = Path(restored[0].storage.experiment_fs_path)
            if not stored.is_in(root, [trial.trial_id for trial in restored]):
                raise stored.refusal(url, f"the other one in {root}")
            if root.is_dir() and is_behind(root, snapshot):
                raise stored.refusal(url, f"the older copy in {root}")


def is_behind(root: Path, snapshot: Snapshot) -> bool:
    """Whether the snapshot has a sweep that Ray can restore, and a directory no state as new."""
    entries = snapshot.list()
    name = newest_of(entries)
    if not (name and "tuner.pkl" in entries and isinstance(stored := entries[name], File)):
        return False
    try:
        local = max(root.glob(STATE_FILES))
        json.loads(content := local.read_bytes())
    except (OSError, ValueError):  # it is torn if the driver died while Ray was copying it
        return True
    # The name has the time at which its driver started.
    if (local.name, local.stat().st_mtime_ns) >= (name, stored.mtime_ns):
        return False
    with snapshot.open(name) as file:  # a disk may keep times less exactly than the store
        return local.name != name or file.read() != content


def _beside(url: str) -> str:
    base, mark, query = url.partition("?")
    return f"{base.rstrip('/')}-2{mark}{query}"
