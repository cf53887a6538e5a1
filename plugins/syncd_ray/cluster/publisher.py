"""Commits whole checkpoints, Ray's state once the store has all that it names, and deletions."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from syncd.capture import COMPLETE_MARKER
from syncd.errors import StoreError
from syncd.store import PARTS, Change, Checkpoint, Entry, File, Rejection, Snapshot, Writer
from syncd_ray import markers
from syncd_ray.cluster.driver_state import DriverState, StateFile
from syncd_ray.cluster.pace import Pace
from syncd_ray.cluster.registry import CheckpointRegistry, Save
from syncd_ray.cluster.uploading import PUBLISHER_RANK, STAGING, Bytes, staged
from syncd_ray.log import log


@dataclass(frozen=True)
class _State:
    files: Mapping[str, StateFile]
    names: frozenset[str]
    """The checkpoints that Ray would look for if it were restored from it."""

    seen_at: int


_NO_STATE = _State({}, frozenset(), 0)


class Publisher:
    """One thread calls `step`. `lock` guards the registry, and is not held during a request."""

    def __init__(
        self,
        writer: Writer,
        registry: CheckpointRegistry,
        lock: threading.Condition,
        driver: DriverState,
        unsealed: Callable[[], Collection[str]],
    ) -> None:
        self.pace = Pace()
        self.on_stored: Callable[[str, str, int | None], None] = lambda *_: None
        """Is told the trial, path and step of each checkpoint."""

        self.is_draining = False
        self.is_ending = False
        """Ray has written its last state."""

        self.is_tidy = False
        """Since `is_ending`, a step has found nothing to do."""

        self.is_displaced = False
        self.commits = 0
        self._is_state_due = self._is_round_open = False
        self._commit_by = math.inf
        self._writer = writer
        self._registry = registry
        self._lock = lock
        self._driver = driver
        self._unsealed = unsealed
        self._kind = markers.ray_kind()
        self._seen: Mapping[str, StateFile] | None = None
        self._newest = self._stored = self._parse(self._pointers_in(writer.head)) or _NO_STATE
        self._held: _State | None = None
        """The state that is next to be stored. A newer one does not take its place, or uploads
        that always lag would let none through."""

    @property
    def has_stored_the_state(self) -> bool:
        return self._seen is self._driver.state and self._newest is self._stored

    @property
    def is_done(self) -> bool:
        """No further step would change anything. Ask under the lock."""
        is_hopeless = self._seen is self._driver.state and self._is_outdated(self._newest)
        is_busy = self._registry.pending or self._registry.to_erase
        return self.is_displaced or (not is_busy and (self.has_stored_the_state or is_hopeless))

    def step(self) -> None:
        """After a `SyncdError` the next call makes up for it."""
        if self.is_displaced:
            raise StoreError("another driver has taken the experiment over")
        if (files := self._driver.state) is not self._seen:
            self._newest = (self._parse(files) if files else None) or self._newest
            self._seen = files
        registry, is_ending = self._registry, self.is_ending
        with self._lock:
            self._begin_round()
            state = self._state_to_store()
            states = (self._stored, self._newest, self._held or _NO_STATE)
            named = frozenset().union(*(each.names for each in states))
            registry.collect(named, None if is_ending else self._newest.seen_at)
            saves, erased = registry.ready(), dict(registry.to_erase)
            if not self._is_time(saves, state):
                return
        head = self._writer.refresh() if saves or is_ending else self._writer.head
        for save in [s for s in saves if not all(head.lookup(staged(p.id)) for p in s.parts)]:
            saves.remove(save)
            state = None if state and save.path in state.names else state
            with self._lock:
                registry.unstage(save)
        self._commit(head, erased, saves, state)
        self._is_round_open, self._commit_by = False, math.inf
        self.is_tidy = is_ending and not (erased or saves or state)

    def _begin_round(self) -> None:
        registry = self._registry
        last = (
            registry.tick() if self.is_draining else self.pace.next_round(registry.newest_waiting)
        )
        if last is not None:
            registry.release(last)
            self._is_state_due = self._is_round_open = True

    def _is_time(self, saves: list[Save], state: _State | None) -> bool:
        """A round makes one commit, unless an upload is slow. Deletions go along with any."""
        if self.is_draining or self.is_ending or any(save.is_wanted for save in saves):
            return True
        if not (saves or state or self._is_round_open):
            return False
        self._commit_by = min(self._commit_by, time.monotonic() + self.pace.linger)
        return not self._registry.is_sending or time.monotonic() >= self._commit_by

    def _commit(
        self, head: Snapshot, erased: Mapping[str, str], saves: list[Save], state: _State | None
    ) -> None:
        assemblies = [self._assembly(head, save) for save in saves]
        # The state falls with any checkpoint that this commit rejects.
        last = dict(zip((save.path for save in saves), assemblies, strict=True)).values()
        needs = {path: entry.version for each in last for path, entry in each.put.items()}
        changes = [
            *(Change(trial, delete=[path]) for path, trial in erased.items()),
            *assemblies,
            *([Change("", self._upload(state.files), expects=needs)] if state else []),
            *([Change("", delete=orphans)] if (orphans := self._orphans(head)) else []),
        ]
        if not changes:
            return
        commit = self._writer.commit(
            [replace(change, rank=PUBLISHER_RANK, restored=True) for change in changes]
        )
        self.is_displaced |= Rejection.DISPLACED in commit.rejected.values()
        self.commits += commit.created
        accepted = iter([at not in commit.rejected for at in range(len(changes))])
        with self._lock:
            for path in erased:
                if next(accepted):
                    self._registry.erased(path)
            for save in saves:
                if next(accepted):
                    self._registry.stored(save)
                    if not save.is_file:
                        self.on_stored(save.trial, save.path, self._step_of(save))
                    log.debug("syncd: snapshot %d has %s", commit.snapshot.id, save.path)
            if state and next(accepted):
                self._stored, self._held = state, None
                self._is_state_due = False
            self._lock.notify_all()
        for rejection in commit.rejected.values():
            raise StoreError(f"a commit was refused, since {rejection.value}")

    def _assembly(self, head: Snapshot, save: Save) -> Change:
        """Of a file that several workers have written, the first part's counts."""
        put: dict[str, Entry] = {}
        for part in reversed(save.parts):
            top = staged(part.id)
            put |= {part.path + path.removeprefix(top): entry for path, entry in head.subtree(top)}
        if save.marker:
            content = self._writer.upload(Bytes(save.marker))
            put[f"{save.path}/{COMPLETE_MARKER}"] = File(0o644, time.time_ns(), content)
        checkpoint = Checkpoint("ray", self._step_of(save))
        return Change(
            save.trial,
            put,
            delete=[save.path, *(staged(part.id) for part in save.parts)],
            checkpoints={} if save.is_file else {save.path: checkpoint},
        )

    def _step_of(self, save: Save) -> int | None:
        return self._kind.step(save.path.rpartition("/")[2])

    def _state_to_store(self) -> _State | None:
        registry = self._registry
        held = self._held or (self._newest if self._newest is not self._stored else None)
        if held is None or not self._is_state_due:
            return None
        if self._is_outdated(held):
            self._held, registry.awaited = None, ()  # Ray will write one that knows of the loss
            return None
        self._held, registry.awaited = held, held.names
        absent = {path for path in held.names if not registry.current(path)}
        if absent and not absent.isdisjoint(self._unsealed()):
            return None
        arriving = {save.path for save in registry.ready()}
        return held if all(map(registry.is_stored, held.names - absent - arriving)) else None

    def _is_outdated(self, state: _State) -> bool:
        registry = self._registry
        absent = (path for path in state.names if not registry.current(path))
        return any(registry.gone_at.get(path, 0) > state.seen_at for path in absent)

    def _upload(self, files: Mapping[str, StateFile]) -> dict[str, Entry]:
        return {
            name: File(0o644, file.mtime_ns, self._writer.upload(Bytes(file.content)))
            for name, file in files.items()
            if file is not self._stored.files.get(name)
        }

    def _orphans(self, head: Snapshot) -> list[str]:
        """Staged parts of saves that were dropped, or that an earlier driver did not finish."""
        found = [f"{PARTS}/{name}" for name in head.list(PARTS) if name.startswith(STAGING)]
        with self._lock:
            needed = {staged(part.id) for save in self._registry.pending for part in save.parts}
        return [path for path in found if path not in needed]

    def _pointers_in(self, snapshot: Snapshot) -> dict[str, StateFile]:
        pointers = {}
        for name in sorted(filter(self._kind.is_pointer, snapshot.list()))[-1:]:
            with snapshot.open(name) as file:
                pointers[name] = StateFile(file.read(), 0)
        return pointers

    def _parse(self, files: Mapping[str, StateFile]) -> _State | None:
        """None if Ray has copied its state while it was rewriting it, or has written none yet."""
        seen_at, names = self._registry.tick(), None
        # Tune restores from the greatest name, and copies those of earlier drivers along.
        for name in sorted(filter(self._kind.is_pointer, files))[-1:]:
            with contextlib.suppress(ValueError):
                json.loads(files[name].content)
                names = frozenset(self._kind.pointed_to(files[name].content))
        return None if names is None else _State(files, names, seen_at)
