"""The `log_history` in the Hugging Face Trainer's `trainer_state.json`."""

import re
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgspec

from syncd.base.text import byte_order_mark, decode
from syncd.capture.trial import Trial
from syncd.errors import SyncdError
from syncd.metrics.readers import limits, names
from syncd.metrics.readers.protocol import Batch, ReadRequest, Record, Skipped
from syncd.metrics.readers.stat_cache import cached_by_stat
from syncd.metrics.readers.values import BrokenRecordError, flatten, make_record, parse_object

STATE_FILE = "trainer_state.json"

_STEP_KEY = "step"
_HISTORY = re.compile(rb'"log_history"\s*:\s*\[')
_TEXT = rb'"(?:[^"\\]++|\\.)*+'
# An object with nothing nested in it is one token, which is several times as fast.
_TOKEN = re.compile(
    rb'(?P<flat>\{(?:[^"\[\]{}]++|%b")*+\})|%b(?:"|\\?\Z)|[\[\]{}]' % (_TEXT, _TEXT), re.DOTALL
)
_COUNTER = re.compile(rb'"(global_step|max_steps)"\s*:\s*(\d{1,18})')
_EDGE_BYTES = 64 * 1024


class _Place(msgspec.Struct):
    line: int = 1
    ended: bool = False

    length: int = 0
    checksum: int = 0
    """Of the bytes from the start of the list to the end of the last entry that was read."""


class History(NamedTuple):
    """A whole state file in brief."""

    fingerprint: bytes
    """A few bytes for each row, so that one history extends another when this does."""

    finished: bool


class HuggingFaceReader:
    # After event files, which have the same numbers without waiting for the next checkpoint.
    rank = 50

    def claims(self, path: str) -> bool:
        return names.file_name(path) == STATE_FILE

    def select(self, trial: Trial, paths: Sequence[str]) -> Sequence[str]:
        by_prefix: dict[str, list[str]] = {}
        for path in paths:
            by_prefix.setdefault(names.prefix(path), []).append(path)
        return [found[0] for group in by_prefix.values() if (found := newest(trial, group))]

    def read(self, file: BinaryIO, request: ReadRequest) -> Batch:
        offset, step_key = request.offset, request.step_key or _STEP_KEY
        resumed = offset and request.memo
        place = msgspec.msgpack.decode(request.memo, type=_Place) if resumed else _Place()
        records: list[Record] = []
        skipped = []
        for gap, entry in () if place.ended else _next_entries(file, request):
            place.line += gap.count(b"\n")
            place.ended = entry == b"]"
            try:
                if entry.startswith((b"{", b"[")):
                    values = flatten(parse_object(decode(entry)))
                    records += [make_record(values, step_key)] if values else []
            except BrokenRecordError as error:
                skipped.append(Skipped(place.line, str(error)))
            place.line += entry.count(b"\n")
            offset += len(gap) + len(entry)
            if entry and not place.ended:
                place.length += len(gap) + len(entry)
                place.checksum = zlib.crc32(gap + entry, place.checksum)
        return Batch(records, offset, msgspec.msgpack.encode(place), skipped, step_key)

    def find_place(self, file: BinaryIO, memo: bytes) -> tuple[int, bytes] | None:
        known = msgspec.msgpack.decode(memo, type=_Place)
        if not (known.length and (found := _next_entries(file, ReadRequest(STATE_FILE)))):
            return None
        head, checksum = found[0][0], 0
        line, end = 1 + head.count(b"\n"), len(head) + known.length
        for offset in range(file.seek(len(head)), end, limits.BATCH_BYTES):
            block = file.read(min(limits.BATCH_BYTES, end - offset))
            line, checksum = line + block.count(b"\n"), zlib.crc32(block, checksum)
        place = msgspec.structs.replace(known, line=line, ended=False)
        return (end, msgspec.msgpack.encode(place)) if checksum == known.checksum else None


def newest(trial: Trial, paths: Sequence[str]) -> tuple[str, History] | None:
    """The last whole state written, or the longest that extends it, since copying mixes mtimes."""
    best: tuple[str, History] | None = None
    by_age = sorted(paths, key=lambda path: (trial.files[path].mtime_ns, names.natural_order(path)))
    for path in reversed(by_age):
        stamp = trial.files[path]
        if "tmp-checkpoint-" in path or (best and stamp.size <= trial.files[best[0]].size):
            continue
        history = cached_by_stat(trial.directory / path, stamp, _summarize)
        if history and (best is None or history.fingerprint.startswith(best[1].fingerprint)):
            best = path, history
    return best


def _next_entries(file: BinaryIO, request: ReadRequest) -> list[tuple[bytes, bytes]]:
    for size in (limits.BATCH_BYTES, limits.RECORD_BYTES):
        file.seek(request.offset)
        window = file.read(size)
        if request.offset:
            found = list(_entries(window, request.path))
        elif byte_order_mark(window)[0] != "utf-8":
            raise SyncdError(f"cannot read {request.path}: it is UTF-16", "save it as UTF-8")
        else:
            opening = _HISTORY.search(window)
            found = [(window[: opening.end()], b"")] if opening else []
        if found or len(window) < size:
            return found
    raise SyncdError(
        f"cannot read {request.path}: no entry of log_history ends within "
        f"{limits.RECORD_BYTES // 2**20} MiB of byte {request.offset}",
        "name another file with --metrics",
    )


def _entries(window: bytes, path: str) -> Iterator[tuple[bytes, bytes]]:
    """The whole items of a list, and its closing bracket, each with what comes before it."""
    depth = consumed = start = 0
    for token in _TOKEN.finditer(window):
        if token["flat"] and depth == 0:
            yield window[consumed : token.start()], token[0]
            consumed = token.end()
        elif token[0] in {b"{", b"["}:
            start = start if depth else token.start()
            depth += 1
            if depth > limits.DEPTH:
                if consumed:
                    return  # The entries before this one are good.
                raise SyncdError(
                    f"cannot read {path}: it is nested more than {limits.DEPTH} levels deep",
                    "name another file with --metrics",
                )
        elif token[0] in {b"}", b"]"}:
            if depth == 0:
                yield window[consumed : token.start()], b"]"
                return
            depth -= 1
            if depth == 0:
                yield window[consumed:start], window[start : token.end()]
                consumed = token.end()


def _summarize(file: BinaryIO) -> History | None:
    """Parses no entry, since each save brings a file with all of them."""
    fingerprint, offset, entry, finished = bytearray(), 0, b"", False
    while entry != b"]":
        if not (found := _next_entries(file, ReadRequest(STATE_FILE, offset))):
            return None
        for gap, entry in found:
            offset += len(gap) + len(entry)
            if entry.startswith(b"{"):
                fingerprint += zlib.crc32(entry.translate(None, b" \t\r\n")).to_bytes(4)
                # Only the entry that ends a training has this; evaluations may follow it.
                finished = b'"train_runtime"' in entry or (finished and b'"loss"' not in entry)
    file.seek(offset)
    tail = file.read(limits.RECORD_BYTES)
    parse_object('{"log_history": []' + decode(tail))  # Raises if the file is torn.
    file.seek(0)
    counters = {key: int(n) for key, n in _COUNTER.findall(file.read(_EDGE_BYTES) + tail)}
    at_last_step = counters.get(b"global_step", 0) >= counters.get(b"max_steps", 0) > 0
    return History(bytes(fingerprint), finished or at_last_step)
