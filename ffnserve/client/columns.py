"""Columns of vectors or sequences: a Series of pandas or Polars, or an Arrow array. A null gives a null.

Whoever has such a column has imported its library, so nothing here imports one that is not in use.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidRequestError
from .packing import Array, Packed, pack, pack_sequences


class _Column(NamedTuple):
    cells: Array | list[Any]
    # It takes each row's result, the width and type that those have or would have, and whether they are pooled.
    rebuild: Callable[[Any, int, np.dtype[Any], bool], Any]


def pack_any(x: Any, lengths: Any = None) -> Packed:
    """Like `pack`, but it takes a column too. Each row of that is on its own, even for a model that mixes tokens."""
    if type(x) is np.ndarray or (column := _as_column(x)) is None:
        return pack(x, lengths)
    if lengths is not None:
        raise InvalidRequestError("a column takes no lengths; cut each of its sequences to its own", "bad_option", 422)
    cells, rebuild = column
    if isinstance(cells, np.ndarray):
        whole = pack(cells)

        def restore_whole(rows: Array, pooled: bool = False) -> Any:
            return rebuild(whole.restore(rows, pooled and cells.ndim > 2), rows.shape[1], rows.dtype, pooled)

        return Packed(whole.rows, [1] * len(cells) if cells.ndim == 2 else whole.lengths, restore_whole)
    present = [index for index, cell in enumerate(cells) if cell is not None]
    packed = pack_sequences([pack(cells[index]) for index in present] or [pack([])])

    def restore(rows: Array, pooled: bool = False) -> Any:
        results = [None] * len(cells)
        for index, result in zip(present, packed.restore(rows, pooled), strict=False):
            results[index] = result
        return rebuild(results, rows.shape[1], rows.dtype, pooled)

    return Packed(packed.rows, packed.lengths if present else [], restore)


def _as_column(x: Any) -> _Column | None:
    """A column of plain numbers is one vector, and not a column of them."""
    pandas, polars, arrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if pandas and isinstance(x, pandas.Series):
        return _of_pandas(pandas, x)
    if polars and isinstance(x, polars.Series) and isinstance(x.dtype, polars.List | polars.Array):
        return _of_polars(polars, x)
    if arrow and isinstance(x, arrow.Array | arrow.ChunkedArray):
        return _of_arrow(arrow, x)
    return None


def _of_arrow(arrow: Any, x: Any) -> _Column | None:
    from .arrow_vectors import cells_of, column_of, holds_vectors, result_type, without_tokens

    if not holds_vectors(x.type):
        return None
    is_chunked = isinstance(x, arrow.ChunkedArray)

    def rebuild(results: Any, width: int, dtype: np.dtype[Any], pooled: bool) -> Any:
        column = column_of(results, result_type(without_tokens(x.type) if pooled else x.type, width, dtype))
        return arrow.chunked_array([column]) if is_chunked else column

    return _Column(cells_of(x.combine_chunks() if is_chunked else x), rebuild)


def _of_pandas(pandas: Any, x: Any) -> _Column | None:
    def series(values: Any, dtype: Any) -> Any:
        return pandas.Series(values, x.index, dtype, x.name)

    if isinstance(x.dtype, pandas.ArrowDtype):
        arrow = sys.modules["pyarrow"]
        if (inner := _of_arrow(arrow, arrow.array(x))) is None:
            return None
        cells, rebuild = inner
        return _Column(cells, lambda *given: series(pandas.arrays.ArrowExtensionArray(rebuild(*given)), None))
    if x.dtype != object:
        return None
    # A sequence that came from Arrow is an array of arrays.
    rows = [list(cell) if isinstance(cell, np.ndarray) and cell.dtype == object else cell for cell in x]
    return _Column(
        [None if is_null else cell for cell, is_null in zip(rows, x.isna(), strict=True)],
        lambda results, *_: series(np.fromiter(results, object, len(results)), object),
    )


def _of_polars(polars: Any, x: Any) -> _Column:
    def result_type(kind: Any, width: int, is_index: bool) -> Any:
        if not isinstance(kind, polars.List | polars.Array):
            return polars.Int64 if is_index else kind if kind.is_float() else polars.Float32
        inner = result_type(kind.inner, width, is_index)
        if isinstance(kind, polars.List):
            return polars.List(inner)
        return polars.Array(inner, kind.size if kind.inner.is_nested() else width)

    def rebuild(results: Any, width: int, dtype: np.dtype[Any], pooled: bool) -> Any:
        kind = x.dtype.inner if pooled and x.dtype.inner.is_nested() else x.dtype
        return polars.Series(x.name, results).cast(result_type(kind, width, dtype.kind == "i"))

    even = x
    if isinstance(x.dtype, polars.List) and len(sizes := x.list.len().unique()) == 1 and sizes[0]:
        even = x.list.to_array(sizes[0])
    is_one_array = isinstance(even.dtype, polars.Array) and len(x) and not x.has_nulls()
    numbers = even.to_numpy() if is_one_array else None
    return _Column(x.to_list() if numbers is None or numbers.dtype == object else numbers, rebuild)
