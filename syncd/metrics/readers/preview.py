"""What `--parse` makes of the start of a console log, for a dry run and `doctor`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from syncd.base.words import count, listed
from syncd.capture.trial import Stamp
from syncd.config.units import MIB, format_size
from syncd.errors import SyncdError
from syncd.metrics.readers.printed import ConsoleLogReader
from syncd.metrics.readers.protocol import ReadRequest, Record

_BYTES_READ = 2 * MIB
_LOGS_READ = 3
_VALUES_SHOWN = 8


class Preview(NamedTuple):
    path: str
    records: list[Record]
    is_whole: bool

    def __str__(self) -> str:
        where = (
            self.path if self.is_whole else f"the first {format_size(_BYTES_READ)} of {self.path}"
        )
        step = next((r.step_key for r in reversed(self.records) if r.step is not None), None)
        axis = f", whose step is {step or 'their number'}" if self.records else ""
        return f"--parse finds {count(len(self.records), 'row')} in {where}{axis}"

    def examples(self) -> list[str]:
        """The first two rows and the last."""
        shown = [*self.records[:2], *self.records[2:][-1:]]
        pairs = ([f"{key}={value}" for key, value in row.values.items()] for row in shown)
        return [listed(of_a_row, _VALUES_SHOWN) for of_a_row in pairs]


def previews(
    reader: ConsoleLogReader, directory: Path, files: Mapping[str, Stamp], step_key: str | None
) -> Iterator[Preview]:
    """Of the newest few console logs among the files. Raises `SyncdError`."""
    logs = (path for path in files if files[path].size and reader.claims(path))
    for path in sorted(logs, key=lambda path: -files[path].mtime_ns)[:_LOGS_READ]:
        request, records = ReadRequest(path, step_key=step_key), list[Record]()
        try:
            with open(directory / path, "rb") as file:
                while request.offset < _BYTES_READ:
                    if (batch := reader.read(file, request)).offset == request.offset:
                        break
                    records += batch.records
                    request = ReadRequest(path, batch.offset, batch.memo, step_key)
        except OSError as error:
            raise SyncdError(f"cannot read {directory / path}: {error.strerror}") from None
        yield Preview(path, records, request.offset < _BYTES_READ)
