"""Puts a chunk's results in the place of its vectors. The other columns pass through untouched."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..client.arrow_vectors import (
    Cells,
    column_of,
    holds_vectors,
    is_list,
    lengths_of,
    lists_of,
    plain_type,
    result_type,
    without_tokens,
)
from ..client.packing import FLOAT32
from .chunks import JSON_VALUE, Chunk
from .metadata import result_field, revised_metadata
from .places import Place

_DENSE_SPARK_VECTOR = pa.struct({"type": pa.int64(), "values": pa.list_(pa.float32())})


def with_results(chunk: Chunk, place: Place, results: Cells) -> Any:
    """The whole rows, as a batch."""
    keys = place.path[:-1] if len(chunk.batch) or not chunk.is_text else ()
    rows = _replaced(chunk.batch.to_struct_array(), keys, place, results, chunk.is_text)
    schema = revised_metadata(pa.schema(list(rows.type)), chunk.batch.schema, place)
    return pa.record_batch([rows.field(index) for index in range(len(schema))], schema=schema)


def _replaced(holders: Any, keys: tuple[str, ...], place: Place, results: Cells, is_text: bool) -> Any:
    """`holders` is an array of structs with no nulls, and `keys` lead from it to those that have the cells."""
    if pa.types.is_null(holders.type):  # Every list on the way is empty.
        return holders
    columns = {field.name: (field, holders.field(index)) for index, field in enumerate(holders.type)}
    field, inner = columns.get((keys or place.originals)[0], (pa.field("", pa.null()), None))
    if keys:
        items = _replaced(inner.flatten() if is_list(inner.type) else inner, keys[1:], place, results, is_text)
        inner = lists_of(items, lengths_of(inner), pa.list_(items.type)) if is_list(inner.type) else items
        columns[keys[0]] = field.with_type(inner.type), inner
    else:
        columns = place.arranged(columns, _result_columns(field, inner, place, results, is_text))
    fields, arrays = zip(*columns.values(), strict=True)
    return pa.StructArray.from_arrays(arrays, fields=fields)


def _result_columns(field: Any, original: Any, place: Place, results: Cells, is_text: bool) -> list[tuple[Any, Any]]:
    """Each is a field and its array. The results take the original's kind of list or Spark vector, if it has one."""
    first, kind = results[0] if len(results) else np.zeros(np.shape(results)[-1], FLOAT32), field.type
    if place.spread:
        numbers = map(pa.array, np.ascontiguousarray(np.asarray(results).T))
        return [(pa.field(name, array.type), array) for name, array in zip(place.result_names, numbers, strict=True)]
    if kind == JSON_VALUE and len(original) and original.storage[0].as_py().startswith("{"):
        kind = _DENSE_SPARK_VECTOR
    if pa.types.is_struct(kind):
        children = {child.name: pa.nulls(len(results), child.type) for child in kind}
        children["type"] = pa.array(np.ones(len(results), np.int8), kind.field("type").type)
        children["values"] = column_of(results, result_type(kind.field("values").type, len(first), FLOAT32))
        fields = [child.with_type(children[child.name].type) for child in kind]
        array = pa.StructArray.from_arrays(list(children.values()), fields=fields)
    elif holds_vectors(kind) and not is_text:
        array = column_of(
            results, result_type(without_tokens(kind) if place.pooled else kind, first.shape[-1], FLOAT32)
        )
        field = field.remove_metadata() if place.pooled else field  # It may describe an array of two axes.
    else:
        array = column_of(results, plain_type(first))
    return [(result_field(field, place.result_names[0], array.type, first.shape[-1]), array)]
