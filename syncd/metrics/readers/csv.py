"""CSV and TSV: Lightning, Keras, Stable-Baselines3, Ultralytics, DeepSpeed, and home-made logs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from syncd.capture.logs import reader_of
from syncd.capture.trial import Trial
from syncd.metrics.readers import cells, limits, names, sampling
from syncd.metrics.readers.lines import LineReader, Place
from syncd.metrics.readers.protocol import Record, Skipped, Value
from syncd.metrics.readers.values import BrokenRecordError, find_step_key, make_record, text


class Table(Place):
    columns: tuple[str, ...] = ()
    delimiter: str = ","
    decimal_mark: str = ""
    has_rows: bool = False
    restarted: bool = False

    unclosed: str = ""
    """The lines so far of a row that has a line break inside quotes."""

    unclosed_line: int = 0


class CsvReader(LineReader[Table]):
    rank = 30
    place_type = Table

    def claims(self, path: str) -> bool:
        return reader_of(names.file_name(path)) == "csv"

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        return sampling.select_logs(trial, paths, _is_log)

    def parse(self, line: str, place: Table, step_key: str | None) -> Iterator[Record | Skipped]:
        if "\0" in line.rstrip("\0") and not place.has_rows:
            raise BrokenRecordError("it is not text; save the file as CSV in UTF-8")
        if place.unclosed:
            earlier, place.unclosed = place.unclosed, ""
            # A stray quote must not swallow the good rows after it.
            too_long = place.line - place.unclosed_line >= limits.QUOTED_LINES
            if too_long or _is_whole_row(line, place):
                yield Skipped(place.unclosed_line, "a quote is never closed")
                place.unclosed_line = place.line
            else:
                line = f"{earlier}\n{line}"
        else:
            place.unclosed_line = place.line
        if not line.strip(",;|\t ") or (line.startswith("#") and not _is_header(line, place)):
            return
        row = cells.split(line, place.delimiter)
        if row is None:
            place.unclosed = line
        elif _is_header(line, place, row):
            _adopt_header(line, place)
        elif any(row) and (values := _values(row, place)):
            yield make_record(values, step_key or place.step_key, restarted=place.restarted)
            place.has_rows, place.restarted = True, False


def _is_whole_row(line: str, table: Table) -> bool:
    row = cells.split(line, table.delimiter)
    return row is not None and len(row) == len(table.columns) and any(map(cells.is_number, row))


def _header(line: str) -> tuple[str, list[str]]:
    line = line.lstrip("# ")  # As numpy.savetxt writes it.
    delimiter = cells.guess_delimiter(line)
    return delimiter, cells.split(line, delimiter) or []


def _is_header(line: str, table: Table, row: Sequence[str] = ()) -> bool:
    """Any line of names replaces a title; after the first row, it must resemble the header."""
    if table.has_rows and any(map(cells.is_number, row)):
        return False
    _, columns = _header(line)
    step_key = find_step_key(columns)
    has_numbers = any(map(cells.is_number, columns))
    if table.has_rows:
        shared = set(columns) & set(table.columns) - {""}
        return not has_numbers and len(shared) >= min(2, len(table.columns))
    if has_numbers:  # Columns may be called 0 and 1, but a row does not hold the word "step".
        return step_key is not None and table.step_key is None
    return any(columns) and (step_key is not None or table.step_key is None)


def _adopt_header(line: str, table: Table) -> None:
    table.delimiter, columns = _header(line)
    seen: Counter[str] = Counter()
    unique = []
    for column in columns:
        name = text(column[: limits.KEY_LENGTH])
        unique.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    table.columns = tuple(unique)
    table.step_key = find_step_key(unique)
    table.restarted = table.has_rows


def _values(row: Sequence[str], table: Table) -> dict[str, Value]:
    if not table.columns:
        raise BrokenRecordError("no line above it names the columns")
    width = len(table.columns)
    if any(table.columns[len(row) :]) or any(row[width:]):
        raise BrokenRecordError(f"it has {len(row)} cells, and the header has {width}")
    table.decimal_mark = table.decimal_mark or cells.decimal_mark(row, table.delimiter)
    values = {}
    for column, cell in zip(table.columns, row, strict=False):
        # Between commas a point is a decimal point, whatever a quoted cell has shown.
        mark = "." if table.delimiter == "," and "," not in cell else table.decimal_mark
        value = cells.parse(cell, mark) if column and cell else None
        if value is not None:
            values[column] = value
    step = values.get(table.step_key or "")
    if isinstance(step, str) and all(isinstance(value, str) for value in values.values()):
        raise BrokenRecordError("it holds no number")
    return values


def _is_log(file: BinaryIO) -> bool | None:
    return sampling.has_steps(CsvReader(), file)
