"""The forms in which a number or a vector is written in JSON and in text."""

import base64
import re
from contextlib import suppress
from typing import Any

import numpy as np

from ..client.packing import Array

# A JSON number with a fraction stays as it was written, so that another column loses no digit on its way through.
NumberText = bytes
SPARK_VECTOR = frozenset(("type", "size", "indices", "values"))
NOT_A_VECTOR = "is not a vector or a sequence of vectors, or holds a null"

_NUMBER = re.compile(r"\s*[-+\u2212]?(?:[0-9]+([.,][0-9]*)?|([.,][0-9]+))([eE][-+\u2212]?[0-9]+)?\s*")
_NULL = re.compile(r"|null|none|nan|[-+]?inf|infinity|n/?a|<na>|\\N|#\S+[!?]|#N/A", re.IGNORECASE)
_WRAPPER = re.compile(r"(?:array|tensor)\((.*?)(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)
_SCALAR = re.compile(r"np\.float\d+\(([^()]*)\)")
_PLAIN = str.maketrans("({)}\u2212", "[[]]-")
_BETWEEN_VECTORS = re.compile(r"\]\s*,?\s*\[")


class CellError(ValueError):
    """Its message continues a sentence that begins with the row's name."""


def number_type(value: Any) -> type | None:
    """int or float, if the value is a number or is written as one."""
    if isinstance(value, str):
        return (float if any(found.groups()) else int) if (found := _NUMBER.fullmatch(value)) else None
    return {int: int, float: float, NumberText: float}.get(type(value))


def is_null(value: Any) -> bool:
    """Whether it is one of the ways of writing that a value is missing."""
    return value is None or (isinstance(value, str) and _NULL.fullmatch(value.strip()) is not None)


def is_spark_vector(cell: Any) -> bool:
    return isinstance(cell, dict) and {"type", "values"} <= cell.keys() <= SPARK_VECTOR and cell["type"] in (0, 1)


def width_of(value: Any, key: str = "") -> int | None:
    """Gives None unless the value is a vector or a sequence."""
    if isinstance(value, list):
        first = next((item for item in value if item is not None), None)
        return len(value) if number_type(first) else width_of(first) if isinstance(first, list) else None
    if not (isinstance(value, np.ndarray | str) or is_spark_vector(value)) or number_type(value):
        return None
    try:
        array = as_array(value, key)
    except CellError:
        return 0 if isinstance(value, str) and value.startswith("[") and "..." in value else None
    is_one_number = isinstance(value, str) and array.size < 2 and not value.startswith("[")
    return None if is_one_number or not array.ndim else int(array.shape[-1])


def as_array(cell: Any, key: str = "") -> Array:
    """A cell in any of its forms -> [width] or [tokens, width]. Under OpenAI's key, text may be base64."""
    if isinstance(cell, np.ndarray):
        return cell
    if is_null(cell):
        raise CellError("is null")
    if isinstance(cell, str):
        with suppress(ValueError):
            if key == "embedding" and not number_type(cell):
                return np.frombuffer(base64.b64decode(cell, validate=True), "<f4")
        return _from_text(cell)
    if is_spark_vector(cell):
        return as_array(cell["values"]) if cell["type"] else _from_sparse(cell)
    kinds = set(map(type, cell)) if isinstance(cell, list) else {None}
    if kinds <= {NumberText, int, float, str}:
        return _numbers(cell)
    if not kinds <= {list, np.ndarray}:
        raise CellError(NOT_A_VECTOR)
    return _stacked(list(map(as_array, cell)))


def _from_text(text: str) -> Array:
    """Takes a vector as JSON, pgvector, Postgres, Python, NumPy or PyTorch writes it, or with no brackets."""
    text = text.strip()
    if wrapped := _WRAPPER.fullmatch(text):
        text = wrapped[1]
    text = _SCALAR.sub(r"\1", text).translate(_PLAIN).replace("'", "").replace('"', "")
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
        if "..." in text:
            raise CellError("has a vector that was cut short with '...' when it was saved; save it as a list")
        if text.startswith("[") and text.endswith("]"):
            return _stacked([_split(vector) for vector in _BETWEEN_VECTORS.split(text[1:-1])])
    return _split(text)


def _from_sparse(cell: dict[str, Any]) -> Array:
    values = as_array(cell["values"])
    try:
        dense = np.zeros(cell["size"], values.dtype)
        dense[cell["indices"]] = values
    except (LookupError, TypeError, ValueError, MemoryError):
        raise CellError("is a sparse vector whose size, indices and values do not fit together") from None
    return dense


def _split(text: str) -> Array:
    """Between semicolons, a comma can only be a decimal mark."""
    return _numbers(text.replace(",", ".").split(";") if ";" in text else text.split("," if "," in text else None))


def _numbers(items: list[Any]) -> Array:
    try:
        numbers = np.fromiter(map(float, items), np.float64, len(items))
    except ValueError as error:
        raise CellError(f"has text that is not a vector such as [0.5, 1.5] ({str(error)[:80]})") from None
    except OverflowError:
        raise CellError("holds a number too large for float32") from None
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _stacked(vectors: list[Array]) -> Array:
    if len({vector.shape for vector in vectors}) > 1:
        raise CellError("has vectors of uneven width")
    return np.stack(vectors)
