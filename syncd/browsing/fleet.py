"""How the trials in stores are doing, for someone who has nothing but the stores."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from syncd.base import paths
from syncd.browsing.position import position_by_name
from syncd.browsing.progress import Log, Progress, ProgressReader, logs_of
from syncd.browsing.stores import Stores
from syncd.capture.checkpoints.resume import Head
from syncd.capture.recognition import Kinds
from syncd.metrics.readers import Catalog
from syncd.metrics.readers.huggingface import STATE_FILE
from syncd.metrics.readers.names import natural_order
from syncd.snapshotter.lineage import Contents, Lineage
from syncd.snapshotter.ranks.naming import rank_of
from syncd.snapshotter.stored import Stored
from syncd.status import State
from syncd.store import File, NoSnapshotError, Snapshot, Store, TrialRecord
from syncd.store.filesystem import url_of
from syncd.store.heartbeats import Heard, Heartbeat, Heartbeats, Pulse
from syncd.store.records import Summary

TrialState = State | Literal["silent", "unknown"]

_BEATS_TO_SILENCE = 2.2  # one may be lost, and the next late
_BEATS_TO_A_STALL = 2
_SECONDS_OF_DOUBT = 2  # stores round their times
_KINDS_THAT_COUNT_STEPS = frozenset({"huggingface", "deepspeed", "orbax"})
_WORST_FIRST = ("silent", "hung", "failed", "running", "paused", "unknown", "finished")


class StoredCheckpoint(Struct, frozen=True):
    path: str
    step: int | None
    url: str


class Risk(Struct, frozen=True):
    """What is lost if the node is, or was lost with it."""

    steps: int | None = None
    """Logged since the checkpoint was saved, and `seconds` is the time that they took."""

    seconds: float | None = None

    waiting: int = 0
    """Items that the daemon last said the store lacks, and `waiting_size` is their bytes."""

    waiting_size: int = 0

    is_all: bool = False
    """The daemon's last pass vouches that there is no more. Otherwise these are the least."""


class FleetTrial(Struct, frozen=True, kw_only=True):
    """Ages are seconds, by the store's clock."""

    store: str
    name: str
    state: TrialState

    hung: bool = False
    """It is running, and at its last heartbeat had done nothing for long."""

    node: str | None = None
    heartbeat_age: float | None = None

    idle: float | None = None
    """Since its last row, its last save or its start."""

    step: int | None = None
    step_age: float | None = None
    checkpoint: StoredCheckpoint | None = None
    at_risk: Risk = Risk()
    metric: str | None = None
    curve: tuple[float | None, ...] = ()

    @property
    def condition(self) -> str:
        return "hung" if self.hung else self.state

    @property
    def has_left_files(self) -> bool:
        return self.state != "running" and bool(self.at_risk.waiting)

    @property
    def is_unwell(self) -> bool:
        return self.condition in ("silent", "hung", "failed") or self.has_left_files


class FleetView(Struct, frozen=True, kw_only=True):
    """What `syncd status STORE --json` prints."""

    url: str

    stores: dict[str, int | None] = {}
    """The newest snapshot of each."""

    counts: dict[str, int] = {}
    """Of all trials, by state, with the hung apart from the running."""

    problems: tuple[str, ...] = ()

    trials: tuple[FleetTrial, ...] = ()
    """The worst first."""


@dataclass(frozen=True, slots=True)
class _Sighting:
    """All that is known of a trial before any of its files is read."""

    trial: FleetTrial
    logs: list[Log]
    save: Head | None

    now: float
    """By the clock of the trial's node."""


class Fleet:
    """Each look fetches only what has changed. `stall` is the idle time that counts as hung."""

    def __init__(
        self, stores: Stores, top: str = "", metric: str | None = None, stall: float | None = None
    ) -> None:
        self._stores, self._top, self._metric, self._stall = stores, top, metric, stall
        self._catalog, self._kinds = Catalog(), Kinds()
        self._watchers: dict[Store, _Watcher] = {}

    def look(self, most: int | None = None) -> FleetView:
        """Only the logs of the first `most` trials are read."""
        surveys, failures = self._stores.ask(lambda store: self._watcher(store).survey(self._top))
        seen = sorted((each for survey in surveys.values() for each in survey), key=_urgency)
        shown = defaultdict(list)
        for sighting in seen[:most]:
            shown[sighting.trial.store].append(sighting)
        detailed, more_failures = self._stores.ask(
            lambda store: self._watcher(store).with_progress(shown[store.url], len(seen[:most]))
        )
        trials = {(t.store, t.name): t for of_store in detailed.values() for t in of_store}
        counts = Counter(sighting.trial.condition for sighting in seen)
        return FleetView(
            url=self._stores.top.url,
            stores={store.url: self._watchers[store].newest for store in surveys},
            counts={
                condition: counts[condition] for condition in _WORST_FIRST if counts[condition]
            },
            problems=tuple(map(str, (*failures, *more_failures))),
            trials=tuple(trials.get((s.trial.store, s.trial.name), s.trial) for s in seen[:most]),
        )

    def _watcher(self, store: Store) -> "_Watcher":
        if store not in self._watchers:
            reader = ProgressReader(self._catalog, self._metric)
            self._watchers[store] = _Watcher(store, self._catalog, self._kinds, reader, self._stall)
        return self._watchers[store]


