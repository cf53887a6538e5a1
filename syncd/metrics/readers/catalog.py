"""Decides which of a trial's files its rows come from, and who reads them."""

import contextlib
import dataclasses
import fnmatch
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from syncd.base import registry
from syncd.base.redaction import MASK, is_secret_setting, redact_setting
from syncd.base.text import decode
from syncd.capture.joining import JoinedTrial
from syncd.capture.logs import may_be_a_log
from syncd.capture.offline_runs import OfflineRun
from syncd.capture.trial import Stamp, Trial
from syncd.capture.trials import BARE_EVENT_FILE_BYTES
from syncd.errors import SyncdError, UsageError
from syncd.metrics.readers import (
    axis,
    history,
    limits,
    monitor,
    names,
    offline_records,
    sampling,
    unread,
)
from syncd.metrics.readers.clashes import subjects_that_clash
from syncd.metrics.readers.csv import CsvReader
from syncd.metrics.readers.jsonl import JsonLinesReader
from syncd.metrics.readers.plugin_errors import naming_the_plugin
from syncd.metrics.readers.protocol import Batch, Reader, ReadRequest, Record, Selective, Value
from syncd.metrics.readers.sources import Source, Sources, oldest_first

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

log = logging.getLogger(__name__)

_EVERY_FORMAT = "*"
_GUESSING = frozenset({"csv", "jsonl"})
"""These readers only guess whether a file is a log, so the user's word outranks theirs."""

_MAYBE_ROWS = (".json", "progress.txt", "log.txt", "training.log")
_TRAINER_STATE, _EVENTS, _OFFLINE, _HISTORY, _MONITOR = (
    "huggingface",
    "tensorboard",
    "offline",
    "json",
    "monitor",
)
_IN_ANOTHER_FORMAT = "this run is read from {} files; --metrics can name both formats"
_NO_START = sampling.Start(frozenset(), False, None)


