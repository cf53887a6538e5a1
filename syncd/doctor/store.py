"""Tries a store with one object of its own, and so neither creates it nor names its experiment."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from syncd.base.redaction import redact
from syncd.doctor.finding import Finding
from syncd.errors import StoreError, SyncdError
from syncd.store import Limits
from syncd.store.backends import Backend, backend_for, local_path_of
from syncd.store.backends.retrying import RetryingBackend
from syncd.store.identity import read_identity

_LIMITS = Limits(patience=5, timeout=15)
_BYTES = b"Left by `syncd doctor`. It can be deleted.\n"

_LIFECYCLE = Finding(
    "bucket",
    "warning",
    "a rule that expires or archives objects by age breaks snapshots, as the newest needs old "
    "packs; versioning and soft delete keep pruned bytes on the bill",
    "syncd does not read the bucket's rules: keep this path out of such rules, and have old "
    "versions expire",
)


def check_store(url: str, experiment: str | None) -> Iterator[Finding]:
    try:
        path = local_path_of(url)
        shown = str(path or redact(url))
        with closing(RetryingBackend(backend_for(url, {}, _LIMITS), shown, _LIMITS)) as backend:
            yield _check_experiment(backend, shown, experiment)
            with _no_new_directories(path):
                findings = list(_probe(backend, shown))
            yield from findings
    except SyncdError as error:
        yield Finding.of("store", error)
    else:
        if not path:
            yield _LIFECYCLE


def _check_experiment(backend: Backend, url: str, name: str | None) -> Finding:
    if (identity := read_identity(backend, url)) is None:
        return Finding("store", "ok", f"{url} can be read, and is empty")
    backend.list("snapshots")
    held = identity.experiment
    if name and name != held.name:
        text = f"{url} holds the experiment {held.name!r}, not {name!r}"
        remedy = "leave out --experiment, or give each experiment its own store"
        return Finding("store", "failed", text, remedy)
    return Finding("store", "ok", f"{url} can be read, and holds the experiment {held.name!r}")


def _probe(backend: Backend, url: str) -> Iterator[Finding]:
    name, is_written = f"doctor-{secrets.token_hex(8)}", False
    try:
        backend.create(name, _BYTES)
        is_written = True
        if _read(backend, name) != _BYTES:
            raise StoreError(f"{url} does not show what was written to it", "choose another store")
        yield Finding("store", "ok", "it can be written")
        overwrites = backend.create(name, b"another writer's\n") or _read(backend, name) != _BYTES
        if overwrites or not backend.creates_atomically:
            text = "it cannot create an object only if absent, so it takes one writer at a time"
            yield Finding("store", "warning", text, "give each node a store of its own")
        else:
            yield Finding("store", "ok", "it creates only if absent, so several nodes can share it")
    except SyncdError as error:
        yield Finding.of("store", error)
    finally:
        # Also after a failure, since a write whose reply was lost has happened all the same.
        deletion = _delete(backend, url, name)
    if is_written:
        yield deletion


def _delete(backend: Backend, url: str, name: str) -> Finding:
    try:
        backend.delete(name)
        problem = f"{url} still has a deleted object" if _read(backend, name) else None
    except SyncdError as error:
        problem = error.problem
    if problem:
        remedy = f"allow deleting, or nothing can be pruned; then delete {url}/{name}"
        return Finding("store", "failed", problem, remedy)
    return Finding("store", "ok", "objects can be deleted")


def _read(backend: Backend, name: str) -> bytes | None:
    try:
        return backend.read(name)
    except FileNotFoundError:
        return None


@contextmanager
def _no_new_directories(store: Path | None) -> Iterator[None]:
    """A local store makes itself, and packs/, with its first write."""
    made = (store / "packs", store, *store.parents) if store else ()
    absent = [path for path in made if not os.path.lexists(path)]
    try:
        yield
    finally:
        for path in absent:
            with suppress(OSError):  # never made, or in use by now
                path.rmdir()
