"""Checks a chunk's cells, and lays them out as rows. The server would find these faults too, but not the row's name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..client.packing import BFLOAT16, FLOAT32, Array
from ..client.transports import Info
from .cells import CellError, as_array
from .chunks import Cells, Chunk
from .places import Place


class Checked(NamedTuple):
    rows: Array  # [tokens, d_in] in the type that the results will have
    lengths: list[int]  # This has the tokens of each cell.
    restore: Callable[[Array], Cells]  # It gives [tokens, d_out] the shapes of the cells.


def checked_cells(chunk: Chunk, place: Place, info: Info) -> Checked:
    cells, owners = chunk.find(place)
    d_in = info["layers"][0]["d_in"]

    def check(index: int) -> Array:
        try:
            return _checked(cells[index], info)
        except CellError as error:
            raise error.located(chunk.name(int(owners[index])), str(place)) from None

    if isinstance(cells, list) and not _have_one_shape(cells):
        arrays = [check(index) for index in range(len(cells))]
        lengths = [len(np.atleast_2d(array)) for array in arrays]
        rows = np.concatenate([np.atleast_2d(array) for array in arrays]) if arrays else np.empty((0, d_in), FLOAT32)

        def restore(results: Array) -> Cells:
            pieces = np.split(results, np.cumsum(lengths)[:-1])
            return [y[0] if x.ndim == 1 else y for x, y in zip(arrays, pieces, strict=True)] if arrays else results

        return Checked(_as_floats(rows), lengths, restore)

    whole = np.asarray(cells)
    for index in (0, _first_not_finite(whole)) if len(whole) else ():
        check(index)
    axes = whole.shape[:-1] if whole.ndim > 1 else (0,)
    lengths = [axes[1] if len(axes) > 1 else 1] * len(whole)
    return Checked(
        _as_floats(whole.reshape(-1, d_in)), lengths, lambda results: results.reshape(*axes, results.shape[1])
    )


def _have_one_shape(cells: list[Any]) -> bool:
    return all(isinstance(cell, np.ndarray) for cell in cells) and len({(c.shape, c.dtype) for c in cells}) == 1


def _as_floats(rows: Array) -> Array:
    return np.ascontiguousarray(rows, FLOAT32 if rows.dtype.kind in "iu" else rows.dtype.newbyteorder("="))


def _first_not_finite(cells: Array) -> int:
    if cells.dtype.kind != "f" and cells.dtype != BFLOAT16:
        return 0
    with np.errstate(over="ignore"):
        return int(np.isfinite(cells.astype(FLOAT32, copy=False)).all(tuple(range(1, cells.ndim))).argmin())


def _checked(cell: Any, info: Info) -> Array:
    array, d_in = as_array(cell), info["layers"][0]["d_in"]
    if not 1 <= array.ndim <= 2 or (array.dtype.kind not in "fiu" and array.dtype != BFLOAT16):
        raise CellError("is not a vector or a sequence of vectors, or holds a null or a string")
    if array.shape[-1] != d_in:
        raise CellError(f"has width {array.shape[-1]}; the model takes {d_in}")
    with np.errstate(over="ignore"):
        if not np.isfinite(array.astype(FLOAT32, copy=False)).all():
            raise CellError("holds a null, a NaN, or a number too large for float32")
    low, high = info["min_length"], info["max_length"]
    if high and (array.ndim == 1 or not low <= len(array) <= high):
        wanted = f"{low} to {high}" if low < high else high
        raise CellError(f"has shape {list(array.shape)}; the model takes sequences of {wanted} tokens")
    return array
