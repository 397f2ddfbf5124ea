"""A chunk whose rows are an Arrow batch. The other columns pass through it untouched."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..client.arrow_vectors import (
    cells_of,
    column_of,
    holds_vectors,
    is_list,
    lengths_of,
    lists_of,
    plain_type,
    result_type,
    without_tokens,
)
from ..client.packing import FLOAT32, Array
from .cells import SPARK_VECTOR, CellError, as_array, from_base64
from .chunks import Cells, Found, Record, counted_from_zero
from .metadata import result_field, revised_notes
from .places import Place


class ArrowRows:
    def __init__(self, batch: Any, start: int) -> None:
        self._batch, self._start = batch, start

    def __len__(self) -> int:
        return len(self._batch)

    def name(self, row: int) -> str:
        return counted_from_zero(self._start + row)

    def find(self, place: Place) -> Found:
        holders, rows = self._batch.to_struct_array(), np.arange(len(self))
        for key in place.path[:-1]:
            holders = self._present(holders.field(key), rows, place)
            if is_list(holders.type):
                rows = np.repeat(rows, lengths_of(holders))
                holders = self._present(holders.flatten(), rows, place)
        if place.dimensions:
            columns = [self._batch[name] for name in place.dimensions]
            return Found(np.stack(list(map(_dimension, columns, place.dimensions)), axis=1), rows)
        column = holders.field(place.path[-1])
        if holds_vectors(column.type):
            return Found(cells_of(column), rows)
        if not (_is_text(column.type) or _is_spark_vector(column.type) or column.null_count == len(column)):
            raise ValueError(f"column {str(place)!r} holds {column.type}, not lists of numbers")
        is_openais = (
            _is_text(column.type) and place.path[-1] == "embedding" and holders.type.get_field_index("object") >= 0
        )
        cells = []
        for row, cell in zip(rows, _python_cells(column), strict=True):
            try:
                cells.append(from_base64(cell) if is_openais and cell else as_array(cell))
            except CellError as error:
                raise error.located(self.name(int(row)), str(place)) from None
        return Found(cells, rows)

    def with_results(self, place: Place, results: Any) -> Any:
        before = self._batch.schema
        holders = _with_results(self._batch.to_struct_array(), place.path[:-1], place, results)
        schema = revised_notes(pa.schema(list(holders.type)), before, place)
        return pa.record_batch([holders.field(index) for index in range(len(schema))], schema=schema)

    def _present(self, array: Any, rows: Array, place: Place) -> Any:
        if array.null_count:
            raise ValueError(f"{self.name(rows[array.is_null().to_pylist().index(True)])} has no {str(place)!r}")
        return array


def example_of(batch: Any) -> Record:
    """One row that has a value of each column's kind, even if the batch has none."""
    return {field.name: _example(column) for field, column in zip(batch.schema, batch.columns, strict=True)}


def _example(array: Any) -> Any:
    kind = array.type
    first = array.slice(next((row for row, valid in enumerate(array.is_valid().to_pylist()) if valid), len(array)), 1)
    if holds_vectors(kind):
        cell = next(iter(cells_of(first)), np.zeros(0))
        return (
            cell
            if isinstance(cell, np.ndarray)
            else next((vector for vector in cell if vector is not None), np.zeros(0))
        )
    if _is_spark_vector(kind):
        return next(iter(_python_cells(first)), np.zeros(0))
    if pa.types.is_struct(kind):
        return {field.name: _example(child) for field, child in zip(kind, first.flatten(), strict=True)}
    if is_list(kind) and pa.types.is_struct(kind.value_type):
        return [_example(first.flatten())]
    if _is_text(kind):
        return first[0].as_py() if len(first) else ""
    return 0 if pa.types.is_integer(kind) else 0.5 if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else ""


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_spark_vector(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind)) and sorted(field.name for field in kind) == sorted(SPARK_VECTOR)


def _python_cells(column: Any) -> list[Any]:
    if not _is_spark_vector(column.type):
        return list(column.to_pylist())
    kinds, sizes = (column.field(name).to_pylist() for name in SPARK_VECTOR[:2])
    indices, values = (cells_of(column.field(name)) for name in SPARK_VECTOR[2:])
    vectors = zip(column.is_valid().to_pylist(), kinds, sizes, indices, values, strict=True)
    return [dict(zip(SPARK_VECTOR, vector, strict=True)) if valid else None for valid, *vector in vectors]


def _dimension(column: Any, name: str) -> Array:
    kind = column.type
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)):
        raise ValueError(f"column {name!r} holds {kind}, not numbers")
    numbers: Array = (column if pa.types.is_floating(kind) else column.cast(pa.float32(), safe=False)).to_numpy(False)
    return numbers


def _with_results(holders: Any, keys: tuple[str, ...], place: Place, results: Cells) -> Any:
    """`holders` is an array of structs with no nulls, and `keys` lead from it to those that have the cells."""
    columns = {field.name: (field, holders.field(index)) for index, field in enumerate(holders.type)}
    if not keys:
        columns = place.arranged(columns, _result_columns(columns[place.originals[0]][0], place, results))
    else:
        field, inner = columns[keys[0]]
        if is_list(field.type):
            items = _with_results(inner.flatten(), keys[1:], place, results)
            inner = lists_of(items, lengths_of(inner), pa.list_(items.type))
        else:
            inner = _with_results(inner, keys[1:], place, results)
        columns[keys[0]] = field.with_type(inner.type), inner
    fields, arrays = zip(*columns.values(), strict=True)
    return pa.StructArray.from_arrays(arrays, fields=fields)


def _result_columns(field: Any, place: Place, results: Cells) -> list[tuple[Any, Any]]:
    """Each is a field and its array. The results take the original's kind of list, where it has one."""
    first = results[0] if len(results) else np.zeros(np.shape(results)[-1], FLOAT32)
    if place.spread:
        numbers = map(pa.array, np.ascontiguousarray(np.asarray(results).T))
        return [(pa.field(name, array.type), array) for name, array in zip(place.result_names, numbers, strict=True)]
    (name,) = place.result_names
    if _is_spark_vector(field.type):
        children = {child.name: pa.nulls(len(results), child.type) for child in field.type}
        children["type"] = pa.array(np.ones(len(results), np.int8), field.type.field("type").type)
        children["values"] = column_of(results, result_type(field.type.field("values").type, len(first), FLOAT32))
        fields = [child.with_type(children[child.name].type) for child in field.type]
        array = pa.StructArray.from_arrays(list(children.values()), fields=fields)
    elif holds_vectors(field.type):
        kind = without_tokens(field.type) if place.pooled else field.type
        array = column_of(results, result_type(kind, first.shape[-1], FLOAT32))
        field = field.remove_metadata() if place.pooled else field  # It may describe an array of two axes.
    elif isinstance(results, list) and len({result.ndim for result in results}) > 1:
        raise ValueError(
            f"column {str(place)!r} has both vectors and sequences, and Parquet cannot hold those together"
        )
    else:
        array = column_of(results, plain_type(first))
    return [(result_field(field, name, array.type, first.shape[-1]), array)]
