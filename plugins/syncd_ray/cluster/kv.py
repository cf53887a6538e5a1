"""What the processes of a job tell each other, kept by Ray's head so that it outlasts any node."""

import itertools
import os
import time
import uuid
from collections.abc import Iterator
from typing import Literal, Self, TypeVar

import msgspec
import ray

from syncd_ray.cluster.place import Place, this_node
from syncd_ray.private import KeyValues

POLL_SECONDS = 0.05

Verb = Literal["want", "delete", "amend"]
_Value = TypeVar("_Value")
_count = itertools.count().__next__


class Host(msgspec.Struct, frozen=True):
    """The process that runs the session: Tune's driver, or Train's controller."""

    node: str
    pid: int

    is_train: bool
    """Then any directory is a checkpoint, and several workers write it."""


class Part(msgspec.Struct, frozen=True):
    """What one process writes of one save. It is announced before its first byte."""

    id: str
    path: str
    node: str

    process: str
    number: int
    """Counts that process's parts."""

    is_file: bool = False
    """Not of a checkpoint but a plain file, which is announced once it is whole."""

    @classmethod
    def begin(cls, path: str, *, is_file: bool = False) -> Self:
        return cls(uuid.uuid4().hex, path, this_node(), _this_process(), _count(), is_file)

    @property
    def is_own(self) -> bool:
        return self.process == _this_process()


class Whereabouts(msgspec.Struct, frozen=True):
    state: Literal["pending", "stored", "absent"]
    is_file: bool = False

    parts: tuple[Part, ...] = ()
    """Those that may be on their nodes' disks: all, or none."""


class ClusterKv:
    """The keys of one job and store. A later job does not see what a killed driver has left."""

    def __init__(self, place: Place) -> None:
        self._kv = KeyValues(f"syncd-{ray.get_runtime_context().get_job_id()}-{place.key}")

    @classmethod
    def of_session(cls, place: Place) -> tuple[Self, Host] | None:
        """None unless a callback is at work for this store."""
        if ray.is_initialized() and (host := (kv := cls(place)).host()):
            return kv, host
        return None

    def host(self) -> Host | None:
        host = self._get("host", Host)
        return None if host and host.node == this_node() and _has_ended(host.pid) else host

    def open(self, host: Host) -> None:
        self._put("host", host)

    def clear(self) -> None:
        self._kv.delete("host")
        self._kv.delete("", is_prefix=True)

    def announce(self, part: Part) -> None:
        self._put(f"part/{part.id}", part)

    def withdraw(self, part: Part) -> None:
        self._kv.delete(f"part/{part.id}")

    def unsealed(self) -> list[Part]:
        parts = (part for _, part in self._below("part/", Part))
        return sorted(parts, key=lambda part: part.number)

    def locate(self, path: str) -> Whereabouts | None:
        return self._get(f"save/{path}", Whereabouts)

    def located(self, top: str) -> list[str]:
        """The paths below a directory that have whereabouts."""
        return [
            key.removeprefix("save/") for key in self._kv.keys(f"save/{top}/" if top else "save/")
        ]

    def publish(self, path: str, whereabouts: Whereabouts | None) -> None:
        if whereabouts:
            self._put(f"save/{path}", whereabouts)
        else:
            self._kv.delete(f"save/{path}")

    def ask(self, verb: Verb, path: str) -> None:
        """Returns once the session has done it, or has ended."""
        self._put(key := f"request/{uuid.uuid4().hex}", (verb, path))
        while self._get(key, list) and self.host():
            time.sleep(POLL_SECONDS)

    def requests(self) -> Iterator[tuple[Verb, str]]:
        """Each counts as done when the next is taken."""
        for key, (verb, path) in self._below("request/", list):
            yield verb, path
            self._kv.delete(key)

    def is_crowded(self, node: str) -> bool:
        """Whether its disk is nearly full, and uploads will make room."""
        return bool(self._get(f"crowded/{node}", bool))

    def set_crowded(self, node: str, *, is_crowded: bool) -> None:
        self._put(f"crowded/{node}", is_crowded)

    def _below(self, prefix: str, kind: type[_Value]) -> Iterator[tuple[str, _Value]]:
        for key in self._kv.keys(prefix):
            if (value := self._get(key, kind)) is not None:
                yield key, value

    def _get(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self._kv.get(key)
        return msgspec.json.decode(value, type=kind) if value else None

    def _put(self, key: str, value: object) -> None:
        self._kv.put(key, msgspec.json.encode(value))


def _this_process() -> str:
    return str(ray.get_runtime_context().get_worker_id())


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
