"""HTTP/2's frames, as RFC 9113 numbers them."""

import struct
from collections.abc import Iterable

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# A frame's head has its length and its type in one word, then its flags, and its stream.
HEAD = struct.Struct(">IBI")
SETTING = struct.Struct(">HI")

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 3, 4, 5, 6
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, FRAME_SIZE_ERROR = 0, 1, 3, 6
REFUSED_STREAM, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 9, 11

FIXED_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
DEFAULT_WINDOW, MAX_WINDOW, DEFAULT_FRAME_BYTES = (1 << 16) - 1, (1 << 31) - 1, 1 << 14
ID_MASK = (1 << 31) - 1


class ProtocolError(Exception):
    """The peer broke HTTP/2's rules or our limits, and its connection ends."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def header_block(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """HPACK's plain literals. The first byte sets its table's size to 0, which suits any setting of the peer's."""
    return b"\x20" + b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers)


def _literal(text: bytes) -> bytes:
    if len(text) < 0x7F:
        return b"%c%b" % (len(text), text)
    written, rest = bytearray(b"\x7f"), len(text) - 0x7F
    while rest > 0x7F:
        written.append(rest & 0x7F | 0x80)
        rest >>= 7
    return b"%b%c%b" % (bytes(written), rest, text)
