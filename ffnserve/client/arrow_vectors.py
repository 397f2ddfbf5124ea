"""Between Arrow's columns of vectors or sequences, and NumPy's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .packing import BFLOAT16, Array

Cells = Array | list[Any]
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def storage_type(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def storage(array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def holds_vectors(kind: Any) -> bool:
    if not is_list(kind := storage_type(kind)):
        return False
    inner = kind.value_type
    return bool(holds_vectors(inner) or pa.types.is_floating(inner) or pa.types.is_integer(inner))


def lengths_of(lists: Any) -> Array:
    """A null has the length 0, as it has no items when the lists are flattened."""
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def cells_of(array: Any) -> Cells:
    """Gives one array if all the cells have one shape. Otherwise each is an array, a list of them, or None."""
    kind, array = array.type, storage(array)
    if not is_list(array.type):
        numbers: Array = array.to_numpy(zero_copy_only=False)  # A null becomes NaN.
        return numbers
    items, lengths = cells_of(array.flatten()), lengths_of(array)
    if isinstance(items, np.ndarray) and len(array) and not array.null_count and (lengths == lengths[0]).all():
        whole = items.reshape(len(array), lengths[0], *items.shape[1:])
        return _as_tensors(whole, kind) if isinstance(kind, pa.FixedShapeTensorType) else whole
    ends, is_valid = np.cumsum(lengths).tolist(), array.is_valid().to_pylist()
    cells = [
        items[end - size : end] if valid else None for end, size, valid in zip(ends, lengths, is_valid, strict=True)
    ]
    if isinstance(kind, pa.FixedShapeTensorType):
        return [None if cell is None else _as_tensors(np.asarray(cell)[None], kind)[0] for cell in cells]
    return cells


def _as_tensors(flat: Array, kind: Any) -> Array:
    """[rows, values] -> [rows, ...], with the axes in their logical order"""
    order = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(1 + axis for axis in order))


def result_type(kind: Any, width: int, dtype: np.dtype[Any]) -> Any:
    """The same kind of column, for vectors of this width. Floats keep their type, unless the results are indices."""
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or range(len(kind.shape))
        names = kind.dim_names and [kind.dim_names[axis] for axis in order]
        shape = [*(kind.shape[axis] for axis in order[:-1]), width]
        return pa.fixed_shape_tensor(result_type(kind.value_type, width, dtype), shape, names or None)
    if not is_list(kind := storage_type(kind)):
        return pa.from_numpy_dtype(dtype) if dtype.kind == "i" else kind if pa.types.is_floating(kind) else pa.float32()
    inner = kind.value_field.with_type(result_type(kind.value_type, width, dtype))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner, kind.list_size if is_list(kind.value_type) else width)
    return pa.large_list(inner) if pa.types.is_large_list(kind) else pa.list_(inner)


def without_tokens(kind: Any) -> Any:
    """The type of a column of sequences -> that of their rows"""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(kind.value_type, kind.shape[-1:])
    inner = storage_type(kind).value_type
    return inner if holds_vectors(inner) else kind


def plain_type(cell: Array) -> Any:
    """Lists, as deep as this cell is. Arrow has no bfloat16."""
    kind = pa.float32() if cell.dtype == BFLOAT16 else pa.from_numpy_dtype(cell.dtype.newbyteorder("="))
    return pa.list_(kind) if cell.ndim == 1 else pa.list_(pa.list_(kind))


def column_of(cells: Array | Sequence[Any], kind: Any) -> Any:
    """Each cell is an array or None."""
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = [None if cell is None else cell.ravel() for cell in cells]
        return pa.ExtensionArray.from_storage(kind, column_of(flat, kind.storage_type))
    if not is_list(kind):
        return pa.array(np.asarray(cells, kind.to_pandas_dtype()))
    if isinstance(cells, np.ndarray) and len(cells):
        lengths, items, nulls = np.full(len(cells), cells.shape[1]), cells.reshape(-1, *cells.shape[2:]), None
    else:
        present = [cell for cell in cells if cell is not None]
        if not present:
            return pa.nulls(len(cells), kind)
        lengths, items = np.array([0 if cell is None else len(cell) for cell in cells]), np.concatenate(present)
        nulls = pa.array([cell is None for cell in cells]) if len(present) < len(cells) else None
    return lists_of(column_of(items, kind.value_type), lengths, kind, nulls)


def lists_of(items: Any, lengths: Array, kind: Any, nulls: Any = None) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int64())
    return pa.LargeListArray.from_arrays(offsets, items, mask=nulls).cast(kind)
