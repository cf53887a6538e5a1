"""Checks of safetensors and .npy files, whose headers state how much data follows."""

import ast
import json
import re

from syncd.capture.formats import pickles
from syncd.capture.formats.inspection import CUT_SHORT, UNCHECKED, Contents, Inspection

NPY_START = b"\x93NUMPY"
_NPY_LENGTH_WIDTHS = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}
_LARGEST_NPY_HEADER = 1 << 17
_LARGEST_SAFETENSORS_HEADER = 100_000_000
_LARGEST_FILE = 1 << 63
_SCALAR = re.compile(r"[<>|=]?([biufcmMSUV])([0-9]{1,10})(\[\w+\])?")
_BAD_HEADER = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class _HoldsObjectsError(Exception):
    """The array has no fixed size, because it is stored as a pickle."""


def is_safetensors(start: bytes, name: str) -> bool:
    is_named = name.endswith(".safetensors")
    if len(start) < 9:
        return is_named
    is_in_bounds = int.from_bytes(start[:8], "little") <= _LARGEST_SAFETENSORS_HEADER
    return is_in_bounds and start[8:].startswith(b"{" if is_named else b'{"')


def inspect_safetensors(contents: Contents) -> Inspection:
    length = contents.number(0, 8)
    if contents.size < max(9, 8 + length):
        return CUT_SHORT
    try:
        header = json.loads(contents.read(8, length))
        ends = (t["data_offsets"][1] for name, t in header.items() if name != "__metadata__")
        stated = int(8 + length + max(ends, default=0))
    except _BAD_HEADER:
        return UNCHECKED
    return contents.against(stated)


def inspect_npy(contents: Contents) -> Inspection:
    if contents.size < 12:
        return CUT_SHORT
    width = _NPY_LENGTH_WIDTHS.get(contents.read(6, 2))
    if width is None or (length := contents.number(8, width)) > _LARGEST_NPY_HEADER:
        return UNCHECKED
    data_at = 8 + width + length
    if contents.size < data_at:
        return CUT_SHORT
    try:
        # Only the names of fields can be other than ASCII, and they do not matter here.
        header = ast.literal_eval(contents.read(8 + width, length).decode("latin-1"))
        stated = data_at + _array_size(header["descr"], header["shape"])
    except _HoldsObjectsError:
        return pickles.inspect(contents, data_at, is_certain=True)
    except (*_BAD_HEADER, SyntaxError, MemoryError):  # the parser's word for too deep
        return UNCHECKED
    return contents.against(stated)


def _array_size(dtype: object, shape: tuple[object, ...] = ()) -> int:
    size = _item_size(dtype)
    for extent in shape:
        if not isinstance(extent, int) or not 0 <= size * extent < _LARGEST_FILE:
            raise ValueError("not a shape")
        size *= extent
    return size


def _item_size(dtype: object) -> int:
    match dtype:
        case list():  # padding is listed too, as fields without a name
            return sum(_array_size(*field[1:]) for field in dtype)
        case tuple():
            return _array_size(*dtype)
        case "|O" | "|O4" | "|O8":
            raise _HoldsObjectsError
        case str() if scalar := _SCALAR.fullmatch(dtype):
            return int(scalar[2]) * (4 if scalar[1] == "U" else 1)
    raise ValueError("not a dtype")
