"""One experiment's use of the cluster, from the callback's first hook to its last."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable

import ray

import syncd
from syncd.base import Deadline, Timings, spawn
from syncd.errors import SyncdError
from syncd.store import Change, Snapshot, is_under
from syncd_ray.cluster import driver_files
from syncd_ray.cluster.agent import AgentReport, Spot
from syncd_ray.cluster.driver_state import Hosted, driver_state_of
from syncd_ray.cluster.fleet import Fleet
from syncd_ray.cluster.kv import ClusterKv, Host, Part
from syncd_ray.cluster.pace import Pace
from syncd_ray.cluster.place import EXPERIMENT_NOTE, Place, this_node
from syncd_ray.cluster.publisher import Publisher
from syncd_ray.cluster.registry import CheckpointRegistry, Save
from syncd_ray.cluster.uploading import PUBLISHER_RANK, PUBLISHER_WRITER
from syncd_ray.log import Once, log

_TICK_SECONDS = 0.1
_TIMINGS = Timings()
_SECONDS_TO_HEAR_OF_A_NODE = 120.0
_SECONDS_TO_TIDY_UP = 20.0
_SECONDS_FOR_THE_DAEMON = 2.0


class Session:
    """Directs the agents and publishes their parts, on a thread each so that neither waits.

    The constructor joins the store, and raises `SyncdError` if it cannot.
    """

    def __init__(
        self,
        place: Place,
        name: str,
        *,
        is_train: bool,
        experiment: str | None,
        spot: Spot | None = None,
    ) -> None:
        self.place = place
        self.lock = threading.Condition()
        """Guards the registry."""

        self.losses: list[str] = []
        """The checkpoints that were lost with their nodes."""

        self._host = Host(this_node(), os.getpid(), is_train)
        self._driver = driver_state_of(place.store, name)
        self._kv = ClusterKv(place)
        self._fleet = Fleet(place, spot)
        self.registry = CheckpointRegistry(place.keep_local, self._kv.publish)
        store = place.open_store()
        self._writer = store.writer(PUBLISHER_WRITER + uuid.uuid4().hex[:8], experiment=experiment)
        place.check_name(self._writer.head, name)
        notes = {EXPERIMENT_NOTE: name}
        claim = Change("", notes=notes, take_over=True, restored=True, rank=PUBLISHER_RANK)
        head = self._writer.commit([claim]).snapshot
        self.root = place.root(self._writer.experiment)
        place.make(self.root)
        driver_files.bring_up_to_date(self.root, store, head)
        self._kv.clear()
        self._inherit(head)
        self._publisher = Publisher(
            self._writer, self.registry, self.lock, self._driver, self._unsealed_paths
        )
        self._failures: dict[str, str] = {}
        self._progress: dict[str, int] = {}
        self._crowded: set[str] = set()
        self._once = Once()
        self._is_over = threading.Event()
        self._director: threading.Thread | None = None

    def start(self, daemon: syncd.DaemonProcess) -> None:
        """The daemon has the logs and the runs."""
        driver, publisher = self._driver, self._publisher
        publisher.pace = Pace(daemon.settings.interval, daemon.request_pass)
        publisher.on_stored = daemon.refer
        driver.root, driver.writer = self.root, self._writer
        driver.session = Hosted(self._kv, self._host, self._delete)
        self._kv.open(self._host)
        self._director = spawn("fleet", self._repeat, self._direct)
        spawn("publisher", self._repeat, self._publisher.step)

    def seal(self, path: str, marker: bytes = b"") -> None:
        """Ray says that every worker has written its part of this checkpoint."""
        with self.lock:
            # A worker of Train runs ahead, and may have begun its next save under the same name.
            oldest: dict[tuple[str, str], Part] = {}
            for part in self._kv.unsealed():
                if is_under(part.path, path) and not part.is_file:
                    oldest.setdefault((part.process, part.path), part)
            if oldest:
                self._add(path, list(oldest.values()))
            if marker and (save := self.registry.current(path)):
                save.marker = marker

    def abandon(self, top: str) -> None:
        """Whoever was writing a checkpoint under this directory has ended."""
        with self.lock:
            for part in self._kv.unsealed():
                if is_under(part.path, top) and not part.is_file:
                    self._kv.withdraw(part)
                    self.registry.discard([part])

    def wait_for_its_fate(self, save: Save) -> None:
        """Until it is stored or lost, or the nodes that must send it have shown that they live.

        Ray can learn of a worker's death before it learns of its node's.
        """
        since = time.monotonic()

        def is_clear() -> bool:
            return all(self._fleet.has_answered(p.node, since) for p in self.registry.unsent(save))

        with self.lock:
            self.lock.wait_for(is_clear, _SECONDS_TO_HEAR_OF_A_NODE)

    def hurry(self) -> None:
        """From now on nothing waits for a round. Safe in a signal handler."""
        self._publisher.is_draining = True

    def drain(self, deadline: Deadline) -> None:
        """Wait until all is stored, or cannot be, or the uploads make no progress."""
        self.abandon("")
        self.hurry()
        with self.lock:
            self._seal_files()
            give_up = deadline.or_stalled(
                lambda: (self._publisher.commits, dict(self._progress)), _TIMINGS.without_progress
            )
            while not self._publisher.is_done and not give_up():
                self.lock.wait(_TICK_SECONDS)

    def close(self, deadline: Deadline) -> list[str]:
        """Call `drain` first. Returns a line for each thing that is not safe."""
        with self.lock:
            problems = self._problems()
            self._publisher.is_ending = True
            self.registry.evict_all()
            patience = min(_SECONDS_TO_TIDY_UP, deadline.left)
            self.lock.wait_for(self._is_tidy, 0 if problems else patience)
        self._is_over.set()
        if self._director:  # the publisher may be in a request that hangs
            self._director.join()
        self._driver.session = None
        with contextlib.suppress(Exception):  # the script may have shut Ray down
            self._fleet.close()
            self._kv.clear()
        return problems

    def forget_local_files(self) -> None:
        """All is safe, so later reads can see what other drivers add to the store."""
        self._driver.forget()

    def _is_tidy(self) -> bool:
        return self._publisher.is_tidy and self.registry.untidy_nodes() <= self._fleet.dead

    def _problems(self) -> list[str]:
        lines = [
            f"{save.path} is not stored; it is in {self.place.describe_part(part.node, part.id)}"
            for save in self.registry.pending
            if save.deleted_at is None
            for part in save.parts
        ]
        if not self._publisher.has_stored_the_state:
            lines.append("Ray's last state is not stored, so a restore starts from an earlier one")
        causes = [*self._failures.values(), *self._fleet.problems.values()]
        return [*causes, *lines] if lines else []

    def _inherit(self, head: Snapshot) -> None:
        for trial, record in head.trials().items():
            by_age = sorted(record.checkpoints.items(), key=lambda c: (c[1].snapshot, c[0]))
            for path in (path for path, checkpoint in by_age if checkpoint.kind == "ray"):
                self.registry.inherit(path, trial)

    def _add(self, path: str, parts: list[Part]) -> None:
        trial = "" if self._host.is_train or "/" not in path else path.partition("/")[0]
        self.registry.add(path, trial, parts)
        for part in parts:  # only now, so that a reader always finds one or the other
            self._kv.withdraw(part)

    def _delete(self, path: str) -> None:
        with self.lock:
            self.registry.delete(path)

    def _unsealed_paths(self) -> set[str]:
        return {part.path for part in self._kv.unsealed()}

    def _seal_files(self) -> set[str]:
        """Returns the nodes on which checkpoints are being written."""
        parts = self._kv.unsealed()
        for part in parts:
            if part.is_file:
                self._add(part.path, [part])
        return {part.node for part in parts}

    # The two threads

    def _repeat(self, step: Callable[[], None]) -> None:
        name = threading.current_thread().name
        pause = 0.0
        while not self._is_over.wait(pause):
            if not ray.is_initialized():  # after an interrupt; any call would start Ray again
                self._driver.session = None
                return
            try:
                step()
                self._failures.pop(name, None)
                pause = _TICK_SECONDS
            except Exception as error:  # noqa: BLE001 - the next step may get through
                self._failures[name] = str(error) if isinstance(error, SyncdError) else repr(error)
                if not self._is_over.is_set():
                    self._once.warn(f"checkpoints wait on their nodes: {self._failures[name]}")
                pause = _TIMINGS.store_retry

    def _direct(self) -> None:
        registry, fleet = self.registry, self._fleet
        fleet.survey()
        with self.lock:
            being_written = self._seal_files()
            for verb, path in self._kv.requests():
                {"want": registry.want, "delete": registry.delete, "amend": registry.amend}[verb](
                    path
                )
            for node, report in fleet.reports():
                self._hear(node, report)
            self._lose(lambda part: part.node in fleet.dead, "{} died")
            registry.rescue(fleet.draining)
            orders, holding = registry.orders(), being_written | registry.holders()
            self.lock.notify_all()
        fleet.send(orders, holding)

    def _hear(self, node: str, report: AgentReport) -> None:
        self.registry.hear(node, report)
        self._progress[node] = report.progress
        self._lose(lambda part: part.id in report.missing, "it vanished from the disk of {}")
        is_crowded = report.is_short_of_space and self.registry.will_make_room(node)
        if is_crowded != (node in self._crowded):
            self._crowded ^= {node}
            self._kv.set_crowded(node, is_crowded=is_crowded)
            if is_crowded:
                where = self._fleet.describe(node)
                self._once.warn(f"the disk of {where} is nearly full, so saves wait for uploads")

    def _lose(self, is_lost: Callable[[Part], bool], cause: str) -> None:
        for save, part in self.registry.lose(is_lost):
            self.losses.append(save.path)
            why = cause.format(self._fleet.describe(part.node))
            log.warning("syncd: %s is lost: %s before it was stored", save.path, why)


def share_grace(daemon: syncd.DaemonProcess, grace: float | None) -> Deadline:
    """Starts the daemon's grace, and gives the part of it in which a session has to end."""
    if grace is not None:
        daemon.hurry(grace)
    return Deadline(within=[Deadline(grace)], margin=_SECONDS_FOR_THE_DAEMON)
