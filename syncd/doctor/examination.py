"""All the checks, in order. One that fails stops no other."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from syncd.config.settings import Settings
from syncd.daemon.notifier import Notifier
from syncd.daemon.reporting.endpoint import Endpoint
from syncd.daemon.state import state_directory
from syncd.doctor import machine, root
from syncd.doctor.finding import Finding
from syncd.doctor.store import check_store
from syncd.errors import SyncdError, UsageError
from syncd.metrics import check_tracker
from syncd.process.spot import metadata_server
from syncd.store.backends import local_path_of


def examine(settings: Settings, command: Sequence[str] = ()) -> Iterator[Finding]:
    """With a `command` the job is `syncd run`, which creates the root and writes in it."""
    state, store = state_directory(settings.root, settings.state), _local_store(settings)
    disks = {"state": state, "store": store} if store else {"state": state}
    yield from root.check_root(settings, [*disks.values()], is_run=bool(command))
    if command:
        yield machine.check_command(command)
    yield machine.check_state(state)
    yield from machine.check_space({"root": settings.root, **disks})
    if settings.listen:
        yield _check_port(settings.listen)
    if settings.to:
        yield from check_store(settings.to, settings.experiment)
    yield from map(_check_tracker, settings.track)
    if settings.spot:
        yield _check_spot(settings.spot, settings.spot_endpoint)
    if settings.notify:
        yield _check_notifiers(settings.notify)
    if not settings.to and not settings.track:
        remedy = "give --to STORE for snapshots, --track URL for metrics, or both"
        yield Finding("settings", "failed", "there is nowhere to sync to", remedy)
    elif not settings.to and not settings.experiment:
        text = "with no store, a trial keeps its run only while the root keeps its path"
        yield Finding("settings", "warning", text, "give --experiment NAME or --to STORE")


def _local_store(settings: Settings) -> Path | None:
    try:
        path = local_path_of(settings.to) if settings.to else None
    except UsageError:
        return None  # the check of the store tells
    return path and path.resolve()


def _check_port(address: tuple[str, int]) -> Finding:
    try:
        Endpoint(address).close()
    except SyncdError as error:
        return Finding.of("listen", error)
    return Finding("listen", "ok", f"port {address[1]} of {address[0]} is free")


def _check_spot(cloud: str, endpoint: str | None) -> Finding:
    try:
        notice = (server := metadata_server(cloud, endpoint)).ask()
    except SyncdError as error:
        return Finding.of("spot", error)
    if notice:
        return Finding("spot", "warning", notice.cause, "start the job on another one")
    return Finding("spot", "ok", f"{server.endpoint} answers, and has no notice")


def _check_notifiers(urls: Sequence[str]) -> Finding:
    try:
        names = ", ".join(Notifier(urls).names)
    except SyncdError as error:
        return Finding.of("notify", error)
    return Finding("notify", "ok", f"Apprise knows how to tell {names}; no message was sent")


def _check_tracker(url: str) -> Finding:
    try:
        return Finding("tracker", "ok", f"{check_tracker(url)} accepts the credentials")
    except SyncdError as error:
        return Finding.of("tracker", error)
    except Exception as error:  # noqa: BLE001 - a plugin's fault must not end the examination
        return Finding.of("tracker", SyncdError(f"cannot check {url}: {error!r}"))
