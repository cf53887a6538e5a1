"""Just enough of the protobuf wire format to read the messages of TensorBoard and W&B."""

import struct
from collections.abc import Iterator

from syncd.metrics.readers import limits
from syncd.metrics.readers.values import BrokenRecordError

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MALFORMED = "it is not a protobuf message"


class Message:
    """Fields by number. An absent one, or one of another type, reads as protobuf's default."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[int | bytes]] = {}
        for count, (field, value) in enumerate(_fields(data)):
            if count == limits.VALUES:
                raise BrokenRecordError(f"it has more than {limits.VALUES} values")
            self._fields.setdefault(field, []).append(value)

    def __contains__(self, field: int) -> bool:
        return field in self._fields

    def integer(self, field: int) -> int:
        value = self._fields.get(field, [0])[-1]
        if isinstance(value, bytes):  # A packed list.
            value = _varint(value, 0)[0]
        return value - 2**64 if value >= 2**63 else value

    def data(self, field: int) -> bytes:
        value = self._fields.get(field, [b""])[-1]
        return value if isinstance(value, bytes) else b""

    def string(self, field: int) -> str:
        return self.data(field).decode(errors="replace")

    def repeated(self, field: int) -> list[bytes]:
        return [data for data in self._fields.get(field, []) if isinstance(data, bytes)]

    def strings(self, field: int) -> list[str]:
        return [data.decode(errors="replace") for data in self.repeated(field)]

    def fixed(self, field: int, code: str) -> int | float | None:
        """A field that is exactly one number with this `struct` code."""
        data = self.data(field)
        if len(data) != struct.calcsize(f"<{code}"):
            return None
        value: int | float = struct.unpack(f"<{code}", data)[0]
        return value

    def message(self, field: int) -> "Message":
        return Message(self.data(field))

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self.repeated(field))


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        field, kind = key >> 3, key & 7
        if kind == _VARINT:
            value, position = _varint(data, position)
            yield field, value
            continue
        if kind == _LENGTH_DELIMITED:
            size, position = _varint(data, position)
        elif kind in _FIXED_SIZES:
            size = _FIXED_SIZES[kind]
        else:
            raise BrokenRecordError(_MALFORMED)
        if position + size > len(data):
            raise BrokenRecordError(_MALFORMED)
        yield field, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value % 2**64, position + index + 1
    raise BrokenRecordError(_MALFORMED)
