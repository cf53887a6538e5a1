"""Copies a snapshot to an fsspec URL as plain files. Run again, it copies what changed."""

import contextlib
import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from syncd.base import paths
from syncd.base.parallel import run_all
from syncd.base.words import listed
from syncd.config.units import MIB
from syncd.errors import StoreError, SyncdError, UsageError
from syncd.store.entries import Directory, File, version_of
from syncd.store.errors import DamageError
from syncd.store.export_target import ExportTarget, Found
from syncd.store.links import resolve
from syncd.store.restore_plan import choose
from syncd.store.restoring import RestoreResult
from syncd.store.snapshot import Snapshot
from syncd.store.store import Store
from syncd.store.verify import explain_damage

log = logging.getLogger(__name__)

RECEIPT = ".syncd-export.json"
"""Says which objects an export wrote, and with what. Without it, their bytes are compared."""

# A marker is the newest file of its checkpoint, but ranks write on after these, and mtimes tie.
_MARKERS = (
    ".syncd-complete", ".metadata", "_CHECKPOINT_METADATA", "commit_success.txt",
    "trainer_state.json",
)  # fmt: skip
_FILES_AT_ONCE = 4
_IN_FLIGHT = "writing"

_Receipt = dict[str, list[str]]  # each name's stamp and proof


@dataclass(frozen=True, slots=True)
class _Copy:
    source: str
    file: File
    checkpoint: str | None

    def proof(self, found: Found) -> str:
        """Stays the same while neither the file's bytes nor the object do."""
        hashes = (extent.hash for extent in self.file.content.extents)
        return version_of(found.size, found.stamp, *hashes)