def _urgency(sighting: _Sighting) -> tuple[bool, int, str, list[str | int]]:
    trial = sighting.trial
    place = _WORST_FIRST.index(trial.condition)
    return not trial.is_unwell, place, trial.store, natural_order(trial.name)


class _Watcher:
    """Of one store."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        kinds: Kinds,
        reader: ProgressReader,
        stall: float | None,
    ) -> None:
        self._store, self._catalog, self._kinds = store, catalog, kinds
        self._reader, self._stall = reader, stall
        self._heartbeats = Heartbeats(store)
        self._pointers: Contents = {}
        self._head: Snapshot | None = None
        self._records: Mapping[str, TrialRecord] = {}
        self._files: dict[str, tuple[list[Log], Head | None]] = {}
        self._changes: dict[str, Summary] = {}

    @property
    def newest(self) -> int | None:
        return self._head.id if self._head else None

    def survey(self, top: str) -> list[_Sighting]:
        with contextlib.suppress(NoSnapshotError):  # a job may beat before its first commit
            self._follow(self._store.snapshot(), top)
        owners = [(o.writer, name) for name, r in self._records.items() for o in r.owners.values()]
        about: dict[str, list[Heard]] = defaultdict(list)
        of_writers: dict[tuple[str, str], Heard] = {}
        for heard in sorted(self._heartbeats.read(owners), key=lambda heard: heard.time):
            of_writers[heard.beat.writer, heard.beat.root] = heard
            for name in heard.beat.trials:
                is_newer = self._changes.get(name, Summary()).id <= heard.beat.snapshot
                if name in self._records or is_newer:  # else it has been forgotten
                    about[name].append(heard)
        now, seen = self._heartbeats.now(), []
        for name in {*self._records, *about}:
            if paths.is_under(name, top):
                record = self._records.get(name, TrialRecord())
                roots = (name, *paths.ancestors(name))
                keys = ((owner.writer, root) for owner in record.owners.values() for root in roots)
                of_owners = [of_writers[key] for key in keys if key in of_writers]
                seen.append(self._sight(name, record, [*about[name], *of_owners], now))
        return [sighting for sighting in seen if not _is_a_mere_folder(sighting, seen)]

    def with_progress(self, sightings: list[_Sighting], among: int) -> list[FleetTrial]:
        if not (self._head and sightings):
            return []
        logs = {sighting.trial.name: sighting.logs for sighting in sightings}
        found = self._reader.read(self._head, logs, among)
        return [_with_progress(sighting, found[sighting.trial.name]) for sighting in sightings]

    def _follow(self, head: Snapshot, top: str) -> None:
        if head is self._head:
            return
        records = head.trials()
        apart = {*records, *(path for record in records.values() for path in record.checkpoints)}
        lineage = Lineage(self._kinds, Stored(head, ""), contents=self._pointers)
        files = {}
        for name in (name for name in records if paths.is_under(name, top)):
            folders = set(map(paths.parent_of, records[name].checkpoints))
            save = lineage.choose(lineage.heads(name, folders, lambda _: True))
            logs = logs_of(head, name, apart, self._catalog)
            if save and isinstance(state := head.lookup(f"{save.path}/{STATE_FILE}"), File):
                logs.append(Log(f"{save.path}/{STATE_FILE}"[len(name) :].lstrip("/"), state))
            files[name] = logs, save
        self._changes = {name: each for each in head.chain().values() for name in each.trials}
        self._head, self._records, self._files = head, records, files

    def _sight(self, name: str, record: TrialRecord, heard: list[Heard], now: float) -> _Sighting:
        logs, save = self._files.get(name, ([], None))
        moved = max([save.saved_ns if save else 0, *(log.file.mtime_ns for log in logs)]) / 1e9
        owner = record.owners.get(min(record.owners, default=0))
        trial = FleetTrial(
            store=self._store.url,
            name=name,
            state="unknown",
            node=_node_of(owner.writer) if owner else None,
            idle=max(0, now - moved) if moved else None,
            checkpoint=save
            and StoredCheckpoint(save.path, _step_of(save), url_of(self._store, save.path)),
        )
        change = self._changes.get(name, Summary())
        if not (word := _last_word(name, record, heard, moved, change.id)):
            return _Sighting(trial, logs, save, now)
        (beat, heard_at), pulse = word
        is_current = change.id <= beat.snapshot
        lead = heard_at - beat.time  # of the store's clock over the node's
        if change.writer == beat.writer:  # a commit is a sign of life too
            heard_at = max(heard_at, change.time + lead)
        moved = max(moved, pulse.moved)
        if not any(paths.name_of(log.path) != STATE_FILE for log in logs):
            # With no log, whatever it prints or writes between two saves is all there is.
            around = (self._changes.get(above) for above in (name, *paths.ancestors(name)))
            moved = max([moved, *(c.time for c in around if c and c.writer == beat.writer)])
        state: TrialState = pulse.state or "unknown"
        every = beat.every or math.inf
        if state == "running" and now - heard_at > _BEATS_TO_SILENCE * every:
            state = "silent"
        stall = self._stall or _BEATS_TO_A_STALL * every
        trial = replace(
            trial,
            state=state,
            # As of the heartbeat, or a trial would look hung on its way to being silent.
            hung=state == "running" and beat.time - moved >= stall,
            node=_node_of(beat.writer),
            heartbeat_age=max(0, now - heard_at),
            idle=max(0, now - lead - moved) if moved else None,
            at_risk=_left_behind(name, record, beat, heard, moved, is_current=is_current),
        )
        return _Sighting(trial, logs, save, now - lead)


def _last_word(
    name: str, record: TrialRecord, heard: Iterable[Heard], moved: float, changed_in: int
) -> tuple[Heard, Pulse] | None:
    """The heartbeat that counts for a trial. What it says is void if the trial has moved since."""

    def weight(each: Heard) -> tuple[bool, bool, float]:
        owner = record.owners.get(rank := rank_of(each.beat.writer))
        return not (owner and owner.has_displaced(each.beat.writer)), not rank, each.time

    for each in sorted(heard, key=weight, reverse=True):
        pulse = each.beat.trials.get(name)
        stands = changed_in <= each.beat.snapshot or moved <= each.beat.time + _SECONDS_OF_DOUBT
        if pulse and (pulse.state == "running" or stands):
            return each, pulse
        if moved > each.beat.time:
            is_ours = any(owner.writer == each.beat.writer for owner in record.owners.values())
            return (each, Pulse("running")) if is_ours and each.beat.every else None
    return None


def _left_behind(
    name: str,
    record: TrialRecord,
    main: Heartbeat,
    heard: Iterable[Heard],
    moved: float,
    *,
    is_current: bool,
) -> Risk:
    """Each rank speaks only for the files on its own node."""
    latest = {each.beat.writer: each.beat for each in sorted(heard, key=lambda each: each.time)}
    others = [latest.get(o.writer) for r, o in record.owners.items() if r != rank_of(main.writer)]
    beats = [main if is_current else None, *others]
    pulses = [
        beat.trials.get(name, Pulse())
        for beat in beats
        if beat is main or (beat and moved <= beat.time + _SECONDS_OF_DOUBT)
    ]
    return Risk(
        waiting=sum(pulse.waiting for pulse in pulses),
        waiting_size=sum(pulse.waiting_size for pulse in pulses),
        is_all=all(beat and _has_left_nothing(beat, name) for beat in beats),
    )


def _has_left_nothing(beat: Heartbeat, name: str) -> bool:
    return beat.every is None and not (beat.has_problems or beat.trials.get(name, Pulse()).waiting)


def _is_a_mere_folder(sighting: _Sighting, seen: list[_Sighting]) -> bool:
    """The root of a sweep is shown only if it says something that its trials do not."""
    trial = sighting.trial
    if sighting.logs or sighting.save or trial.has_left_files:
        return False
    inside = (
        s.trial for s in seen if s is not sighting and paths.is_under(s.trial.name, trial.name)
    )
    return any(trial.state in ("unknown", "finished", other.state) for other in inside)


def _with_progress(sighting: _Sighting, progress: Progress) -> FleetTrial:
    trial, save = sighting.trial, sighting.save
    steps = seconds = None
    if progress.step is not None and progress.time is not None:
        saved_at = trial.checkpoint.step if trial.checkpoint else 0
        if saved_at is not None and not progress.counts_epochs:
            steps = max(0, progress.step - saved_at)
        seconds = max(0, progress.time - save.saved_ns / 1e9) if save else None
    return replace(
        trial,
        step=progress.step,
        step_age=None if progress.time is None else max(0, sighting.now - progress.time),
        at_risk=replace(trial.at_risk, steps=steps, seconds=seconds),
        metric=progress.metric,
        curve=progress.curve,
    )


def _step_of(save: Head) -> int | None:
    """A bare number in a name may as well count epochs or saves."""
    if save.kind in _KINDS_THAT_COUNT_STEPS:
        return save.step
    return position_by_name(paths.name_of(save.path), save.step).step


def _node_of(writer: str) -> str:
    return writer.rpartition("-")[0] or writer
