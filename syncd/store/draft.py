"""The next snapshot while it is edited. Keeps the tree, the counts and the records in step."""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from syncd.base import paths
from syncd.store import format as layout
from syncd.store.entries import Directory, Entry, File, version_of
from syncd.store.format import Manifest
from syncd.store.records import Checkpoint, Retired, Summary, TrialRecord
from syncd.store.snapshot import IMPLIED_DIRECTORY, Snapshot, View


class Draft(View):
    def __init__(self, parent: Snapshot, number: int) -> None:
        super().__init__(parent.table.copy())
        self.parent = parent
        self.id = number
        self.purges = parent.manifest.purges
        self.version = parent.manifest.version
        self.changed_trials: set[str] = set()
        self.taken_over: set[str] = set()
        self.retired: list[Retired] = []
        self.edits = 0
        self.joined_at = 0  # the head when the writer started
        self._trimmed = parent.manifest.trimmed
        self._files = parent.manifest.summary.files
        self._size = parent.manifest.summary.size
        self._trials: dict[str, TrialRecord | None] = {}  # a commit asks once for each file
        self._unwritten: set[str] = set()
        self._directories: set[str] = set()  # known to be there
        self._pack_usage: Counter[bytes] = Counter()
        self._touched: set[str] = set()  # files and links, since the last review of checkpoints

    def differs(self) -> bool:
        before = self.parent.manifest
        return self.edits > 0 or (self.purges, self.version) != (before.purges, before.version)

    def put(self, path: str, entry: Entry) -> None:
        """Creates missing parents. Only a directory over a directory keeps what is below."""
        if path and (parent := paths.parent_of(path)) not in self._directories:
            if not isinstance(self.lookup(parent), Directory):
                self.put(parent, IMPLIED_DIRECTORY)
            self._directories.add(parent)
        old = self.lookup(path)
        if isinstance(old, Directory) and not isinstance(entry, Directory):
            self.delete(path)
            old = None
        self._replace(path, old, entry)

    def delete(self, path: str, keep: Collection[str] = ()) -> None:
        """Removes a whole subtree, but for the paths in `keep`."""
        for inner, entry in list(self.subtree(path)):
            if inner and inner not in keep:
                self._replace(inner, entry, None)

    def trial(self, name: str) -> TrialRecord | None:
        if name not in self._trials:
            self._trials[name] = super().trial(name)
        return self._trials[name]

    def trials(self, below: str = "") -> dict[str, TrialRecord]:
        self._write_trials()
        return super().trials(below)

    def set_trial(self, name: str, record: TrialRecord | None) -> None:
        if record != self.trial(name):
            # Encoded only at the end, since a commit can add a thousand checkpoints to one record.
            self._trials[name] = record
            self._unwritten.add(name)
            self.changed_trials.add(name)
            self.edits += 1

    def review_checkpoints(
        self, trial: str = "", declared: Mapping[str, Checkpoint | None] = {}
    ) -> None:
        """Record a trial's new checkpoints, and update all whose files were edited."""
        touched = {*self._touched, *declared}
        for path in [*touched]:
            touched.update(paths.ancestors(path))
        for name in {trial, *(touched - self._touched)}:
            if not (record := self.trial(name)):
                continue
            checkpoints = None
            for path in sorted(
                touched & record.checkpoints.keys() | (declared.keys() if name == trial else set())
            ):
                old = record.checkpoints.get(path)
                wanted = declared.get(path, old)
                wanted = old if wanted and name != trial else wanted
                if (new := self._measure(name, path, wanted, old)) != old:
                    checkpoints = dict(record.checkpoints) if checkpoints is None else checkpoints
                    checkpoints.pop(path, None)
                    checkpoints |= {path: new} if new else {}
            if checkpoints is not None:
                self.set_trial(name, replace(record, checkpoints=checkpoints))
        self._touched.clear()

    def set_row(self, key: bytes, row: bytes | None) -> None:
        """For the kinds of rows that no count depends on."""
        if row != self.table.get(key):
            self.table.set(key, row)
            self.edits += 1

    def amend_chain(self, summary: Summary) -> None:
        if summary != self.parent.ancestor(summary.id):
            self.table.set(layout.chain_key(summary.id), layout.encode_record(summary))
            self.edits += 1

    def trim_chain(self, listed: Collection[int], spare: int) -> None:
        """Forget the ancestors that a complete listing shows to be pruned.

        The last `spare` stay, since their writers may still be looking for them.
        """
        newest = max(listed, default=0)
        for number in self.parent.chain():
            if number < newest - spare and number not in listed:
                self.table.set(layout.chain_key(number), None)
        self._trimmed = self.id

    def next_manifest(self, writer: str) -> Manifest:
        """Finish the draft as the child of its parent."""
        if self.parent.id:
            notes = replace(
                self.parent.manifest.summary,
                retired=tuple(self.retired),
                taken_over=tuple(sorted(self.taken_over)),
            )
            self.table.set(layout.chain_key(self.parent.id), layout.encode_record(notes))
        trials = tuple(sorted(self.changed_trials))
        token = secrets.token_hex(8)
        return self.manifest(Summary(self.id, token, round(time.time(), 3), writer, trials=trials))

    def manifest(self, summary: Summary) -> Manifest:
        self._write_trials()
        for pack, difference in self._pack_usage.items():
            if difference:
                row = self.table.get(layout.PACKS + pack)
                usage = difference + (layout.decode(row, int) if row else 0)
                self.table.set(layout.PACKS + pack, layout.encode(usage) if usage else None)
        self._pack_usage.clear()
        summary = replace(summary, files=self._files, size=self._size)
        return Manifest(
            summary, self.table.index, self.table.recent, self._trimmed, self.purges, self.version
        )

    def _write_trials(self) -> None:
        while self._unwritten:
            record = self._trials[name := self._unwritten.pop()]
            row = layout.encode_record(record) if record else None
            self.table.set(layout.TRIALS + layout.to_bytes(name), row)

    def _replace(self, path: str, old: Entry | None, new: Entry | None) -> None:
        if old == new:
            return
        self._directories.discard(path)
        for entry, sign in ((old, -1), (new, 1)):
            if entry and not isinstance(entry, Directory) and not paths.is_under(path, paths.PARTS):
                self._files += sign
                self._size += sign * entry.size if isinstance(entry, File) else 0
                self._touched.add(path)
            if isinstance(entry, File):
                for extent in entry.content.needs:
                    self._pack_usage[extent.pack] += sign * extent.length
        self.table.set(layout.entry_key(path), layout.encode_entry(new) if new else None)
        self.edits += 1

    def _measure(
        self, trial: str, path: str, checkpoint: Checkpoint | None, old: Checkpoint | None
    ) -> Checkpoint | None:
        """The record of what is at the path now. Notes the version that this displaces."""
        size, parts = 0, []
        for inner, entry in self.subtree(path) if checkpoint else ():
            if not isinstance(entry, Directory):
                size += entry.size if isinstance(entry, File) else 0
                parts += [layout.to_bytes(inner), entry.version.encode()]
        version = version_of(*parts)
        if checkpoint and old and old.version == version:
            return replace(old, kind=checkpoint.kind, step=checkpoint.step)
        if old and old.snapshot != self.id:
            self.retired.append(
                Retired(trial, path, old, bool(parts), old.snapshot <= self.joined_at)
            )
        if not (checkpoint and parts):
            return None
        return Checkpoint(checkpoint.kind, checkpoint.step, size, self.id, version)
