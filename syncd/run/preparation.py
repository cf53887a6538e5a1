"""Makes the root what an attempt should start from: the newest whole version of everything."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from syncd.base.paths import ancestors
from syncd.base.records import read_record
from syncd.base.threads import in_thread
from syncd.base.words import count
from syncd.browsing.selection import selector
from syncd.capture.checkpoints.endings import Ending
from syncd.capture.checkpoints.resume import Head
from syncd.capture.claims import matcher
from syncd.capture.exclusions import ASIDE
from syncd.config.settings import Settings
from syncd.config.units import format_size
from syncd.console.transcript import ROWS, Transcript, Transcripts, home_in_store
from syncd.daemon import wiring
from syncd.daemon.reporting.report import REPORT_FILE, Report
from syncd.daemon.state import state_directory
from syncd.errors import SyncdError, UsageError
from syncd.run.inspection import Inspection
from syncd.run.parent import fetch_parent
from syncd.run.resumption import ResumeCheck, ResumePoint
from syncd.run.trials import CommandTrials
from syncd.snapshotter import writer_name
from syncd.snapshotter.lineage import Lineage
from syncd.snapshotter.ranks import with_rank
from syncd.snapshotter.ranks.staging import Staging
from syncd.snapshotter.stored import Stored
from syncd.store import Change, File, Snapshot, Store, Writer, restore

log = logging.getLogger(__name__)

_LINES_ON_WHAT_IS_MOVED = 20
_SECONDS_OF_SILENCE = 5.0
_BEAT_NS = 2_500_000_000


@dataclass(frozen=True)
class Attempt:
    number: int
    resume_from: ResumePoint | None
    init_from: Path | None = None


class DisplacedError(SyncdError):
    def __init__(self) -> None:
        super().__init__("another node has taken the job over, so it is not started again here")


class Preparation:
    def __init__(self, settings: Settings, commands: Sequence[str]) -> None:
        """`commands` are the fingerprints of the command line. The first is stored."""
        self._settings = settings = replace(settings, poll=True)
        self.state_dir = state_directory(settings.root, settings.state)
        self._store, self._catalog = wiring.store_for(settings), wiring.catalog_for(settings)
        ours = wiring.own_directories(self.state_dir, self._store)
        self._scanner, self._capturer = wiring.capture_for(settings, self._catalog, ours)
        self._metrics = wiring.metrics_for(settings, self._catalog, self.state_dir, lambda: None)
        self.progress = (0, 0)
        self.experiment = settings.experiment
        self.since_ns = time.time_ns()
        """When this command line was first run on the job."""
        self._root = settings.root
        self._prefix = settings.trial or ""
        self._commands = commands
        self.parent = ""
        """The URL of the checkpoint that the job began from, under --init-from."""
        self._parents_copy: Path | None = None
        self._has_begun = False
        self._rank, self._nodes = settings.node_rank, settings.nodes
        self._writer_name = writer_name(self._root, self._rank)
        self._undecided: set[str] = set()
        self._to_complete: set[str] = set()

    def notes(self, attempt: int) -> dict[str, str]:
        # The ranks' command lines differ, if only in the rank.
        of_the_job = (
            {} if self._rank else {"command": self._commands[0], "since": str(self.since_ns)}
        )
        of_the_job |= {"parent": self.parent} if self.parent and not self._rank else {}
        return {_attempt_note(self._rank): str(attempt), **of_the_job}

    def trials(self) -> CommandTrials:
        return CommandTrials(self._settings, self._scanner, self._metrics, self.since_ns)

    def resume_check(self, point: ResumePoint) -> ResumeCheck:
        return ResumeCheck(self._settings, self._scanner, self._catalog, point)

    def note_ending(self, ending: Ending) -> None:
        self._capturer.endings.remember(ending)

    def first(self) -> Attempt:
        """Restore, and take over. A store that cannot be asked is an error."""
        self._capturer.endings.load()
        self._note_a_lost_node()
        if not (store := self._store):
            self._prepare_console(self.experiment or "")
            self._tidy(None)
            return self._attempt(1, None)
        writer = self._join(store)
        self.experiment = writer.experiment.name
        stored = Stored(writer.head, self._prefix)
        if not self._has_begun:
            self._check_right_to_resume(store, stored)
        self._has_begun, self.parent = True, stored.trial("").notes.get("parent", "")
        self._prepare_console(writer.experiment.id)
        self._tidy(stored)
        self._restore(store, stored)
        number = self._next_attempt(stored)
        if self._settings.init_from:  # first, so that the takeover records the parent
            self._attempt(number, stored)
        latest = self._take_over(writer, stored, number)
        if latest.snapshot.id > stored.snapshot.id + 1:  # the old owner may have gone on till now
            self._tidy(latest)
            self._restore(store, latest)
        if self._settings.parse and self._settings.track and not self._rank:
            self._restore_printed_rows(store, latest)
        return self._attempt(number, latest)

    def after(self, failed: Attempt) -> Attempt:
        """Mend what a failed attempt left. The root has the job, so the store may be away."""
        store, stored, moved = self._store, None, None
        if store and self._nodes > 1:  # but ranks can agree only through the store
            self._require_ownership(Stored(store.snapshot(), self._prefix))
            return self.first()
        try:
            if store:
                stored = Stored(store.snapshot(), self._prefix)
                self._require_ownership(stored)
            moved = self._tidy(stored)
            if store and stored and moved:
                self._restore(store, stored, only=moved)
        except DisplacedError:
            raise
        except SyncdError as error:
            log.warning("going on with what is in the root: %s", error)
            if moved is None:
                self._tidy(None)
        return self._attempt(failed.number + 1, stored)

    def _attempt(self, number: int, stored: Stored | None) -> Attempt:
        point = self._resume_point(stored)
        if point or not self._settings.init_from:
            return Attempt(number, point)
        if not self._parents_copy:
            fetched = fetch_parent(self._settings.init_from, self.parent, self._on_progress)
            self.parent, self._parents_copy = fetched
        return Attempt(number, None, self._parents_copy)

    def _on_progress(self, done: int, total: int) -> None:
        self.progress = done, total

    def _prepare_console(self, experiment_id: str) -> None:
        try:
            Transcripts(self.state_dir).dedicate(experiment_id, self._prefix)
        except OSError as error:
            log.warning("the console cannot be stored: %s", error)

    def _restore_printed_rows(self, store: Store, stored: Stored) -> None:
        """The tracker may lack the last that a lost node had stored."""
        transcripts, home = Transcripts(self.state_dir), home_in_store(self._prefix)
        for transcript in Transcript.among(stored.snapshot.list(home)):
            entry = stored.snapshot.lookup(path := f"{home}/{transcript.name}/{ROWS}")
            if isinstance(entry, File) and entry.size > transcripts.sizes(transcript).get(ROWS, 0):
                target, number = transcripts.directory(transcript), stored.snapshot.id
                restore(store, target, snapshot=number, path=path, strip=True, force=True)

    def _note_a_lost_node(self) -> None:
        """A daemon that ended without its last pass may have been killed with its trainer."""
        with suppress(OSError):
            path = self.state_dir / REPORT_FILE
            if (report := read_record(path, Report)) and not report.has_ended:
                heard_ns, settle_ns = path.stat().st_mtime_ns, int(self._settings.settle * 1e9)
                self._capturer.endings.record(
                    Ending("died", heard_ns - settle_ns, heard_ns + _BEAT_NS)
                )

    def _join(self, store: Store) -> Writer:
        """The store's retries take a minute, which must not look like a hang."""
        joining = in_thread(
            "join", partial(store.writer, self._writer_name, experiment=self.experiment)
        )
        if not wait([joining], _SECONDS_OF_SILENCE).done:
            log.info("waiting for %s", store.url)
        return joining.result()

    def _check_right_to_resume(self, store: Store, stored: Stored) -> None:
        """Before anything is changed, in the root or the store."""
        notes, policy = stored.trial("").notes, self._settings.resume
        command, since = notes.get("command", ""), notes.get("since", "")
        if command in self._commands and since.isdecimal():
            self.since_ns = int(since)
        if not stored.children(""):
            return
        remedy = "for a new training, give it a --to or --trial of its own"
        # Another rank of this very start may have stored its first files already.
        is_joining = self._nodes > 1 and self._next_attempt(stored) == 1 and self._is_new_to(stored)
        if policy == "never" and not is_joining:
            raise UsageError(f"{store.url} is not empty, and --resume is never", remedy)
        if command and command not in self._commands and not self._rank:
            if policy == "strict":
                raise UsageError(
                    f"another command line wrote {store.url}, and --resume is strict",
                    f"{remedy}; to go on with the changed line, give --resume auto once",
                )
            log.warning(
                "RESUMING WHAT ANOTHER COMMAND LINE WROTE to %s; if this is a new training, "
                "stop it and give it a --to or --trial of its own",
                store.url,
            )

    def _next_attempt(self, stored: Stored) -> int:
        """Ranks start in any order. The first begins a new attempt, and the others join it."""
        notes = stored.trial("").notes
        counts = [notes.get(_attempt_note(rank), "") for rank in range(self._nodes)]
        numbers = [int(text) if text.isdecimal() else 0 for text in counts]
        if not any(numbers):  # whatever is there was stored by a sidecar
            return 2 if stored.children("") else 1
        return max(numbers[self._rank] + 1, *numbers)

    def _require_ownership(self, stored: Stored) -> None:
        owner = stored.trial("").owners.get(self._rank)
        if owner and owner.has_displaced(self._writer_name):
            raise DisplacedError

    def _take_over(self, writer: Writer, stored: Stored, attempt: int) -> Stored:
        trials = stored.snapshot.trials(self._prefix).keys() - {self._prefix}
        changes = [
            Change(self._prefix, notes=self.notes(attempt), take_over=True, restored=True),
            *(Change(trial, take_over=True, restored=True) for trial in sorted(trials)),
        ]
        commit = writer.commit([replace(change, rank=self._rank) for change in changes])
        # Or the last attempt's parts could yet make a checkpoint, which only later ranks would see.
        unfinished = Staging.all(Stored(commit.snapshot, self._prefix))
        discards = [replace(staging.discard(self._rank), expects={}) for staging in unfinished]
        return Stored(writer.commit(discards).snapshot, self._prefix)

    def _tidy(self, stored: Stored | None) -> set[str]:
        inspection = Inspection(self._settings, self._scanner, self._capturer, stored, self._older)
        self._undecided, self._to_complete = inspection.undecided, inspection.parts_of_stored
        if stored and inspection.unknown_to_others and self._is_new_to(stored):
            raise UsageError(
                f"the root has {max(inspection.unknown_to_others)}, which the store lacks, "
                "so the ranks cannot agree to resume from it",
                "store it first, with `syncd watch --once` and the same options on each node, "
                "or remove it",
            )
        if inspection.misleading:
            _move_aside(self._root, inspection.misleading)
        return set(inspection.misleading)

    def _older(self, number: int) -> Snapshot:
        assert self._store
        return self._store.snapshot(number)

    def _is_new_to(self, stored: Stored) -> bool:
        """This rank has never run on the store, and would start from nothing."""
        records = [stored.trial(""), *stored.snapshot.trials(self._prefix).values()]
        has_run = _attempt_note(self._rank) in records[0].notes
        return not has_run and not any(record.checkpoints for record in records)

    def _restore(self, store: Store, stored: Stored, only: Collection[str] = ("",)) -> None:
        """Fetch what the root lacks. Nothing is overwritten, and only a rank's part is added to."""
        if not stored.children(""):
            return
        settings, snapshot, top = self._settings, stored.snapshot, self._prefix
        is_wanted = selector(snapshot, top, top, (), latest_checkpoint=settings.latest_checkpoint)
        kept = self._checkpoints() - self._to_complete

        def select(name: str) -> bool:
            path = stored.local(name)
            around = (path, *ancestors(path))
            return (
                is_wanted(name)
                and any(place in only for place in around)
                and kept.isdisjoint(around)
                and not os.path.lexists(self._root / path)
            )

        result = restore(
            store,
            self._root,
            snapshot=snapshot.id,
            path=top,
            strip=True,
            select=select,
            progress=self._on_progress,
        )
        if result.files:
            written = f"{count(result.files, 'file')}, {format_size(result.size)}"
            log.info("restored snapshot %d: %s", snapshot.id, written)

    def _checkpoints(self) -> set[str]:
        self._scanner.scan(full=True)
        items = (item for view in self._scanner.views.values() for item in view.checkpoints())
        return {item.path for item in items if item.size}

    def _resume_point(self, stored: Stored | None) -> ResumePoint | None:
        self._scanner.scan(full=True)
        views, is_wanted = self._scanner.views, matcher(self._settings.resume_from, "--resume-from")
        lineage = Lineage(self._capturer.kinds, stored, self._scanner.root, views)

        def accepts(head: Head) -> bool:
            matches = not is_wanted or any(map(is_wanted, (head.target(), *head.files)))
            return matches and head.path not in self._undecided

        heads = (h for t, v in views.items() for h in lineage.heads(t, v.with_checkpoints, accepts))
        if best := lineage.choose(heads):
            return ResumePoint(best.path, best.trial, best.step, best.target(is_wanted))
        if is_wanted and any(view.with_checkpoints for view in views.values()):
            log.warning("the root has checkpoints, but --resume-from matches no whole one")
        return None


def _attempt_note(rank: int) -> str:
    return with_rank("attempt", rank)


def _move_aside(root: Path, reasons: Mapping[str, str]) -> None:
    try:
        (root / ASIDE).mkdir(exist_ok=True)
        place = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root / ASIDE))
        for number, path in enumerate(sorted(reasons)):
            if os.path.lexists(root / path):  # else it went with its directory
                (place / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(root / path, place / path)
            if number < _LINES_ON_WHAT_IS_MOVED:
                log.warning("moving aside %s, which %s", path, reasons[path])
    except OSError as error:
        raise SyncdError(
            f"cannot move {error.filename} aside: {error.strerror}",
            "run syncd as the user who owns the root",
        ) from None
    log.warning("moved %s to %s, which is not uploaded", count(len(reasons), "path"), place)