def export(
    store: Store,
    url: str,
    *,
    snapshot: int | None = None,
    path: str | None = None,
    strip: bool = False,
    force: bool = False,
    select: Callable[[str], bool] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> RestoreResult:
    """As `restore`, but what an earlier export wrote is replaced without `force`."""
    history, path = store._history, paths.normalize(path or "")
    source = store.what_is_left(snapshot)
    target = ExportTarget(url, history.limits)
    if target.url == store.url.rstrip("/"):
        raise UsageError(f"{target.url} is the store itself", "export to a URL of its own")
    try:
        with contextlib.closing(target.backend):
            copies = _choose(source, path, select, strip=strip)
            job = _Export(source, target, copies, progress or (lambda done, total: None))
            written = job.run(force=force)
    except DamageError as error:
        damage = history.damaged(source.id, error)
        raise explain_damage(history, source.id, path, damage) from error
    size = sum(copies[name].file.size for name in written)
    return RestoreResult(source.id, len(written), size, len(copies) - len(written))


def _choose(
    snapshot: Snapshot, path: str, select: Callable[[str], bool] | None, *, strip: bool
) -> dict[str, _Copy]:
    """By name in the target. A link to a file stands for that file."""
    plan = choose(snapshot, path, select, strip=strip)
    top = path if isinstance(snapshot.lookup(path), Directory) else paths.parent_of(path)
    is_one_checkpoint = strip and _is_checkpoint(snapshot, top)
    copies, left_out = {}, []
    for name, entry in plan.entries.items():
        if isinstance(entry, Directory) or name == RECEIPT:
            continue
        source = f"{top}/{name}".lstrip("/") if strip else name
        with contextlib.suppress(OSError):
            source, entry = resolve(snapshot, source)  # noqa: PLW2901
        if isinstance(entry, File):
            checkpoint = name if name in plan.checkpoints else plan.checkpoint_around(name)
            copies[name] = _Copy(source, entry, "" if is_one_checkpoint else checkpoint)
        else:
            left_out.append(name)
    if left_out:
        log.warning("left out links that lead to no stored file: %s", listed(sorted(left_out), 5))
    if odd := [name for name in copies if name != name.encode(errors="replace").decode()]:
        raise UsageError(
            f"cannot export names that are not UTF-8: {listed(sorted(odd), 5)}",
            "leave them out with --exclude, or restore to a directory",
        )
    return copies


class _Export:
    def __init__(
        self,
        snapshot: Snapshot,
        target: ExportTarget,
        copies: dict[str, _Copy],
        progress: Callable[[int, int], None],
    ) -> None:
        self._snapshot = snapshot
        self._target = target
        self._copies = copies
        self._progress = progress
        self._done = self._total = 0
        self._reporting = threading.Lock()

    def run(self, *, force: bool) -> set[str]:
        """Returns the names that were written."""
        found, receipt = self._target.list(), self._read_receipt()
        present = [name for name in self._copies if name in found]
        verdicts = run_all(
            lambda name: self._is_same(name, found[name], receipt), present, _FILES_AT_ONCE
        )
        differing = {name for name, is_same in zip(present, verdicts, strict=True) if not is_same}
        foreign = [name for name in differing if not _is_ours(receipt.get(name), found[name])]
        if foreign and not force:
            raise SyncdError(
                f"{self._target.url} has files that differ from the snapshot's: "
                f"{listed(sorted(foreign), 5)}",
                "export to another URL, or overwrite them with --force",
            )
        due = differing | (self._copies.keys() - found.keys())
        markers = self._markers_of(due)
        due.update(*markers)
        if due:
            self._write_receipt(receipt | {name: [_IN_FLIGHT, ""] for name in due})
            # An old marker must not vouch for a mix of old and new files.
            for name in (name for names in markers for name in reversed(names) if name in found):
                self._target.backend.delete(name)
            self._copy_in_order(due, markers)
            found = self._target.list()
        self._confirm(found, receipt, has_written=bool(due))
        return due

    def _is_same(self, name: str, found: Found, receipt: _Receipt) -> bool:
        copy = self._copies[name]
        if found.size != copy.file.size:
            return False
        if found.stamp and receipt.get(name) == [found.stamp, copy.proof(found)]:
            return True
        return self._target.starts_with(name, copy.file.content)

    def _markers_of(self, due: set[str]) -> list[list[str]]:
        """For each checkpoint directory that changes, the files that end it, in their order."""
        changing = {self._copies[name].checkpoint for name in due} - {None}
        members = defaultdict(list)
        for name, copy in self._copies.items():
            if copy.checkpoint in changing and copy.checkpoint != name:
                members[copy.checkpoint].append(name)
        markers = []
        for names in members.values():
            names.sort(key=lambda name: self._copies[name].file.mtime_ns)
            known = [name for name in names if name.rpartition("/")[2] in _MARKERS]
            markers.append(sorted(known, key=lambda name: -name.count("/")) or names[-1:])
        return markers

    def _copy_in_order(self, due: set[str], markers: list[list[str]]) -> None:
        """Checkpoints, then their markers, then the rest, which has the pointers to them."""
        self._total = sum(self._copies[name].file.size for name in due)
        self._progress(0, self._total)
        loose = sorted(name for name in due if self._copies[name].checkpoint is None)
        run_all(self._copy, sorted(due.difference(loose, *markers)), _FILES_AT_ONCE)
        run_all(lambda names: [*map(self._copy, names)], markers, _FILES_AT_ONCE)
        run_all(self._copy, loose, _FILES_AT_ONCE)

    def _copy(self, name: str) -> None:
        copy = self._copies[name]
        self._target.write(name, copy.file.size, self._pieces(copy.source))

    def _pieces(self, source: str) -> Iterator[bytes]:
        with self._snapshot.open(source) as file:
            while piece := file.read(MIB):
                yield piece
                with self._reporting:
                    self._done += len(piece)
                    self._progress(self._done, self._total)

    def _confirm(self, found: dict[str, Found], receipt: _Receipt, *, has_written: bool) -> None:
        """Some filesystems quietly change a name, or cut an object short."""
        sizes = {name: item.size for name, item in found.items()}
        if lost := [name for name, c in self._copies.items() if sizes.get(name) != c.file.size]:
            names = listed(sorted(lost), 5)
            raise StoreError(
                f"{self._target.url} did not keep these as they were sent: {names}",
                "leave them out with --exclude, or restore to a directory",
            )
        proofs = {n: [found[n].stamp, c.proof(found[n])] for n, c in self._copies.items()}
        if has_written or receipt | proofs != receipt:
            self._write_receipt({n: p for n, p in receipt.items() if n in found} | proofs)

    def _read_receipt(self) -> _Receipt:
        try:
            stored = json.loads(self._target.backend.read(RECEIPT))
            return {name: [str(stamp), str(proof)] for name, (stamp, proof) in stored.items()}
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return {}

    def _write_receipt(self, receipt: _Receipt) -> None:
        self._target.backend.write(RECEIPT, json.dumps(receipt).encode())


def _is_ours(noted: list[str] | None, found: Found) -> bool:
    return noted is not None and noted[0] in (_IN_FLIGHT, found.stamp)


def _is_checkpoint(snapshot: Snapshot, path: str) -> bool:
    records = (snapshot.trial(above) for above in paths.ancestors(path))
    return any(record and path in record.checkpoints for record in records)
