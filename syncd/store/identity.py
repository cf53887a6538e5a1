"""`format.json`, which makes a place a store, and names its experiment and its format."""

import json
import logging
import secrets
import uuid
from dataclasses import asdict, dataclass

from syncd.errors import StoreError, UsageError
from syncd.store.backends import Backend
from syncd.store.errors import DamageError, NewerFormatError, RolledBackError
from syncd.store.format import VERSION, decode_record
from syncd.store.records import Experiment

log = logging.getLogger(__name__)

_README = b"""\
This is a syncd store: snapshots of the training directories of one experiment.

    syncd snapshots STORE
    syncd restore STORE DIRECTORY

STORE is the path or URL of the folder that holds this file. Install syncd from its
source, not by name from a package index. To read the store without syncd, see
docs/format.md in that source.

Do not delete, expire or archive objects here by age: the newest snapshot needs
old packs. `syncd prune STORE` frees space safely. With versioning or soft
delete, a bucket goes on charging for what was pruned.
"""


@dataclass(frozen=True, slots=True)
class _Version:
    format: str
    version: int


@dataclass(frozen=True, slots=True)
class Identity:
    experiment: Experiment
    version: int


def read_identity(backend: Backend, url: str) -> Identity | None:
    """None only if the store answered, and is empty."""
    try:
        return _decode(backend.read("format.json"), url)
    except FileNotFoundError:
        # A listing also tells a missing bucket from a missing object.
        if not backend.list("snapshots"):
            return None
    try:
        return _decode(backend.read("format.json"), url)  # its first writer may have just come
    except FileNotFoundError:
        raise DamageError(
            f"{url} has snapshots/ but no format.json",
            "put that file back if this is a syncd store, or choose another place",
        ) from None


def join_experiment(backend: Backend, url: str, name: str | None) -> Identity:
    """The store's identity, which the first writer records."""
    identity = read_identity(backend, url)
    if identity is None:
        identifier = uuid.uuid4().hex
        backend.create("README.txt", _README)
        experiment = Experiment(name or identifier, identifier)
        backend.create("format.json", _encode(Identity(experiment, VERSION)))
        identity = read_identity(backend, url)
    if identity is None:
        raise StoreError(f"{url} does not show what was written to it", "choose another store")
    if name and name != identity.experiment.name:
        raise UsageError(
            f"{url} holds the experiment {identity.experiment.name!r}, not {name!r}",
            "leave out --experiment, or give each experiment its own store",
        )
    return identity


def restore_identity(backend: Backend, url: str, identity: Identity) -> None:
    """Write `format.json` again if it is gone. One of another experiment is an error."""
    try:
        found = _decode(backend.read("format.json"), url).experiment
    except FileNotFoundError:
        log.warning("%s has lost format.json; writing it again", url)
        backend.create("format.json", _encode(identity))
        return
    if found != identity.experiment:
        raise RolledBackError(
            f"{url} now holds the experiment {found.name!r}, not {identity.experiment.name!r}",
            "find out what replaced format.json there, then open the store again",
        )


def replace_identity(backend: Backend, identity: Identity) -> None:
    backend.write("format.json", _encode(identity))


def creates_only_if_absent(backend: Backend) -> bool:
    """Try it on an object whose loss is harmless. This also shows that we may write."""
    overwrites = backend.create("README.txt", _README) and backend.create("README.txt", _README)
    return backend.creates_atomically and not overwrites


def store_time(backend: Backend) -> float:
    """Now, by the clock that dates the store's objects."""
    name = secrets.token_hex(8)
    backend.write(f"clock/{name}", b"\n")
    listed = backend.list("clock")
    now = max((item.time for item in listed if item.name == name), default=0)
    for item in listed:
        if item.name == name or now - item.time > 3600:  # left by a crash
            backend.delete(f"clock/{item.name}")
    return now


def _encode(identity: Identity) -> bytes:
    experiment = asdict(identity.experiment)
    fields = {"format": "syncd", "version": identity.version, "experiment": experiment}
    return json.dumps(fields, indent=2).encode() + b"\n"


def _decode(data: bytes, url: str) -> Identity:
    try:
        found = decode_record(data, _Version)
        if found.format != "syncd":
            raise DamageError("another program's format")
        if found.version > VERSION:
            raise NewerFormatError.of(url, found.version, VERSION)
        return decode_record(data, Identity)
    except DamageError as error:
        raise DamageError(
            f"{url}/format.json is not that of a syncd store",
            "put the file back if this is a syncd store, or choose another place",
        ) from error
