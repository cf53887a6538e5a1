"""Decides which of a trial's files its rows come from, and who reads them."""

import contextlib
import dataclasses
import fnmatch
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from syncd.base import registry
from syncd.base.redaction import MASK, is_secret_name, redact
from syncd.base.text import decode
from syncd.capture.trial import Trial
from syncd.errors import SyncdError, UsageError
from syncd.metrics.readers import names, sampling
from syncd.metrics.readers.clashes import subjects_that_clash
from syncd.metrics.readers.csv import CsvReader
from syncd.metrics.readers.jsonl import JsonLinesReader
from syncd.metrics.readers.plugin_errors import naming_the_plugin
from syncd.metrics.readers.protocol import Batch, Reader, ReadRequest, Record, Selective, Value

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

log = logging.getLogger(__name__)

_EVERY_FORMAT = "*"
_GUESSING = frozenset({"csv", "jsonl"})
"""These readers only guess whether a file is a log, so the user's word outranks theirs."""


@dataclass(frozen=True, slots=True)
class Source:
    """A log that a trial's rows come from."""

    path: str

    prefix: str = ""
    """Keeps its keys apart from the same keys in other files."""

    attempt_group: str = ""
    """Files that differ in this were written by different attempts."""


@dataclass(frozen=True, slots=True)
class Sources:
    choice: str
    """Names the format. Record it, and pass it as `chosen` from then on."""

    files: Sequence[Source]
    """Oldest first."""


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

    def reader(self, path: str) -> Reader:
        name = self._claimant(path)
        return _TextReader() if name is None else self._readers[name]

    def sources(self, trial: Trial, chosen: str | None) -> Sources | None:
        """The files to read, or None while there are none."""
        if not trial.named and names.is_tracker_copy(f"{trial.name}/"):
            return None
        claimed: dict[str | None, list[str]] = {}
        for path in trial.files:
            if self.is_metrics(path) or self._is_named_from_root(trial, path):
                claimed.setdefault(self._claimant(path), []).append(path)
        if self._globs is not None and chosen in {None, _EVERY_FORMAT}:
            paths = [p for name in claimed for p in self._select(trial, name, claimed[name])]
            return self._sources(trial, _EVERY_FORMAT, paths)
        for name in self._formats(chosen):
            if paths := self._select(trial, name, claimed.get(name, [])):
                return self._sources(trial, chosen or name, paths)
        return None

    def passed_over(self, trial: Trial, sources: Sources | None) -> Iterator[tuple[str, str]]:
        """The tables that a user may well take for logs, each with why it is not read."""
        if names.is_tracker_copy(f"{trial.name}/"):
            return
        formats = _GUESSING & {sources.choice} if sources else _GUESSING
        read = {source.path for source in sources.files} if sources else set()
        for path in sorted(trial.files.keys() - read) if formats else ():
            is_table = names.is_table(path) or (not sources and path.endswith(".json"))
            if not (is_table and self.is_metrics(path) and self._claimant(path) in formats):
                continue
            if names.is_in_checkpoint(path):
                continue
            start = self._start(trial, path)
            if (skip := start.first_skipped) and not start.keys:
                yield path, f"it has no row that can be read; on line {skip.line}, {skip.reason}"
            elif start.keys and not start.has_steps and not sources:
                yield path, "its rows have no step; if it is a log, give --step-key or --metrics"

    def tidy(self, record: Record, source: Source) -> Record:
        """Prefix the keys, drop the excluded ones and mask secrets. The step stays as it is."""
        values: dict[str, Value] = {}
        for key, value in record.values.items():
            name = source.prefix + key
            if key == record.step_key:
                values[key] = value
            elif self._excluded and (self._excluded.match(name) or self._excluded.match(key)):
                continue
            elif isinstance(value, str):
                values[name] = MASK if is_secret_name(key) else redact(value)
            else:
                values[name] = value
        return dataclasses.replace(record, values=values)

    def _claimant(self, path: str) -> str | None:
        for name, reader in self._readers.items():
            try:
                if reader.claims(path):
                    return name
            except Exception:
                if name not in self._reported:
                    self._reported.add(name)
                    log.exception("the reader %r failed; report this to its authors", name)
        return None

    def _sources(self, trial: Trial, choice: str, paths: list[str]) -> Sources | None:
        clashing = subjects_that_clash(paths, lambda path: self._start(trial, path).keys)
        files = []
        for path in paths:
            prefix, subject = names.prefix(path), names.subject(path)
            if (prefix, subject) in clashing:
                prefix += f"{subject}/"
            files.append(Source(path, prefix, names.attempt_group(path)))
        return Sources(choice, _oldest_first(files)) if files else None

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
        return start or sampling.Start(frozenset(), False, None)


class _TextReader:
    """For a file that the user named and no reader claims: JSON Lines if it starts so, else CSV."""

    rank = 100

    def claims(self, path: str) -> bool:
        return True

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        file.seek(0)
        first = decode(file.read(4096)).lstrip("\0 \t\r\n")[:1]
        return (JsonLinesReader() if first == "{" else CsvReader()).read(file, request)


def _compile_globs(globs: Sequence[str]) -> "GitIgnoreSpec | None":
    if not globs:
        return None
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(g.removeprefix("./") for g in globs)
    except (ValueError, re.error) as error:
        raise UsageError(f"cannot use --metrics: {error}", "correct the pattern") from None


def _oldest_first(files: Sequence[Source]) -> list[Source]:
    started: dict[str, int] = {}
    for source in files:
        start = names.start_time(source.path)
        started[source.attempt_group] = min(start, started.get(source.attempt_group, start))
    # By names and not by mtimes, which change as files grow and when they are copied.
    return sorted(
        files,
        key=lambda source: (
            started[source.attempt_group],
            names.natural_order(source.attempt_group),
            names.start_time(source.path),
            names.natural_order(source.path),
        ),
    )
