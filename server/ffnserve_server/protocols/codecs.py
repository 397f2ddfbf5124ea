"""The three encodings of a tensor on /v1."""

import io
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import orjson
from numpy.lib import format as npy

from ..engine import Array
from ..errors import RequestError, quoted
from .embeddings import FLOAT32, Embeddings, Expected
from .json_numbers import Body, read_embeddings
from .options import Options

RAW_TYPES = {
    None: FLOAT32,
    "float32": FLOAT32,
    "float16": np.dtype("float16"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
# The longest that a float32 gets in JSON, with its comma.
JSON_NUMBER_BYTES = 18


class Codec(NamedTuple):
    media_type: bytes
    decode: Callable[[Body, Options, Expected], Embeddings]
    encode: Callable[[Array, Embeddings], Sequence[Body]]


def raw_bytes(array: Array) -> Body:
    if array.nbytes <= 1 << 14:  # Copying these is quicker than making a view.
        return array.tobytes()
    return np.ascontiguousarray(array).view(np.uint8).ravel().data


def _decode_raw(body: Body, options: Options, expected: Expected) -> Embeddings:
    dtype, width = RAW_TYPES[options.dtype], expected.width
    tokens, rest = divmod(len(body), width * dtype.itemsize)
    if rest:
        raise RequestError(
            "wrong_width",
            f"{len(body)} bytes are not whole rows: {expected} values, which are "
            f"{width * dtype.itemsize} bytes in {dtype}. The width or dtype is wrong, or the body is cut off",
        )
    return Embeddings(np.ndarray((tokens, width), dtype, body), (tokens,), dtype)


def _decode_npy(body: Body, options: Options, expected: Expected) -> Embeddings:
    if body[:6] != npy.MAGIC_PREFIX:
        raise RequestError("undecodable", "the body is not a .npy file; write it with numpy.save")
    size_end = 10 if body[6:7] == b"\x01" else 12
    start = size_end + int.from_bytes(body[8:size_end], "little")
    shape, fortran, dtype = _read_npy_header(bytes(body[: min(start, 4096)]))
    if dtype.kind not in "fiu" or dtype.itemsize > 8:
        raise RequestError("wrong_type", f"the .npy file holds {quoted(dtype)}; send floats or integers")
    if (size := math.prod(shape) * dtype.itemsize) != len(body) - start:
        raise RequestError(
            "undecodable",
            f"the .npy header promises {size} bytes of data and {len(body) - start} came; is the body cut off?",
        )
    try:
        array = np.ndarray(shape, dtype, body, start, order="F" if fortran else "C")
    except (ValueError, TypeError) as error:
        raise RequestError("wrong_shape", f"the .npy header has an impossible shape: {error}") from None
    return Embeddings.of(array, expected)


@lru_cache(maxsize=256)
def _read_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        if not all(0 <= axis < 1 << 40 for axis in shape):
            raise ValueError("its shape is impossible")
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise RequestError("undecodable", f"the .npy header is damaged or cut off: {quoted(str(error))}") from None
    return shape, fortran, dtype


@lru_cache(maxsize=256)
def _npy_header(shape: tuple[int, ...], descr: str) -> bytes:
    stream = io.BytesIO()
    npy.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def _encode_npy(rows: Array, request: Embeddings) -> Sequence[Body]:
    return _npy_header((*request.axes, rows.shape[1]), rows.dtype.str), raw_bytes(rows)


def _encode_json(rows: Array, request: Embeddings) -> Sequence[Body]:
    return (orjson.dumps({"embeddings": request.shaped(rows)}, option=orjson.OPT_SERIALIZE_NUMPY),)


JSON = Codec(b"application/json", lambda body, _, expected: read_embeddings(body, expected), _encode_json)
NPY = Codec(b"application/x-npy", _decode_npy, _encode_npy)
RAW = Codec(b"application/octet-stream", _decode_raw, lambda rows, _: (raw_bytes(rows),))
CODECS = {codec.media_type: codec for codec in (JSON, NPY, RAW)}


def codec_for(content_type: bytes, options: Options) -> Codec:
    codec = CODECS.get(content_type) or CODECS.get(content_type.partition(b";")[0].strip().lower())
    if codec is None:
        found = f"is {quoted(content_type.decode('latin-1'))}" if content_type else "is missing"
        raise RequestError("unsupported_encoding", f"Content-Type {found}; use {b', '.join(CODECS).decode()}")
    if options.dtype and codec is not RAW:
        raise RequestError("bad_option", f"option dtype is only for {RAW.media_type.decode()}; leave it out")
    return codec
