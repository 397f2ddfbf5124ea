"""The forms in which a vector is written in JSON and in text."""

import base64
import re
from typing import Any

import numpy as np

from ..client.packing import Array

# A JSON number with a fraction stays as it was written, so that another column loses no digit on its way through.
NumberText = bytes
NUMBERS = frozenset((NumberText, int, float))
SPARK_VECTOR = ("type", "size", "indices", "values")

_WRAPPER = re.compile(r"(?:array|tensor)\((.*?)(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)
_SCALAR = re.compile(r"np\.float\d+\(([^()]*)\)")
_BRACKETS = str.maketrans("({)}", "[[]]")
_BETWEEN_VECTORS = re.compile(r"\]\s*,?\s*\[")
_NOT_A_VECTOR = "is not a vector or a sequence of vectors, or holds a null or a string"


class CellError(ValueError):
    """Its message continues a sentence that begins with the row's name."""

    def located(self, row_name: str, column: str) -> ValueError:
        return ValueError(f"{row_name} {self}, in {column!r}")


def as_array(cell: Any) -> Array:
    """A cell in any of its forms -> [width] or [tokens, width]"""
    if isinstance(cell, np.ndarray):
        return cell
    if cell is None or cell == "":
        raise CellError("is null")
    if isinstance(cell, str):
        return from_text(cell)
    if is_spark_vector(cell):
        return _from_spark(cell)
    if _is_flat(cell):
        return _numbers(cell)
    if not isinstance(cell, list):
        raise CellError(_NOT_A_VECTOR)
    if not all(isinstance(vector, np.ndarray) or _is_flat(vector) for vector in cell):
        raise CellError(_NOT_A_VECTOR)
    return _stacked([as_array(vector) for vector in cell])


def from_text(text: str) -> Array:
    """Takes a vector as JSON, pgvector, Postgres, Python, NumPy or PyTorch writes it, or with no brackets."""
    text = text.strip()
    if wrapped := _WRAPPER.fullmatch(text):
        text = wrapped[1]
    text = _SCALAR.sub(r"\1", text).translate(_BRACKETS)
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
        if "..." in text:
            raise CellError("has a vector that was cut short with '...' when it was saved; save it as a list")
        if text.startswith("[") and text.endswith("]"):
            return _stacked([_split(vector) for vector in _BETWEEN_VECTORS.split(text[1:-1])])
    return _split(text)


def from_base64(text: str) -> Array:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    except ValueError:
        return from_text(text)


def is_spark_vector(cell: Any) -> bool:
    return isinstance(cell, dict) and {"type", "values"} <= cell.keys() <= {*SPARK_VECTOR} and cell["type"] in (0, 1)


def _from_spark(cell: dict[str, Any]) -> Array:
    values = as_array(cell["values"])
    if cell["type"]:
        return values
    try:
        dense = np.zeros(cell["size"], values.dtype)
        dense[cell["indices"]] = values
    except (LookupError, TypeError, ValueError, MemoryError):
        raise CellError("is a sparse vector whose size, indices and values do not fit together") from None
    return dense


def _is_flat(vector: Any) -> bool:
    return isinstance(vector, list) and NUMBERS.issuperset(map(type, vector))


def _split(text: str) -> Array:
    separator = ";" if ";" in text else "," if "," in text else None
    return _numbers(text.split(separator))


def _numbers(items: list[Any]) -> Array:
    try:
        numbers = np.fromiter(map(float, items), np.float64, len(items))
    except ValueError:
        raise CellError("has text that is not a vector such as [0.5, 1.5]") from None
    except OverflowError:
        raise CellError("holds a number too large for float32") from None
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _stacked(vectors: list[Array]) -> Array:
    if len({vector.shape for vector in vectors}) > 1:
        raise CellError("has vectors of uneven width")
    return np.stack(vectors)
