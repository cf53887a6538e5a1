"""What this process itself has written, if it is Tune's driver or Train's controller."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from syncd.store import Writer
from syncd_ray.cluster.kv import ClusterKv, Host
from syncd_ray.cluster.place import Place


class StateFile(NamedTuple):
    content: bytes
    mtime_ns: int


class Hosted(NamedTuple):
    kv: ClusterKv
    host: Host
    delete: Callable[[str], None]


@dataclass
class DriverState:
    state: dict[str, StateFile] = field(default_factory=dict)
    """Ray's files at the top of the experiment. They name checkpoints that may yet be lost, so no
    other process must find them before the publisher has stored them. Replaced at each write."""

    root: Path | None = None
    """Has the other files, which the daemon stores."""

    writer: Writer | None = None
    """This and `root` outlast a session that could not store all."""

    session: Hosted | None = None

    _lock: threading.Lock = field(default_factory=threading.Lock)

    def find_session(self, place: Place) -> tuple[ClusterKv | None, Host | None]:
        if session := self.session:
            return session.kv, session.host
        return ClusterKv.of_session(place) or (None, None)

    def write_state(self, name: str, content: bytes) -> None:
        with self._lock:
            if name not in self.state or self.state[name].content != content:
                self.state = {**self.state, name: StateFile(content, time.time_ns())}

    def delete_state(self, name: str) -> None:
        with self._lock:
            self.state = {other: file for other, file in self.state.items() if other != name}

    def forget(self) -> None:
        """The store has it all."""
        self.state, self.root, self.writer = {}, None, None


_homes: dict[tuple[str, str], DriverState] = {}


def driver_state_of(store: str, name: str) -> DriverState:
    return _homes.setdefault((store, name), DriverState())