class Catalog:
    """The installed readers, with the user's options.

    `metric_globs` have the syntax of `.gitignore`; `exclude_keys` are shell patterns.
    """

    def __init__(
        self,
        metric_globs: Iterable[str] = (),
        exclude_keys: Iterable[str] = (),
        step_key: str | None = None,
    ) -> None:
        self._step_key = step_key
        self._readers: dict[str, Reader] = registry.create_all("syncd.readers")
        self._reported: set[str] = set()
        modules = {name: type(reader).__module__ for name, reader in self._readers.items()}
        self._of_plugins = {name for name in modules if not modules[name].startswith("syncd.")}
        self._ends: dict[str, ReadRequest] = {}
        self._globs = _compile_globs(list(metric_globs))
        patterns = [fnmatch.translate(glob + tail) for glob in exclude_keys for tail in ("", "/*")]
        self._excluded = re.compile("|".join(patterns)) if patterns else None

    def is_metrics(self, path: str) -> bool:
        """Whether a file may hold rows, by its name alone."""
        if self._globs is not None:
            wanted = self._globs.match_file(path)
        else:
            wanted = self._claimant(path) is not None and not names.is_named_as_data(path)
        return wanted and not names.is_tracker_copy(path)

    def grows(self, path: str) -> bool:
        """Whether a file is a log by the word of a plugin's reader, or of `--metrics`."""
        if not self._of_plugins and self._globs is None:
            return False
        name = self._claimant(path)
        return name in self._of_plugins or (name is None and self.is_metrics(path))

    def end_of_records(self, path: str, file: BinaryIO, start: int) -> int | None:
        """Where a plugin's reader stops in a log that is whole up to `start`; None for another."""
        if (name := self._claimant(path)) is None or name not in self._of_plugins:
            return None
        request = self._ends.get(path, ReadRequest(path))
        request = request if request.offset == start else ReadRequest(path)
        with contextlib.suppress(SyncdError), naming_the_plugin(reader := self._readers[name]):
            while True:  # what it cannot read, the metrics pipeline reports
                file.seek(request.offset)
                if (batch := reader.read(file, request)).offset == request.offset:
                    break
                request = ReadRequest(path, batch.offset, batch.memo)
        self._ends[path] = request
        return request.offset

    def holds_history(self, root: Path, path: str, stamp: Stamp) -> bool:
        """Whether a file under the root is a log that `is_metrics` cannot know by its name."""
        if self._globs is not None or not path.lower().endswith(".json"):
            return False
        return bool(self._histories(Trial("", root, {path: stamp})))

    def offline_run(self, root: Path, path: str, stamp: Stamp) -> OfflineRun | None:
        return offline_records.run_of(root / path, stamp)

    def reader(self, path: str, name: str | None = None) -> Reader:
        if name == _MONITOR:
            return monitor.MonitorReader()
        name = name or self._claimant(path)
        return _TextReader() if name is None else self._readers[name]

    def sources(
        self, trial: Trial, chosen: str | None, *, anonymous: bool = False, begun: bool = True
    ) -> Sources | None:
        """The files to read, or None while there are none.

        An `anonymous` trial is known by its first row, so its first log must stay the first.
        Until a trial has `begun` to give rows, only the format in `chosen` is binding.
        """
        if isinstance(trial, JoinedTrial):
            return self._joined_sources(trial, chosen, anonymous=anonymous, begun=begun)
        if not trial.named and names.is_tracker_copy(f"{trial.name}/"):
            logs = {
                path: stamp for path, stamp in trial.files.items() if names.is_offline_log(path)
            }
            trial = dataclasses.replace(trial, files=logs)
        found = self._in_one_format(trial, chosen, anonymous=anonymous, begun=begun)
        files = [*found.files] if found else []
        # Episodes are in no other log, so they go with any format.
        files += self._monitors(trial, {source.path for source in files})
        return Sources(found.choice if found else chosen or "csv", files) if files else None

    def step_key_of(self, trial: Trial, source: Source) -> str | None:
        """The step of a table, as far as its first rows show."""
        if source.reader == _HISTORY:
            return history.step_key_of(trial, source.path, self._step_key)
        if source.reader == _MONITOR:
            return monitor.STEP_KEY
        key = source.step_key or self._start(trial, source.path).step_key
        return None if key == axis.ROW_NUMBER else key

    def is_table(self, path: str) -> bool:
        """Whether a log is CSV or JSON Lines, whose steps mean whatever their writer liked."""
        return (self._claimant(path) or "csv") in _GUESSING

    def passed_over(self, trial: Trial, sources: Sources | None) -> Iterator[tuple[str, str]]:
        """The files that a user may well take for logs, each with why it is not read."""
        if isinstance(trial, JoinedTrial):
            yield from self._passed_over_in_parts(trial, sources)
            return
        if names.is_tracker_copy(f"{trial.name}/"):
            return
        form = _parse_choice(sources.choice)[0] if sources else None
        read = {source.path for source in sources.files} if sources else set()
        in_other_formats = []
        if form and self._globs is None:
            offline = self._select(trial, _OFFLINE, [*filter(names.is_offline_log, trial.files)])
            in_other_formats = sorted({*offline, *self._histories(trial)} - read)
        yield from ((path, _IN_ANOTHER_FORMAT.format(form)) for path in in_other_formats)
        for path in _worth_a_look(trial.files.keys() - read - {*in_other_formats}):
            if self._globs is not None and not self.is_metrics(path):
                continue
            name = self._claimant(path)
            if not (names.is_table(path) or path.lower().endswith(".json")):
                continue  # mostly console output
            start = self._start(trial, path) if name in _GUESSING else _NO_START
            may_hold_lists = name in {None, "jsonl"} and not start.has_steps
            if may_hold_lists and (why := unread.why_not_lists(trial, path)):
                yield path, why
            elif sources and not (start.has_steps or names.is_table(path)):
                continue  # a summary
            elif why := unread.why_not(
                path, start, is_missed=not sources or (name == form and not start.keys)
            ):
                yield path, why
            elif (
                form in {*_GUESSING, _OFFLINE, _HISTORY}
                and name != form
                and self._adds_series(trial, start, read)
            ):
                yield path, _IN_ANOTHER_FORMAT.format(form)

    def tidy(self, record: Record, source: Source) -> Record:
        """Prefix the keys, drop the excluded ones and mask secrets. The step keeps its name."""
        values: dict[str, Value] = {}
        for key, value in record.values.items():
            name = source.prefix + key
            if key == record.step_key:
                step = value if record.step is None else record.step  # with earlier epochs added
                is_counted = self.is_table(source.path) or names.is_offline_log(source.path)
                values[key] = step if step != value and is_counted else value
            elif self._excluded and (self._excluded.match(name) or self._excluded.match(key)):
                continue
            elif isinstance(value, str):
                values[name] = MASK if is_secret_setting(key, value) else redact_setting(value)
            else:
                values[name] = value
        return dataclasses.replace(record, values=values)

    def _in_one_format(
        self, trial: Trial, chosen: str | None, *, anonymous: bool, begun: bool
    ) -> Sources | None:
        form, step_keys = _parse_choice(chosen)
        recorded = step_keys if chosen and begun else None
        claimed: dict[str | None, list[str]] = {}
        for path in trial.files:
            if self.is_metrics(path) or self._is_named_from_root(trial, path):
                claimed.setdefault(self._claimant(path), []).append(path)
        if self._globs is not None and form in {None, _EVERY_FORMAT}:
            paths = [p for name in claimed for p in self._select(trial, name, claimed[name])]
            return self._sources(trial, _EVERY_FORMAT, paths, [], recorded)
        may_yield = not (chosen or anonymous) and _TRAINER_STATE in claimed
        formats = [name for name in self._formats(form) if name != _HISTORY]
        if anonymous:  # the first row of an earlier version's choice must stay the first
            formats.sort(key=lambda name: name == _OFFLINE)
        for name in formats:
            paths = self._select(trial, name, claimed.get(name, []))
            if paths and not chosen and self._gives_way(trial, name, paths, anonymous=anonymous):
                continue
            if paths and not (may_yield and self._is_poorer(trial, name, paths, claimed)):
                further = self._further(trial, name, paths)
                return self._sources(trial, form or name, paths, further, recorded)
        for name in formats:
            if further := self._further(trial, name, []):
                return self._sources(trial, form or name, [], further, recorded)
        histories = self._histories(trial) if form in {None, _HISTORY} else []
        return self._sources(trial, _HISTORY, histories, [], [])

    def _gives_way(self, trial: Trial, name: str, paths: list[str], *, anonymous: bool) -> bool:
        """To a history: event files that have no row, and the history itself read line by line."""
        if name == _EVENTS and all(trial.files[p].size <= BARE_EVENT_FILE_BYTES for p in paths):
            return bool(self._histories(trial))
        return name == "jsonl" and not anonymous and {*paths} <= {*self._histories(trial)}

    def _histories(self, trial: Trial) -> list[str]:
        reader = history.HistoryReader()
        paths = [p for p in trial.files if reader.claims(p) and not names.is_tracker_copy(p)]
        return [
            *reader.select(trial, [p for p in paths if self._claimant(p) not in self._of_plugins])
        ]

    def _monitors(self, trial: Trial, read: set[str]) -> list[Source]:
        paths = filter(monitor.MonitorReader().claims, trial.files if self._globs is None else ())
        return [
            Source(path, monitor.prefix(path), reader=_MONITOR)
            for path in _worth_a_look(set(paths) - read)
            if self._start(trial, path).keys >= monitor.COLUMNS
        ]

    def _joined_sources(
        self, trial: JoinedTrial, chosen: str | None, *, anonymous: bool, begun: bool
    ) -> Sources | None:
        """Each folder's keys are as if it were alone, and so are the row ids of the first."""
        files: list[Source] = []
        for number, (folder, part) in enumerate(trial.parts()):
            if found := self.sources(part, chosen, anonymous=anonymous, begun=begun):
                chosen, begun = found.choice, True
                start = f"{part.name}/" if number else ""
                files += (
                    dataclasses.replace(
                        each,
                        path=folder + each.path,
                        attempt_group="" if each.reader == _MONITOR else start + each.attempt_group,
                        lineage=each.lineage and start + each.lineage,
                    )
                    for each in found.files
                )
        return Sources(chosen, files) if chosen and files else None

    def _passed_over_in_parts(
        self, trial: JoinedTrial, sources: Sources | None
    ) -> Iterator[tuple[str, str]]:
        chosen = sources.choice if sources else None
        for folder, part in trial.parts():
            read = self.sources(part, chosen)
            other = None if read else self.sources(part, None)
            for source in other.files if other and other.choice != _TRAINER_STATE else ():
                yield folder + source.path, _IN_ANOTHER_FORMAT.format(_parse_choice(chosen)[0])
            yield from ((folder + path, why) for path, why in self.passed_over(part, read or other))

    def _claimant(self, path: str) -> str | None:
        if not (self._of_plugins or may_be_a_log(path)):
            return None
        for name, reader in self._readers.items():
            try:
                if name != _HISTORY and reader.claims(path):  # that one goes by the content
                    return name
            except Exception:
                if name not in self._reported:
                    self._reported.add(name)
                    log.exception("the reader %r failed; report this to its authors", name)
        return None

    def _sources(
        self,
        trial: Trial,
        form: str,
        paths: list[str],
        further: list[str],
        step_keys: Sequence[str] | None,
    ) -> Sources | None:
        """`further` logs come last and rename no other, so runs that began without them go on."""

        def is_history(path: str) -> bool:
            if form != _EVERY_FORMAT or not (
                self.is_table(path) and path.lower().endswith(".json")
            ):
                return form == _HISTORY
            return history.is_one(trial, path)

        if step_keys is None:
            tables = filter(self.is_table, [*paths, *further])
            step_keys = sorted({k for p in tables if (k := self._start(trial, p).better_step_key)})

        def step_key_of(path: str) -> str | None:
            if self._step_key or not ((step_keys or path in further) and self.is_table(path)):
                return None
            start = self._start(trial, path)
            own = start.better_step_key if path in further else None
            fitting = [key for key in step_keys if key in start.counters]
            if start.better_step_key != axis.ROW_NUMBER:  # another log's lack is not this one's
                fitting = [key for key in fitting if key != axis.ROW_NUMBER]
            return next(iter(fitting), own)

        def describe(some: list[str], among: list[str]) -> list[Source]:
            def keys_of(path: str) -> frozenset[str]:
                if is_history(path):
                    return history.keys_of(trial, path)
                start = self._start(trial, path)
                return start.keys - start.counters if path in further else start.keys

            clashing = subjects_that_clash(among, keys_of) if some else set()
            files = []
            for path in some:
                prefix, subject = names.prefix(path), names.subject(path)
                if (prefix, subject) in clashing:
                    prefix += f"{subject}/"
                group = names.attempt_group(path)
                is_state = self._claimant(path) == _TRAINER_STATE
                lineage = f"{prefix}{group}/{names.file_name(path)}" if is_state else None
                reader = _HISTORY if is_history(path) else None
                files.append(Source(path, prefix, group, step_key_of(path), lineage, reader))
            return oldest_first(files)

        files = describe(paths, paths) + describe(further, [*paths, *further])
        choice = f"{form}:{','.join(step_keys)}" if step_keys else form
        return Sources(choice, files) if files else None

    def _further(self, trial: Trial, name: str, selected: list[str]) -> list[str]:
        """The tables that only their rows show to be logs."""
        if name not in _GUESSING or self._globs is not None:
            return []
        found = []
        for path in _worth_a_look(trial.files.keys() - set(selected)):
            if self._claimant(path) != name:
                continue
            start = self._start(trial, path)
            if names.is_named_as_data(path):  # DVCLive names each table after its one series
                stem = names.file_name(path).rpartition(".")[0]
                is_log = start.has_steps and start.keys == {stem}
            else:
                is_log = bool(start.better_step_key and start.keys - start.counters)
            found += [path] if is_log else []
        return found

    def _is_poorer(
        self, trial: Trial, name: str, paths: list[str], claimed: dict[str | None, list[str]]
    ) -> bool:
        """Whether tables have no plain step, and the trainer's own state is there to be read."""
        if name not in _GUESSING or self._step_key:
            return False
        keys = (self._start(trial, path).step_key for path in paths)
        return all(key is None or axis.counts_rounds(key) for key in keys) and bool(
            self._select(trial, _TRAINER_STATE, claimed[_TRAINER_STATE])
        )

    def _adds_series(self, trial: Trial, start: sampling.Start, read: set[str]) -> bool:
        """Whether a log is more than a copy, in another format, of those that are read."""
        if not (start.keys and (start.has_steps or start.better_step_key)):
            return False
        others = [self._start(trial, path).keys or history.keys_of(trial, path) for path in read]
        return any(others) and all(map(start.keys.isdisjoint, others))

    def _is_named_from_root(self, trial: Trial, path: str) -> bool:
        return self._globs is not None and self.is_metrics(f"{trial.name}/{path}".lstrip("/"))

    def _formats(self, chosen: str | None) -> Iterable[str]:
        if chosen is None or chosen == _EVERY_FORMAT:
            return self._readers
        if chosen not in self._readers:
            raise SyncdError(
                f"this run's rows came from the reader {chosen!r}, which is not installed",
                "install the package that provides it",
            )
        return [chosen]

    def _select(self, trial: Trial, name: str | None, paths: list[str]) -> list[str]:
        if name is None or not paths or (self._globs is not None and name in _GUESSING):
            return paths
        reader = self._readers[name]
        if not isinstance(reader, Selective):
            return paths
        with naming_the_plugin(reader):
            selected = list(reader.select(trial, paths))
        if self._step_key and name in _GUESSING:
            others = (p for p in paths if p not in selected and not names.is_in_checkpoint(p))
            selected += [p for p in others if (s := self._start(trial, p)).has_steps and s.keys]
        return selected

    def _start(self, trial: Trial, path: str) -> sampling.Start:
        start = sampling.start_of(trial, path, self.reader(path), self._step_key)
        return start or _NO_START


