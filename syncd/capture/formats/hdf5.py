"""The check of HDF5 files, whose superblock states where they end."""

from syncd.capture.formats.inspection import CUT_SHORT, UNCHECKED, WINDOW, Contents, Inspection

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad", ".mat", ".nc")
_SMALLEST_USER_BLOCK = 512
_ADDRESSES_AT = {0: 24, 1: 28, 2: 12, 3: 12}
_DRIVERS_OF_SEVERAL_FILES = (b"NCSAfami", b"NCSAmult")
_OPEN_FOR_WRITING, _READABLE_MEANWHILE = 1, 4
_NOT_CLOSED = Inspection("was not closed by its writer")


def find_superblock(contents: Contents, name: str) -> int | None:
    """Its offset. Only a telling name is worth further reads, to look past a large user block."""
    limit = contents.size if name.endswith(_SUFFIXES) else WINDOW
    if limit <= WINDOW and _SIGNATURE not in contents.read(0, WINDOW):
        return None
    at = 0
    while at < limit:
        if contents.read(at, len(_SIGNATURE)) == _SIGNATURE:
            return at
        at = max(_SMALLEST_USER_BLOCK, 2 * at)
    return None


def inspect(contents: Contents, at: int) -> Inspection:
    block = contents.read(at, WINDOW)
    if len(block) < 16:
        return CUT_SHORT
    version = block[8]
    width = block[13 if version < 2 else 9]
    if version not in _ADDRESSES_AT or width not in {2, 4, 8, 16}:
        return UNCHECKED
    first = at + _ADDRESSES_AT[version]
    if contents.size < first + 6 * width:
        return CUT_SHORT
    base, _, end, fourth, _, sixth = (contents.number(first + n * width, width) for n in range(6))
    is_undefined = end == 256**width - 1
    # With another base it is a part of something else, such as the first member of a tar.
    if base != at or is_undefined or any(d in block for d in _DRIVERS_OF_SEVERAL_FILES):
        return UNCHECKED
    if contents.size < end:
        return CUT_SHORT
    # The library refuses to open such a file. Before version 3 it ignores these flags.
    if version == 3 and block[11] & _OPEN_FOR_WRITING:
        return UNCHECKED if block[11] & _READABLE_MEANWHILE else _NOT_CLOSED
    # Data goes to the disk at once, but the root group only with the first flush.
    root = base + (sixth if version < 2 else fourth)
    if root >= end:
        return UNCHECKED
    if not any(contents.read(root, 4)):
        return _NOT_CLOSED
    flags = block[20] if version < 2 and len(block) > 20 else block[11]
    if flags & _OPEN_FOR_WRITING and contents.size > end:
        return _NOT_CLOSED
    return UNCHECKED  # an exception that unwinds the writer closes the file properly
