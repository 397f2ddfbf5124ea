"""Takes a chunk's vectors out and checks them. The server would find these faults too, but not the row's name."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..client.arrow_vectors import Cells, cells_of, holds_vectors, is_list, lengths_of, storage
from ..client.packing import BFLOAT16, FLOAT32, Array
from ..client.transports import Info
from .cells import NOT_A_VECTOR, CellError, as_array, number_type
from .chunks import JSON_VALUE, Chunk
from .places import Place


class Vectors(NamedTuple):
    rows: Array  # [tokens, d_in] in the type that the results will have
    lengths: list[int]  # This has the tokens of each cell.
    restore: Callable[[Array], Cells]  # It gives [tokens, d_out] the shapes of the cells.


def vectors_of(chunk: Chunk, place: Place, info: Info, needs_one_in_each_row: bool) -> Vectors:
    cells, owners = _find(chunk, place) if chunk.cells is None else (chunk.cells, np.arange(len(chunk.cells)))
    if needs_one_in_each_row and len(lost := np.setdiff1d(np.arange(len(chunk.batch)), owners)):
        raise ValueError(f"{chunk.name(lost[0])} has no {str(place)!r}")
    d_in, key = info["layers"][0]["d_in"], place.originals[0]

    def checked(index: int) -> Array:
        try:
            return _checked(as_array(cells[index], key), info)
        except CellError as error:
            raise ValueError(f"{chunk.name(owners[index])} {error}, in {str(place)!r}") from None

    def as_floats(rows: Array) -> Array:
        is_untyped = chunk.is_text or rows.dtype.kind in "iu"
        return np.ascontiguousarray(rows, FLOAT32 if is_untyped else rows.dtype.newbyteorder("="))

    if isinstance(cells, list):
        arrays = list(map(checked, range(len(cells))))
        if len({array.ndim for array in arrays}) > 1:
            raise ValueError(f"column {str(place)!r} has both vectors and sequences; save them all in one way")
        if len(set(lengths := list(map(len, arrays)))) > 1:
            return Vectors(as_floats(np.concatenate(arrays)), lengths, lambda y: np.split(y, np.cumsum(lengths)[:-1]))
        cells = np.asarray(arrays)
    elif len(cells):
        checked(0)
        checked(int(_is_finite(cells).reshape(len(cells), -1).all(1).argmin()))
    axes = cells.shape[:-1] if cells.ndim > 1 else (0,)
    lengths = [axes[1] if len(axes) > 1 else 1] * len(cells)
    return Vectors(as_floats(cells.reshape(-1, d_in)), lengths, lambda y: y.reshape(*axes, y.shape[1]))


def numbers_of(column: Any, name: str, row_name: Callable[[int], str], decimal: str = ".") -> Any:
    """One dimension's column in floats. Its numbers may have been saved as text."""
    if pa.types.is_floating(column.type):
        return column
    if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.float32(), safe=False)
    texts = plain = pc.utf8_trim(storage(column).cast(pa.string()), ' "\t\xa0')
    # With a decimal comma, a dot can only separate thousands, and so is refused.
    for old, new in [("\u2212", "-"), *([(".", "_"), (",", ".")] if decimal == "," else [])]:
        plain = pc.replace_substring(plain, old, new)
    try:
        return plain.cast(pa.float64())
    except pa.ArrowInvalid:
        row = pc.index(pc.match_substring_regex(plain, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), False).as_py()
        cell = texts[row].as_py()
        found = f"has {cell[:40]!r}" if cell else "is empty"
        advice = f"; write it with no thousands separator, and with the decimal mark {decimal!r}, or give --decimal"
        message = f"{row_name(row)} {found} in column {name!r}, which needs a number"
        raise ValueError(message + advice if number_type(cell.replace(".", "")) else message) from None


def _find(chunk: Chunk, place: Place) -> tuple[Cells, Array]:
    """The cells, and the row of each. A row with a list of objects on the path has one for each object."""
    holders, rows = chunk.batch.to_struct_array(), np.arange(len(chunk.batch))

    def present(objects: Any) -> Any:
        if objects.null_count:
            raise ValueError(f"{chunk.name(rows[pc.index(objects.is_null(), True).as_py()])} has no {str(place)!r}")
        return objects

    for key in place.path[:-1] if len(rows) else ():
        if is_list((holders := present(holders.field(key))).type):
            rows = np.repeat(rows, lengths_of(holders))
            holders = present(holders.flatten())
    if not len(rows):
        return [], rows
    if place.dimensions:
        columns = (numbers_of(chunk.batch[name], name, chunk.name) for name in place.dimensions)
        return np.stack([column.to_numpy(zero_copy_only=False) for column in columns], axis=1), rows
    holders = holders.field(place.path[-1])
    if holds_vectors(holders.type):
        return cells_of(holders), rows
    cells = storage(holders).to_pylist()
    return list(map(json.loads, cells)) if holders.type == JSON_VALUE else cells, rows


def _is_finite(array: Array) -> Array:
    with np.errstate(over="ignore"):
        finite: Array = np.isfinite(array.astype(FLOAT32, copy=False))
    return finite


def _checked(array: Array, info: Info) -> Array:
    d_in, low, high = info["layers"][0]["d_in"], info["min_length"], info["max_length"]
    if not 1 <= array.ndim <= 2 or (array.dtype.kind not in "fiu" and array.dtype != BFLOAT16):
        raise CellError(NOT_A_VECTOR)
    if array.shape[-1] != d_in:
        raise CellError(f"has width {array.shape[-1]}; the model takes {d_in}")
    if not _is_finite(array).all():
        raise CellError("holds a null, a NaN, or a number too large for float32")
    if high and (array.ndim == 1 or not low <= len(array) <= high):
        wanted = f"{low} to {high}" if low < high else high
        raise CellError(f"has shape {list(array.shape)}; the model takes sequences of {wanted} tokens")
    return array