class _TextReader:
    """For a file that the user named and no reader claims: JSON Lines if it starts so, else CSV."""

    rank = 100

    def claims(self, path: str) -> bool:
        return True

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        file.seek(0)
        first = decode(file.read(4096)).lstrip("\0 \t\r\n")[:1]
        return (JsonLinesReader() if first == "{" else CsvReader()).read(file, request)


def _worth_a_look(paths: Iterable[str]) -> Iterator[str]:
    """The tables and JSON files, without copies. A data set's many tables are not all opened."""
    examples = 0
    for path in sorted(p for p in paths if names.is_table(p) or p.lower().endswith(_MAYBE_ROWS)):
        if names.is_in_checkpoint(path) or names.is_tracker_copy(path):
            continue
        is_data = names.is_named_as_data(path)
        examples += is_data
        if not is_data or examples <= limits.DATA_TABLES:
            yield path


def _parse_choice(choice: str | None) -> tuple[str | None, list[str]]:
    form, _, step_keys = (choice or "").partition(":")
    if step_keys and form in {*_GUESSING, _EVERY_FORMAT}:
        return form, step_keys.split(",")
    return choice, []


def _compile_globs(globs: Sequence[str]) -> "GitIgnoreSpec | None":
    if not globs:
        return None
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(g.removeprefix("./") for g in globs)
    except (ValueError, re.error) as error:
        raise UsageError(f"cannot use --metrics: {error}", "correct the pattern") from None
