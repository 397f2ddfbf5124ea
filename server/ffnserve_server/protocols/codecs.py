"""The three encodings of a tensor on /v1: raw bytes, .npy and JSON."""

import io
import math
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
import simdjson
from numpy.lib import format as npy

from ffnserve_ir.errors import quoted

from ..core.request import FLOAT32
from ..core.ticket import Steps, Ticket
from ..engine import Array
from ..errors import RequestError, wrong_width
from .embeddings import Embeddings, Expected
from .json_reading import SHAPES, read_document
from .messages import Body

JSON, NPY, RAW = MEDIA_TYPES = b"application/json", b"application/x-npy", b"application/octet-stream"
RAW_TYPES = {
    None: FLOAT32,
    "float32": FLOAT32,
    "float16": np.dtype("float16"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_KINDS = {type(None): "null", str: "a string", bool: "true or false", simdjson.Object: "an object"}
_MAX_NPY_HEADER_BYTES = 4096


def media_type_of(content_type: bytes) -> bytes:
    """One of MEDIA_TYPES."""
    if content_type in MEDIA_TYPES:
        return content_type
    if (bare := content_type.partition(b";")[0].strip().lower()) in MEDIA_TYPES:
        return bare
    found = f"is {quoted(content_type.decode('latin-1'))}" if content_type else "is missing"
    raise RequestError(
        "unsupported_encoding",
        f"Content-Type {found}; add the header Content-Type: {JSON.decode()} (for curl, -H 'Content-Type: "
        f"{JSON.decode()}'), or {NPY.decode()} for a .npy file, or {RAW.decode()} for raw rows",
    )


def decode_raw(body: Body, dtype: np.dtype[Any], expected: Expected) -> Array:
    """Bytes -> [tokens, width], in the same memory"""
    row_bytes = expected.width * dtype.itemsize
    tokens, rest = divmod(len(body), row_bytes)
    if rest:
        raise RequestError(
            "wrong_width",
            f"{len(body)} bytes are not whole rows: {expected} values, which are "
            f"{row_bytes} bytes in {dtype}. The width or dtype is wrong, or the body is cut off",
        )
    return np.ndarray((tokens, expected.width), dtype, body)


def raw_bytes(array: Array) -> Body:
    if array.nbytes <= 1 << 14:  # Copying these is quicker than making a view.
        return array.tobytes()
    return np.ascontiguousarray(array).view(np.uint8).ravel().data


def decode_npy(body: Body, expected: Expected) -> Embeddings:
    start, (shape, fortran, dtype) = _locate_npy_data(body)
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


def npy_item_size(sample: bytes) -> int:
    """The size of a number in the file that starts so, or that of a float32 if this is too little to tell."""
    with suppress(RequestError):
        _, (_, _, dtype) = _locate_npy_data(sample)
        return dtype.itemsize or FLOAT32.itemsize
    return FLOAT32.itemsize


def _locate_npy_data(body: Body) -> tuple[int, tuple[tuple[int, ...], bool, np.dtype[Any]]]:
    """Where the numbers start, and what the header says of them."""
    if body[:6] != npy.MAGIC_PREFIX:
        raise RequestError("undecodable", "the body is not a .npy file; write it with numpy.save")
    size_end = 10 if body[6:7] == b"\x01" else 12
    start = size_end + int.from_bytes(body[8:size_end], "little")
    return start, _read_npy_header(bytes(body[: min(start, _MAX_NPY_HEADER_BYTES)]))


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
def npy_header(shape: tuple[int, ...], descr: str) -> bytes:
    stream = io.BytesIO()
    npy.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def decode_json(body: Body, expected: Expected, ticket: Ticket) -> Steps[Embeddings]:
    envelope, tensor = yield from read_document(body, ("embeddings",), ticket)
    is_object = isinstance(envelope, simdjson.Object)
    if not is_object or "embeddings" not in envelope or len(envelope) > 1:
        strays = (key for key in (envelope.keys() if is_object else ()) if key != "embeddings")
        stray = next((f"; it has the key {quoted(key)}" for key in strays), "")
        raise RequestError("wrong_key", f'the body must be an object with the one key "embeddings"{stray}')
    if tensor is None:
        kind = _KINDS.get(type(envelope["embeddings"]), "a number")
        raise RequestError("wrong_type", f"embeddings is {kind}; {SHAPES}")
    values, lengths = tensor
    if len(lengths) == 1:
        vector = Embeddings.of(values, expected)
        vector.dtype = FLOAT32
        return vector
    if len(lengths) == 2 and not len(values):
        lengths = [*lengths, lengths[1][:0]]  # Empty lists are sequences without tokens, not rows without numbers.
    widths = lengths[-1]
    if (wrong := widths != expected.width).any():
        if (widths == widths[0]).all():
            raise wrong_width(widths[0], *expected)
        row = wrong.argmax()
        raise RequestError("wrong_width", f"rows are uneven: row {row} has width {widths[row]}; {expected}")
    sizes = lengths[1] if len(lengths) == 3 else None
    return Embeddings(values.reshape(-1, expected.width), (len(widths),), FLOAT32, sizes)
