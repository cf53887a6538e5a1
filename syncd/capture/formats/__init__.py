"""Spots files that a dying writer left unfinished. No framework is imported, and nothing is run."""

from syncd.capture.formats import arrays, hdf5, pickles, zips
from syncd.capture.formats.documents import LARGEST_CHECKED_JSON, is_json, is_json_or_json_lines
from syncd.capture.formats.inspection import UNCHECKED, Contents, Inspection

__all__ = [
    "LARGEST_CHECKED_JSON",
    "Inspection",
    "inspect",
    "is_json",
    "is_json_or_json_lines",
]


def inspect(descriptor: int, name: str, size: int, known: bytes = b"") -> Inspection:
    """What the format of a file's first `size` bytes tells about whether they are whole.

    `known` is as much of its start as has been read already.
    """
    contents = Contents(descriptor, size, known)
    start = contents.read(0, 10)
    if start.startswith(zips.STARTS):
        return zips.inspect(contents)
    if start.startswith(arrays.NPY_START):
        return arrays.inspect_npy(contents)
    # Before pickles, since the length of its header can look like the start of one.
    if arrays.is_safetensors(start, name):
        return arrays.inspect_safetensors(contents)
    if start.startswith(pickles.STARTS):
        return pickles.inspect(contents, is_certain=name.endswith(pickles.SUFFIXES))
    if (at := hdf5.find_superblock(contents, name)) is not None:
        return hdf5.inspect(contents, at)
    return UNCHECKED
