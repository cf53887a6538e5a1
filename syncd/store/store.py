"""The public face of a store."""

import os
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

from syncd.base import paths as store_paths
from syncd.base.redaction import redact
from syncd.store import policy
from syncd.store.backends import backend_for, local_path_of
from syncd.store.backends.paced import PacedBackend
from syncd.store.backends.retrying import RetryingBackend
from syncd.store.bases import Bases
from syncd.store.coder import Compress
from syncd.store.errors import NoSnapshotError
from syncd.store.forget import ForgetResult, forget
from syncd.store.history import History
from syncd.store.identity import read_identity
from syncd.store.limits import Limits
from syncd.store.prune import PruneResult, prune
from syncd.store.prune_plan import pin_name, pins
from syncd.store.records import Experiment, SnapshotInfo
from syncd.store.remains import remains_of
from syncd.store.retention import HOUR, Retention
from syncd.store.scores import Ranker
from syncd.store.snapshot import Snapshot
from syncd.store.upgrade import upgrade
from syncd.store.verify import VerifyResult, verify
from syncd.store.writer import Writer


class Store:
    """The snapshots of one experiment, at a local path or an fsspec URL. Thread-safe.

    Nothing is read or written before the first call. Failures are raised as `SyncdError`.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
    ) -> None:
        url, limits = os.fspath(url), limits or Limits()
        self.local_path: Path | None = local_path_of(url)
        self.url = str(self.local_path or redact(url))
        """Without secrets, so fit for logs."""

        backend = backend_for(url, storage_options or {}, limits)
        if limits.bandwidth:
            backend = PacedBackend(backend, limits.bandwidth)
        self._history = History(RetryingBackend(backend, self.url, limits), self.url, limits)
        self._experiment: Experiment | None = None
        self._writers: WeakSet[Writer] = WeakSet()
        self._pruned: tuple[Retention | None, int] | None = None
        self._prune_again = 0.0

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for writer in [*self._writers]:
            writer.close()
        self._history.backend.close()

    def experiment(self) -> Experiment | None:
        """None if the store is empty. One that cannot be asked is an error."""
        if not self._experiment and (identity := read_identity(self._history.backend, self.url)):
            self._history.declared_version = identity.version
            self._experiment = identity.experiment
        return self._experiment

    def format_version(self) -> int:
        history = self._existing()
        history.refresh()
        return history.version

    def upgrade(self) -> bool:
        """Move on to the newest format, which earlier releases refuse. False if it has that."""
        if not (experiment := self.experiment()):
            raise self._empty()
        return upgrade(self._history, experiment)

    def snapshots(self) -> list[SnapshotInfo]:
        """Oldest first."""
        if not self.experiment():
            return []
        pinned = pins(self._history.backend)
        return [
            SnapshotInfo(
                id=summary.id,
                time=datetime.fromtimestamp(summary.time, UTC),
                writer=summary.writer,
                files=summary.files,
                size=summary.size,
                trials=summary.trials,
                pinned=summary.id in pinned,
            )
            for summary in self._history.on_chain()
        ]

    def snapshot(self, id: int | None = None) -> Snapshot:  # noqa: A002 - the name users know
        """By default the newest. Raises NoSnapshotError, also when the store is empty."""
        history = self._existing()
        head = history.refresh()
        if id is None and not history.newest:
            raise self._empty()
        return history.read_ancestor(head, history.newest if id is None else id)

    def what_is_left(self, id: int | None = None) -> Snapshot:  # noqa: A002
        """The snapshot, or once it is pruned, those of its checkpoints that are kept.

        To ask the latter about any other path, or to list what is above a checkpoint, raises
        NoSnapshotError.
        """
        try:
            return self.snapshot(id)
        except NoSnapshotError:
            if id is None or not self.experiment():
                raise
        return remains_of(self._history, id)

    def writer(
        self,
        name: str,
        *,
        experiment: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        compress: Compress = "auto",
        bases: Bases | None = None,
    ) -> Writer:
        """Join the store, or create it. `name` must outlast restarts and differ between writers.

        With `state_dir`, an upload that was killed goes on from its last chunk. With `bases`,
        saves of one series may be stored as deltas.
        """
        state = Path(state_dir) if state_dir else None
        writer = Writer(self._history, name, experiment, state, compress, bases)
        self._experiment = writer.experiment
        self._writers.add(writer)
        return writer

    def pin(self, id: int | None = None) -> int:  # noqa: A002
        """Keep a snapshot, by default the newest, until it is unpinned. Returns its id."""
        number = self.snapshot(id).id
        self._history.backend.write(pin_name(number), b"\n")
        try:
            self.snapshot(number)
        except NoSnapshotError:  # a prune came in between
            self.unpin(number)
            raise
        return number

    def pin_checkpoints(self, id: int) -> list[str]:  # noqa: A002
        """Keep what is left of a snapshot until it is unpinned. Returns its checkpoints' paths."""
        self.what_is_left(id)
        self._history.backend.write(pin_name(id), b"\n")
        self._history.mark("pin")  # a prune that has not seen the pin must not drop a version
        try:
            trials = self.what_is_left(id).trials().values()
        except NoSnapshotError:
            self.unpin(id)
            raise
        return sorted(path for trial in trials for path in trial.checkpoints)

    def pins(self) -> list[int]:
        return sorted(pins(self._history.backend)) if self.experiment() else []

    def unpin(self, id: int) -> None:  # noqa: A002
        self._existing().backend.delete(pin_name(id))

    def forget(self, paths: Iterable[str], purge: bool = False) -> ForgetResult:
        """Commit a snapshot without these files, directories or trials.

        `purge` also takes them out of every older snapshot, and deletes their bytes at once.
        """
        tops = [paths] if isinstance(paths, str) else paths
        return forget(self._existing(), [*map(store_paths.normalize, tops)], purge=purge)

    def retention(self) -> Retention:
        """What the store remembers, and `prune` goes by unless it is given another."""
        return policy.remembered(self._existing())

    def remember(self, retention: Retention) -> None:
        """A `keep_best` of None leaves the one that the store has."""
        policy.remember(self._existing(), retention)

    def prune(
        self,
        retention: Retention | None = None,
        dry_run: bool = False,
        *,
        unless_within: float = 0,
        now: bool = False,
        rank: Ranker | None = None,
    ) -> PruneResult:
        """Remove what `retention` does not keep, and an hour later its bytes.

        `now` skips the hour, so a restore that is running may fail.
        `rank` scores checkpoints for `keep_best`. Those without a score stay.
        `unless_within` is for periodic calls. They do nothing if any process has pruned in that
        many seconds, and make no request if this object knows of nothing new and nothing due.
        """
        history = self._existing()
        is_known = self._pruned == (retention, history.head.id)
        if unless_within and is_known and time.monotonic() < self._prune_again:
            return PruneResult()
        result = prune(
            history, retention, rank, dry_run=dry_run, unless_within=unless_within, at_once=now
        )
        if result.kept and not dry_run:
            self._pruned = retention, max(result.kept)
            pause = 24 * HOUR if result.due_in is None else result.due_in
            self._prune_again = time.monotonic() + pause
        return result

    def verify(self, data: bool = False) -> VerifyResult:
        """Check that every snapshot is readable and has its packs; with `data`, every byte."""
        return verify(self._existing(), data=data)

    def _existing(self) -> History:
        if not self.experiment():
            raise self._empty()
        return self._history

    def _empty(self) -> NoSnapshotError:
        return NoSnapshotError(
            f"{self.url} has no snapshots", "check the URL, or fill it with `syncd watch`"
        )
