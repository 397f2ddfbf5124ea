"""Compressed request bodies."""

import zlib
from collections.abc import Iterator

from ...errors import RequestError, quoted
from ...protocols.json_numbers import Body

_STEP = 1 << 18
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}


def compression(content_encoding: bytes) -> int | None:
    """zlib's name for this Content-Encoding."""
    name = content_encoding.lower()
    if name != b"identity" and name not in _WINDOW_BITS:
        shown = quoted(content_encoding.decode("latin-1"))
        raise RequestError("unsupported_encoding", f"Content-Encoding is {shown}; use gzip, deflate or none")
    return _WINDOW_BITS.get(name)


def inflated(body: Body, window_bits: int) -> Iterator[bytes]:
    """In small pieces, so that the caller can stop at its limit."""
    stream, body = zlib.decompressobj(window_bits), memoryview(body)
    try:
        for start in range(0, len(body), _STEP):
            yield stream.decompress(body[start : start + _STEP], _STEP)
            while stream.unconsumed_tail and not stream.eof:
                yield stream.decompress(stream.unconsumed_tail, _STEP)
            if stream.unused_data:
                raise zlib.error("more follows its end")
        yield stream.flush()
        if not stream.eof:
            raise zlib.error("it is cut off")
    except zlib.error as error:
        raise RequestError("undecodable", f"the compressed body is not valid: {error}") from None
