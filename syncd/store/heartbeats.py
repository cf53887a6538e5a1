"""`heartbeats/`: what each daemon last said of its trials. No snapshot depends on them."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, get_args

import msgspec
from msgspec import Struct

from syncd.base.parallel import run_all
from syncd.status import State
from syncd.store.backends import Listed
from syncd.store.store import Store

_FOLDER = "heartbeats"
_NAME = re.compile(
    rf"(?P<own>(?P<writer>[\w-]+)\.(?P<root>[0-9a-f]{{16}}))"
    rf"(\.(?P<state>{'|'.join(get_args(State))})\.(?P<snapshot>[0-9]{{1,12}}))?"
)
_SECONDS_TO_OWN_A_TRIAL = 3600
_READS_AT_ONCE = 16


class Pulse(Struct, frozen=True, omit_defaults=True):
    """One trial."""

    state: State | None = None
    """None if no one has said, and nothing is being written."""

    moved: float = 0
    """Its last row, its last save or its start, by the node's clock."""

    waiting: int = 0
    """Items that the store lacks, and `waiting_size` is their bytes."""

    waiting_size: int = 0


class Heartbeat(Struct, frozen=True, kw_only=True):
    writer: str

    root: str
    """Where the daemon's root is in the store: its `--trial`, else ""."""

    time: float
    """By the node's clock."""

    every: float | None
    """Seconds to the next while a trial runs. None in a daemon's last."""

    snapshot: int
    """The newest that the daemon knew."""

    has_problems: bool = False
    trials: dict[str, Pulse] = {}


class Heard(NamedTuple):
    beat: Heartbeat

    time: float
    """By the store's clock."""


class Heartbeats:
    """Those of one store. For one thread."""

    def __init__(self, store: Store) -> None:
        self._backend = store._history.backend
        self._listed: list[Listed] = []
        self._read: dict[Listed, Heard | None] = {}

    def now(self) -> float:
        """By the store's clock, as far as the last listing has shown it."""
        return max([self._backend.now(), *(item.time for item in self._listed)])

    def read(self, owners: Iterable[tuple[str, str]]) -> list[Heard]:
        """`owners` pairs writers with their trials. Only what has changed is fetched again."""
        self._list()
        known = {_name_of(*owner): owner for owner in owners}
        for item in self._listed:
            owner = known.get(_parse(item)["own"])
            if owner and (heard := _told_by_name(item, *owner)):
                self._read[item] = heard
        unread = [item for item in self._listed if item not in self._read]
        self._read |= zip(unread, run_all(self._fetch, unread, _READS_AT_ONCE), strict=True)
        self._read = {item: self._read[item] for item in self._listed}
        return [heard for heard in self._read.values() if heard]

    def take_up(self, writer: str, root: str, owners: Collection[str]) -> Heartbeat | None:
        """The last that an earlier daemon of this writer and root left, before it is replaced.

        Deletes those of writers that are not among the `owners` of trials, so that none pile up.
        """
        self._list()
        wanted, now = {*map(_plain, (writer, *owners))}, self.now()
        for item in self._listed:
            if _parse(item)["writer"] not in wanted and now - item.time > _SECONDS_TO_OWN_A_TRIAL:
                self._backend.delete(f"{_FOLDER}/{item.name}")
        self._listed = [i for i in self._listed if _parse(i)["own"] == _name_of(writer, root)]
        if not (last := max(self._listed, key=lambda item: item.time, default=None)):
            return None
        heard = _told_by_name(last, writer, root) or self._fetch(last)
        return heard.beat if heard else None

    def write(self, beat: Heartbeat) -> None:
        """One request, and one more when the name changes. Call `take_up` first."""
        name = _name_of(beat.writer, beat.root) + _ending_of(beat)
        # The standard encoder, because it can write the names that are not UTF-8.
        self._backend.write(f"{_FOLDER}/{name}", json.dumps(msgspec.to_builtins(beat)).encode())
        earlier, self._listed = self._listed, [Listed(name, 0, 0)]
        for item in earlier:
            if item.name != name:
                self._backend.delete(f"{_FOLDER}/{item.name}")

    def _list(self) -> None:
        self._listed = [item for item in self._backend.list(_FOLDER) if _NAME.fullmatch(item.name)]

    def _fetch(self, item: Listed) -> Heard | None:
        """None if it is gone or damaged. The trials that it spoke of are then unknown."""
        try:
            fields = json.loads(self._backend.read(f"{_FOLDER}/{item.name}"))
            beat = msgspec.convert(fields, Heartbeat)
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            return None
        return Heard(beat, item.time or beat.time)


def _plain(writer: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]", "_", writer)


def _name_of(writer: str, root: str) -> str:
    return f"{_plain(writer)}.{hashlib.blake2b(os.fsencode(root), digest_size=8).hexdigest()}"


def _parse(item: Listed) -> re.Match[str]:
    found = _NAME.fullmatch(item.name)
    assert found
    return found


def _ending_of(beat: Heartbeat) -> str:
    """A job of one trial that ends with all stored says so in the name.

    One listing then tells how the thousand tasks of an array have ended.
    """
    pulse = beat.trials.get(beat.root, Pulse())
    is_plain = beat.every is None and len(beat.trials) == 1 and not beat.has_problems
    return (
        f".{pulse.state}.{beat.snapshot}" if is_plain and pulse.state and not pulse.waiting else ""
    )


def _told_by_name(item: Listed, writer: str, root: str) -> Heard | None:
    if not (found := _parse(item))["state"] or not item.time:
        return None
    trials = {root: msgspec.convert({"state": found["state"]}, Pulse)}
    snapshot = int(found["snapshot"])
    beat = Heartbeat(
        writer=writer, root=root, time=item.time, every=None, snapshot=snapshot, trials=trials
    )
    return Heard(beat, item.time)
