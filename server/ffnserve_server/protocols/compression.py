"""Compressed request bodies."""

import zlib
from collections.abc import Iterator

from ffnserve_ir.errors import quoted

from ..core.settings import Settings
from ..core.ticket import PAUSE, Steps, Ticket
from ..errors import RequestError, too_large
from .messages import Body, Head

# The budget's guess at how many times larger a body is once inflated. JSON shrinks by half, and floats hardly at all.
EXPECTED_RATIO = 2
_PIECE_BYTES = 1 << 18
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}


def compression_of(head: Head) -> int | None:
    """zlib's name for the request's Content-Encoding, or None if its body is not compressed."""
    return window_bits_of(head.headers.get(b"content-encoding"), "Content-Encoding")


def window_bits_of(given: bytes | None, header: str) -> int | None:
    if not given or given.lower() == b"identity":
        return None
    if given.lower() not in _WINDOW_BITS:
        shown = quoted(given.decode("latin-1"))
        raise RequestError("unsupported_encoding", f"{header} is {shown}; use gzip, deflate or none")
    return _WINDOW_BITS[given.lower()]


def inflate(body: Body, window_bits: int, is_json: bool, settings: Settings, ticket: Ticket) -> Steps[Body]:
    limit, flag = settings.max_inflated_bytes, "--max-inflated-bytes"
    if is_json and settings.max_json_bytes <= limit:
        limit, flag = settings.max_json_bytes, "--max-json-bytes"
    inflated = bytearray()
    for number, piece in enumerate(_pieces(body, window_bits)):
        if len(inflated) + len(piece) > limit:
            raise too_large("inflated body", len(inflated) + len(piece), flag, limit)
        ticket.hold(len(piece))
        inflated += piece
        if number:
            yield PAUSE
    return memoryview(inflated)


def inflate_start(start: Body, window_bits: int, size: int) -> bytes:
    """At most the first `size` bytes of a body that may be cut off. A damaged one gives none."""
    try:
        return zlib.decompressobj(window_bits).decompress(start, size)
    except zlib.error:
        return b""


def inflate_small(body: Body, window_bits: int, limit: int) -> bytes:
    """For a body that the budget does not count."""
    inflated = b""
    for piece in _pieces(body, window_bits):
        if len(inflated := inflated + piece) > limit:
            raise too_large("inflated body", len(inflated), "this call", limit)
    return inflated


def _pieces(body: Body, window_bits: int) -> Iterator[bytes]:
    """Inflates in small pieces, so that the caller can stop at its limit."""
    stream, body = zlib.decompressobj(window_bits), memoryview(body)
    try:
        for start in range(0, len(body), _PIECE_BYTES):
            yield stream.decompress(body[start : start + _PIECE_BYTES], _PIECE_BYTES)
            while stream.unconsumed_tail and not stream.eof:
                yield stream.decompress(stream.unconsumed_tail, _PIECE_BYTES)
            if stream.unused_data:
                raise zlib.error("more follows its end")
        if rest := stream.flush():
            yield rest
        if not stream.eof:
            raise zlib.error("it is cut off")
    except zlib.error as error:
        raise RequestError("undecodable", f"the compressed body is not valid: {error}") from None
