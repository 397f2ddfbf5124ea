"""The outermost fields of a message, read and written without copying them.

protobuf would copy a tensor twice in each direction, and would turn a large message of empty fields into many times
its size in objects. So the numbers are taken out first, and protobuf sees only the small remainder.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import RequestError
from .messages import undecodable

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # These are the other two wire types.
_MAX_FIELDS = 1024


class Field(NamedTuple):
    number: int
    whole: memoryview  # This includes its tag and its length.
    content: memoryview


def fields(message: memoryview) -> Iterator[Field]:
    start = count = 0
    while start < len(message):
        if (count := count + 1) > _MAX_FIELDS:
            raise RequestError("too_large", f"a message has over {_MAX_FIELDS} fields; send numbers packed, or raw")
        tag, content_start = _read_varint(message, start)
        if (wire_type := tag & 7) == _SIZED:
            size, content_start = _read_varint(message, content_start)
            stop = content_start + size
        elif wire_type == _VARINT:
            _, stop = _read_varint(message, content_start)
        elif wire_type in _FIXED_BYTES:
            stop = content_start + _FIXED_BYTES[wire_type]
        else:
            raise undecodable()
        if stop > len(message):
            raise undecodable()
        yield Field(tag >> 3, message[start:stop], message[content_start:stop])
        start = stop


def opening(number: int, size: int) -> bytes:
    """What precedes a field of `size` bytes."""
    written = bytearray([number << 3 | _SIZED])
    while size > 0x7F:
        written.append(size & 0x7F | 0x80)
        size >>= 7
    written.append(size)
    return bytes(written)


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """The varint's value, and where it ends."""
    value = 0
    for place, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise undecodable()
