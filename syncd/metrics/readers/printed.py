"""The rows of `--parse`: from the transcripts of `syncd run`, or a sidecar's console logs."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from syncd.base.text import decode
from syncd.capture.logs import LogFormat, log_format
from syncd.capture.trial import Trial
from syncd.console.printed import Bar, Values, end_of_lines
from syncd.console.transcript import ROWS, Transcripts
from syncd.metrics.readers import limits, names
from syncd.metrics.readers.catalog import Catalog
from syncd.metrics.readers.lines import LineReader, Place
from syncd.metrics.readers.protocol import Batch, Reader, ReadRequest, Record
from syncd.metrics.readers.sources import Source, Sources, oldest_first
from syncd.metrics.readers.values import as_step, find_step_key, flatten, parse_object
from syncd.process.parsing import ParserProcess

PRINTED = "printed"

_EVERY_FORMAT = "*"


class PrintedCatalog(Catalog):
    """Rows come from the console, and from no log but those that `--metrics` names.

    The other logs hold the same numbers. With `transcripts`, the console is that of the root.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        root: Path,
        transcripts: Transcripts | None,
        metric_globs: Sequence[str],
        exclude_keys: Iterable[str],
        step_key: str | None,
    ) -> None:
        super().__init__(metric_globs, exclude_keys, step_key)
        self._named = Catalog(metric_globs, exclude_keys, step_key) if metric_globs else None
        self._root, self._transcripts = root, transcripts
        self._printed = RowsReader() if transcripts else ConsoleLogReader(patterns)

    def is_metrics(self, path: str) -> bool:
        return super().is_metrics(path) or self._is_printed(path)

    def is_table(self, path: str) -> bool:
        return super().is_table(path) and not self._is_printed(path)

    def reader(self, path: str, name: str | None = None) -> Reader:
        return self._printed if name == PRINTED else super().reader(path, name)

    def sources(
        self, trial: Trial, chosen: str | None, *, anonymous: bool = False, begun: bool = True
    ) -> Sources | None:
        named = self._named and self._named.sources(trial, chosen, anonymous=anonymous, begun=begun)
        files = [*(named.files if named else ()), *self._consoles(trial)]
        has_the_command = self._transcripts and trial.directory == self._root
        choice = named.choice if named else chosen or _EVERY_FORMAT
        return Sources(choice, files) if files or has_the_command else None

    def passed_over(self, trial: Trial, sources: Sources | None) -> Iterator[tuple[str, str]]:
        if self._named:
            yield from self._named.passed_over(trial, sources)
            return
        for path in filter(names.is_named_as_log, sorted(trial.files)):
            if not (names.is_in_checkpoint(path) or names.is_tracker_copy(path)):
                yield path, "with --parse, rows come from the console; --metrics can name it too"

    def _is_printed(self, path: str) -> bool:
        return self._printed.claims(path) and not (self._named and self._named.is_metrics(path))

    def _consoles(self, trial: Trial) -> list[Source]:
        if not (transcripts := self._transcripts):
            return oldest_first(
                [
                    Source(path, names.prefix(path), names.attempt_group(path), reader=PRINTED)
                    for path in filter(self._is_printed, trial.files)
                ]
            )
        ours = [t for t in transcripts.all() if not t.rank and trial.directory == self._root]
        return [
            # An absolute path leads to the same file from any trial's directory.
            Source(str(transcripts.directory(t) / ROWS), attempt_group=t.name, reader=PRINTED)
            for t in ours
        ]


class _Place(Place):
    bar: Bar = msgspec.field(default_factory=Bar)

    fractional: set[str] = set()  # noqa: RUF012 - msgspec copies it
    """The keys that look like a step, and have turned out not to count."""


class RowsReader(LineReader[_Place]):
    """What the scribe has found."""

    rank = 0
    place_type = _Place

    def claims(self, path: str) -> bool:
        return path.startswith("/")

    def parse(self, line: str, place: _Place, step_key: str | None) -> Iterator[Record]:
        row = parse_object(line)
        yield dataclasses.replace(_record(row["values"], place, step_key), time=row["time"])


class ConsoleLogReader:
    """A file that the output was sent to."""

    rank = 0

    def __init__(self, patterns: Sequence[str]) -> None:
        self._parser = ParserProcess(patterns)

    def claims(self, path: str) -> bool:
        is_a_copy = names.is_in_checkpoint(path) or names.is_tracker_copy(path)
        return log_format(names.file_name(path)) is LogFormat.CONSOLE and not is_a_copy

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        # The standard codec, since it keeps the NaN of a row that waits for its step.
        place = msgspec.convert(json.loads(request.memo or b"{}"), _Place)
        file.seek(request.offset)
        data = file.read(limits.BATCH_BYTES)
        is_full = len(data) == limits.BATCH_BYTES
        data = data[: end_of_lines(data) or is_full * len(data)]
        rows, place.bar = self._parser.parse(decode(data), place.bar) if data else ([], place.bar)
        records = [_record(row.values, place, request.step_key) for row in rows]
        memo = json.dumps(msgspec.to_builtins(place)).encode()
        return Batch(records, request.offset + len(data), memo, (), place.step_key)


def _record(printed: Values, place: _Place, chosen: str | None) -> Record:
    """Lines differ in their keys, so the step is the best one that any has had so far."""
    values = flatten(printed)
    while (key := find_step_key(values.keys() - place.fractional)) and as_step(values[key]) is None:
        place.fractional.add(key)
    keys = {key, place.step_key} - place.fractional
    place.step_key = key = chosen or find_step_key(filter(None, keys))
    return Record(values, as_step(values.get(key or "")), step_key=key)
