"""Reads JSON arrays of numbers straight into NumPy, with no Python object for each float."""

import re
from typing import Any

import numpy as np
import simdjson

from ..engine import Array
from ..errors import RequestError, quoted
from .embeddings import FLOAT32, Embeddings, Expected

Body = bytes | memoryview

_NOT_FINITE = re.compile(rb"[\[,]\s*(-?(?:NaN|nan|Infinity|inf)|-?[0-9.]{1,40}[eE]\+?[0-9]{3,40})\s*[,\]]")
_KINDS = {type(None): "null", str: "a string", bool: "true or false", simdjson.Object: "an object"}
_SHAPES = "send one vector, a list of vectors, or a list of such lists"
_BLOCK = 1 << 20


def occurrences(body: Body, character: bytes) -> int:
    codes = np.frombuffer(body, np.uint8)
    return sum([int(np.count_nonzero(codes[at : at + _BLOCK] == character[0])) for at in range(0, len(codes), _BLOCK)])


def parsing_bytes(body: Body) -> int:
    """At most the memory that parsing takes: the parser's copy, index and tape, our arrays, and an object a row."""
    return len(body) + 36 * occurrences(body, b",") + 8 * occurrences(body, b":") + 200 * occurrences(body, b"[")


def parse(body: Body) -> Any:
    try:
        return simdjson.Parser().parse(body)
    except (ValueError, RuntimeError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        if reason.startswith(("NUMBER", "TAPE", "N_ATOM")) and (found := _NOT_FINITE.search(body)):
            message = f"embeddings hold {found[1].decode()}; every value must be finite and fit in float32"
            raise RequestError("non_finite_input", message) from None
        if reason.startswith("BIGINT"):
            raise RequestError("wrong_type", "an integer is too large for 64 bits; write it as a float") from None
        raise RequestError("undecodable", f"the body is not valid JSON in UTF-8, or is cut off ({reason})") from None


def numbers(array: Any) -> Array:
    """Every number in a parsed array, however nested, as flat float64."""
    try:
        return np.frombuffer(array.as_buffer(of_type="d"), np.float64)
    except TypeError:
        pass
    path = ""
    while isinstance(array, simdjson.Array) and len(path) < 40:
        index, array = next((index, item) for index, item in enumerate(array) if not _numeric(item))
        path += f"[{index}]"
    raise RequestError("wrong_type", f"embeddings{path} is {_KINDS.get(type(array), 'a list')}; it must be a number")


def _numeric(item: Any) -> bool:
    if not isinstance(item, simdjson.Array):
        return type(item) in (int, float)
    try:
        item.as_buffer(of_type="d")
    except TypeError:
        return False
    return True


def read_embeddings(body: Body, expected: Expected) -> Embeddings:
    document, width = parse(body), expected.width
    if not isinstance(document, simdjson.Object) or "embeddings" not in document or len(document) > 1:
        keys = document.keys() if isinstance(document, simdjson.Object) else ()
        stray = next((f"; it has the key {quoted(key)}" for key in keys if key != "embeddings"), "")
        raise RequestError("wrong_key", f'the body must be an object with the one key "embeddings"{stray}')
    outer = document["embeddings"]
    if not isinstance(outer, simdjson.Array):
        raise RequestError("wrong_type", f"embeddings is {_KINDS.get(type(outer), 'a number')}; {_SHAPES}")
    values = numbers(outer)
    if not len(outer) or not isinstance(outer[0], simdjson.Array):
        if occurrences(body, b"[") > 1:
            raise _uneven_nesting()
        return Embeddings(Embeddings.of(values, expected).rows, () if len(values) else (0,), FLOAT32)
    sizes = _lengths(outer)
    first = next((outer[index][0] for index, size in enumerate(sizes) if size), None)
    nested = first is None or isinstance(first, simdjson.Array)
    widths = [width for sequence in outer for width in _lengths(sequence)] if nested else sizes
    # The parser flattens any nesting, but with only numbers inside, each bracket in the body opens one list.
    if occurrences(body, b"[") != 1 + len(widths) + nested * len(sizes):
        raise _uneven_nesting()
    if widths.count(width) < len(widths):
        if len(set(widths)) == 1:
            raise expected.refusal(widths[0])
        row = next(index for index, found in enumerate(widths) if found != width)
        raise RequestError("wrong_width", f"rows are uneven: row {row} has width {widths[row]}; {expected}")
    return Embeddings(values.reshape(-1, width), (len(widths),), FLOAT32, sizes if nested else None)


def _lengths(array: Any) -> list[int]:
    try:
        return [len(item) for item in array]  # Unlike map, this lets other threads run.
    except TypeError:
        raise _uneven_nesting() from None


def _uneven_nesting() -> RequestError:
    return RequestError("wrong_shape", f"embeddings are nested unevenly or too deep; {_SHAPES}")
