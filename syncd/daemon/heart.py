"""Tells the store how the trials are doing, so that they can be watched from anywhere."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from syncd.base.paths import join
from syncd.base.threads import in_thread, repeat, wait_until
from syncd.base.timing import Deadline
from syncd.capture.scanner import Scanner
from syncd.capture.view import TrialView
from syncd.capture.writers import Writers
from syncd.config.settings import Settings
from syncd.errors import SyncdError
from syncd.metrics.readers import Catalog, describe
from syncd.snapshotter import SnapshotPipeline
from syncd.status import State, Status
from syncd.store import Store, Writer
from syncd.store.heartbeats import Heartbeat, Heartbeats, Pulse

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_SECONDS_FOR_THE_LAST = 3.0


class _Said(NamedTuple):
    state: State | None = None
    at: float = 0


class _Seen(NamedTuple):
    view: TrialView

    moved: float
    """When it last logged or saved."""

    newest_log: str | None


class Heart:
    """Beats once a period while a trial runs or there is news, and once at the end. Thread-safe.

    A daemon that sees no trial move, and is told of none, never makes a request.
    """

    def __init__(
        self,
        settings: Settings,
        scanner: Scanner,
        catalog: Catalog,
        snapshots: SnapshotPipeline | None,
    ) -> None:
        self._settings, self._scanner, self._catalog = settings, scanner, catalog
        self._snapshots = snapshots
        self._writers = Writers(settings.root)
        self._every = settings.timings.heartbeat
        self._started = time.time()
        self._said: dict[str, _Said] = {}
        self._outcomes: dict[str, _Said] = {}
        self._job, self._job_began = _Said(), math.inf
        self._seen: dict[str, _Seen] = {}
        self._looked_at: object = None
        self._has_ended = self._is_a_sweep = False
        self._joined: tuple[Store, Heartbeats] | None = None
        self._earlier: Heartbeat | None = None
        self._sent: dict[str, Pulse] = {}
        self._beating = threading.Lock()

    def start(self, until: threading.Event) -> None:
        if self._snapshots and not self._settings.once:
            repeat("heart", self._tick, until, min(_LOOK_SECONDS, self._every))

    def announce(self, directory: str, state: State) -> None:
        self._said = {**self._said, directory: _Said(state, time.time())}

    def announce_job(self, state: State, began: float) -> None:
        """The state of the root, and of the trials that have moved since the job began."""
        self._job_began, self._job = began, _Said(state, time.time())

    def finish(self, deadline: Deadline) -> None:
        """The trainer has ended well. Its node may go away before the next beat is due."""
        if not self._job.state:  # a job has the last word itself
            self._beat_now(deadline, lambda: self._beat("finished"))

    def end(self, status: Status, deadline: Deadline, *, crashed: bool) -> None:
        """`status` is that of the last pass."""
        outcome: State | None = "failed" if crashed and not self._job.state else None
        self._beat_now(deadline, lambda: self._beat(outcome, status))

    def _beat_now(self, deadline: Deadline, beat: Callable[[], bool]) -> None:
        if self._snapshots and not self._snapshots.error:
            patience = Deadline(_SECONDS_FOR_THE_LAST, within=[deadline])
            beaten = in_thread("heart", beat)
            if not wait_until(beaten.done, patience.is_over) or beaten.exception():
                log.debug("the store was not told how the trials have ended")

    def _tick(self) -> float:
        """While there is no news it only compares."""
        news = self._scanner.views, self._said, self._job
        is_busy = any(pulse.state == "running" or pulse.waiting for pulse in self._sent.values())
        if (is_busy or news != self._looked_at) and self._snapshots and self._snapshots.writer:
            try:
                has_beaten = self._beat()
            except SyncdError as error:  # the snapshotter reports what is wrong with the store
                log.debug("no heartbeat has reached the store: %s", error)
                return self._every / 5
            self._looked_at = news
            if has_beaten or is_busy:
                return self._every
            if self._sent:  # asking each trial for its state is worth no more
                return self._every / 10
        return min(_LOOK_SECONDS, self._every)

    def _beat(self, outcome: State | None = None, last: Status | None = None) -> bool:
        """Tells whether there was reason to. `outcome` is how the trials that run have ended."""
        snapshots, root = self._snapshots, self._settings.trial or ""
        with self._beating:
            if not (snapshots and (writer := snapshots.writer)) or self._has_ended:
                return False
            self._has_ended = last is not None
            if not (self._sent or self._said or self._job.state or self._has_seen_work()):
                return False
            heartbeats = self._join(snapshots.store, writer)
            now, head, status = time.time(), writer.head.id, last or snapshots.status()
            self._look()
            if outcome:
                running = (name for name in self._seen if self._state(name) == "running")
                self._outcomes |= dict.fromkeys(running, _Said(outcome, now))
            pulses = self._pulses(status)
            runs = any(pulse.state == "running" for pulse in pulses.values())
            if not (last or runs or pulses != self._sent):
                return False
            beat = Heartbeat(
                writer=writer.name,
                root=root,
                time=now,
                every=None if last else self._every,
                snapshot=head,
                has_problems=bool(status.problems),
                trials=pulses,
            )
            heartbeats.write(beat)
            self._sent = pulses
            return True

    def _join(self, store: Store, writer: Writer) -> Heartbeats:
        if not self._joined or self._joined[0] is not store:  # it is opened anew after a loss
            records = writer.head.trials().values()
            owners = {owner.writer for record in records for owner in record.owners.values()}
            heartbeats = Heartbeats(store)
            self._earlier = heartbeats.take_up(writer.name, self._settings.trial or "", owners)
            self._joined = store, heartbeats
        return self._joined[1]

    def _has_seen_work(self) -> bool:
        """A single pass watches no one work."""
        self._look()
        is_watching = not self._settings.once
        return is_watching and any(seen.moved >= self._started for seen in self._seen.values())

    def _look(self) -> None:
        earlier = self._seen
        self._seen = {
            name: earlier[name]
            if name in earlier and earlier[name].view is view
            else self._see(view)
            for name, view in self._scanner.views.items()
        }
        self._is_a_sweep = sum(seen.moved >= self._job_began for seen in self._seen.values()) > 1

    def _see(self, view: TrialView) -> _Seen:
        start = len(view.directory) + bool(view.directory)
        logs = {
            path: stamp.mtime_ns
            for path in view.growing
            if self._catalog.is_metrics(path[start:]) and (stamp := view.stamp(path))
        }
        saves = (stamp.mtime_ns for item in view.checkpoints() for stamp in item.stamps.values())
        moved = max([*logs.values(), *saves], default=0) / 1e9
        return _Seen(view, moved, max(logs, key=logs.__getitem__, default=None))

    def _pulses(self, status: Status) -> dict[str, Pulse]:
        items, sizes = Counter[str](), Counter[str]()
        for item in status.waiting:
            items[item.trial] += 1
            sizes[item.trial] += item.size
        pulses = {}
        for directory, seen in self._seen.items():
            name, state = self._name(directory), self._state(directory)
            said = self._said_of(directory)
            moved = max(seen.moved, said.at if said.state == "running" else 0)
            if state == "running" and self._has_ended:
                state = "paused" if self._job.state else None
            if state or items[name] or seen.moved >= self._started:
                pulses[name] = Pulse(state, moved, items[name], sizes[name])
        for directory, said in self._said.items():  # a trial may hang before it has any file
            if directory not in self._seen and (self._settings.root / directory).is_dir():
                is_cut_short = self._has_ended and said.state == "running"
                pulses[self._name(directory)] = Pulse(None if is_cut_short else said.state, said.at)
        return pulses

    def _state(self, directory: str) -> State | None:
        """The first that knows: the trainer's callback, our caller, the files, the kernel."""
        seen, said = self._seen[directory], self._said_of(directory)
        outcome = self._outcomes.get(directory)
        if outcome and outcome.at >= max(seen.moved, said.at):
            return outcome.state
        if not (seen.moved or said.state):
            return None
        told = describe(seen.view.as_trial(self._settings.root, self._settings.trial))
        if told.announced not in (None, "running"):
            return told.announced
        has_ended = told.state not in (None, "running")
        # The job speaks for all its trials, and of a sweep each ends in its own time.
        is_one_of_many = self._job.state and (told.trial_id or self._is_a_sweep)
        if said.state and not (has_ended and is_one_of_many):
            return said.state
        if has_ended:
            return told.state
        if seen.moved >= self._started:
            is_fresh = time.time() - seen.moved < self._every
            path = seen.newest_log
            is_open = not is_fresh and path and self._writers.is_written(self._scanner.root, path)
            return "running" if is_fresh or is_open else None
        earlier = self._earlier
        pulse = earlier.trials.get(self._name(directory)) if earlier else None
        is_valid = earlier and pulse and pulse.state != "running" and seen.moved <= earlier.time
        return pulse.state if pulse and is_valid else None

    def _said_of(self, directory: str) -> _Said:
        is_the_jobs = not directory or self._seen[directory].moved >= self._job_began
        said = self._said.get(directory, _Said())
        return self._job if is_the_jobs and self._job.at > said.at else said

    def _name(self, directory: str) -> str:
        return join(self._settings.trial or "", directory)
