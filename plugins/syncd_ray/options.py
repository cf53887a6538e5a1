"""What the callbacks of a sweep ask for."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import syncd
from syncd.errors import TrackerError, UsageError
from syncd.metrics import TrackerDeniedError, check_tracker
from syncd_ray.log import log
from syncd_ray.media import MediaOptions

_NOT_FOR_A_SWEEP = ("trial", "trials", "once", "dry_run")
_INTERVAL_OF_LOCAL_FIRST = "60s"  # a round takes three commits, where a pass takes one
_ADDED_UP = ("exclude", "exclude_key", "include")


@dataclass(frozen=True)
class Options:
    to: str | None = None
    track: tuple[str, ...] = ()
    working_dirs: bool = True
    log_config: bool = False
    media: MediaOptions = MediaOptions()

    upload_timeout: float | None = None
    """The most seconds that the last pass may take."""

    daemon: Mapping[str, Any] = field(default_factory=dict)
    """Further options of `syncd watch`."""

    def __post_init__(self) -> None:
        for name in self.daemon.keys() & _NOT_FOR_A_SWEEP:
            raise UsageError(f"the callback has no option {name}", "leave it out")

    @classmethod
    def of(
        cls, to: str | os.PathLike[str] | None, track: str | Sequence[str] | None, **more: Any
    ) -> Self:
        """From a callback's arguments. With neither `to` nor `track`, the environment's count."""
        if to is None and track is None:
            to = os.getenv("SYNCD_TO") or None
            track = [url.strip() for url in os.getenv("SYNCD_TRACK", "").split(",") if url.strip()]
        return cls(as_store(to), as_texts(track), **more)

    @property
    def spot(self) -> tuple[str, str | None] | None:
        cloud = self.daemon.get("spot")
        return (cloud.strip().lower(), self.daemon.get("spot_endpoint")) if cloud else None

    def with_store(self, store: str) -> Self:
        """That of `local_first`."""
        if self.to and self.to.rstrip("/") != store.rstrip("/"):
            raise UsageError(
                f"the callback's store is {self.to}, but that of local_first is {store}",
                "leave out to=, and unset SYNCD_TO",
            )
        daemon = {"interval": _INTERVAL_OF_LOCAL_FIRST, **self.daemon}
        return dataclasses.replace(self, to=store, daemon=daemon)

    def joined(self, other: Self) -> Self:
        """What one daemon has to do to serve both callbacks."""
        ours, theirs = {**self.daemon, "to": self.to}, {**other.daemon, "to": other.to}
        for name, value in theirs.items():
            if name in _ADDED_UP:
                ours[name] = as_texts(ours.get(name)) + as_texts(value)
            elif ours.get(name) is None:
                ours[name] = value
            elif value not in (None, ours[name]):
                raise UsageError(f"two callbacks give different values for {name}", "give it once")
        return dataclasses.replace(
            self,
            to=ours.pop("to"),
            track=self.track + other.track,
            working_dirs=self.working_dirs and other.working_dirs,
            log_config=self.log_config or other.log_config,
            media=other.media if self.media == MediaOptions() else self.media,
            upload_timeout=self.upload_timeout or other.upload_timeout,
            daemon=ours,
        )

    def check(self) -> None:
        """Raise for a wrong setting. A tracker that is merely down is no reason not to train."""
        with tempfile.TemporaryDirectory(prefix="syncd-") as root:
            # Whether `local_first` brings a store shows only when the daemon starts.
            to = self.to or (None if self.track else os.path.join(root, "store"))
            syncd.Daemon(root, to=to, track=self.track, **self.daemon)  # starts nothing
        for url in self.track:
            try:
                check_tracker(url)
            except TrackerDeniedError:
                raise
            except TrackerError as error:
                log.warning("syncd: rows wait until the tracker answers: %s", error)


def as_texts(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set) else (value,)


def as_store(value: str | os.PathLike[str] | None) -> str | None:
    """A local path is made absolute, since a restored sweep may run in another directory."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)).strip():
        raise UsageError(f"to cannot be {value!r}", "give a local path or an fsspec URL")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))
