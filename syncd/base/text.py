"""Turns the bytes of users' files into text."""

import codecs
from typing import Any

_WINDOWS = "syncd_windows_1252"


def decode(data: bytes, encoding: str = "", *, must_be_unicode: bool = False) -> str:
    """As `encoding` or a byte order mark says, else as UTF-8, else as Windows-1252."""
    from bs4.dammit import UnicodeDammit  # slow to import, and many commands read no text

    if len(data) == byte_order_mark(data)[1]:
        return ""  # the library takes an empty text for a failure, and logs it
    text = UnicodeDammit(data, [encoding] if encoding else [], user_encodings=["utf-8", _WINDOWS])
    if must_be_unicode and text.original_encoding == _WINDOWS:
        raise UnicodeError
    return text.unicode_markup or ""


def byte_order_mark(head: bytes) -> tuple[str, int]:
    """The encoding and the length of the mark, for a reader that decodes a file line by line."""
    from bs4.dammit import EncodingDetector

    rest, name = EncodingDetector.strip_byte_order_mark(head := head[:3].ljust(4))
    return codecs.lookup(name or "utf-8").name, len(head) - len(rest)


def _decode_windows(data: Any, errors: str = "") -> tuple[str, int]:
    """Five bytes have no character there. Rows and their ids have U+FFFD for them."""
    return str(data, "cp1252", "replace"), len(data)


codecs.register({_WINDOWS: codecs.CodecInfo(codecs.getencoder("cp1252"), _decode_windows)}.get)
