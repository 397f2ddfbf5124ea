"""Parquet: one file or, as Spark writes it, a folder of them, perhaps partitioned."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from .chunks import CHUNK_BYTES, Chunk, Source, choose_column

_SPARK_VECTOR = ["type", "size", "indices", "values"]
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


def read_parquet(path: Path, column: str | None, mixes: bool) -> Source:
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
    candidates = [field.name for field in dataset.schema if _holds_numbers(field.type)]
    column = choose_column(column, dataset.schema.names, candidates)
    if column not in candidates:
        raise ValueError(f"column {column!r} holds {dataset.schema.field(column).type}, not lists of numbers")
    return Source(_chunks(dataset, column), dataset.count_rows())


def _is_spark_vector(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind)) and [field.name for field in kind] == _SPARK_VECTOR


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_numbers(kind: Any) -> bool:
    if not _is_list(kind):
        return _is_spark_vector(kind)
    inner = kind.value_type
    return bool(_holds_numbers(inner) or pa.types.is_floating(inner) or pa.types.is_integer(inner))


def _chunks(dataset: Any, column: str) -> Iterator[Chunk]:
    start = 0
    for table in _tables(dataset, column):
        cells = table[column].combine_chunks()
        if _is_spark_vector(cells.type):
            values = (_dense(**vector) if vector else None for vector in cells.to_pylist())
        else:  # A sequence arrives as an array of arrays.
            values = (
                list(cell) if cell is not None and cell.dtype == object else cell for cell in cells.to_numpy(False)
            )
        yield Chunk(list(values), column, range(start, start + len(table)), table)
        start += len(table)
    if not start:
        yield Chunk([], column, [], dataset.schema.empty_table())


def _tables(dataset: Any, column: str) -> Iterator[Any]:
    for fragment in sorted(dataset.get_fragments(), key=lambda fragment: fragment.path):
        keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        with pyarrow.parquet.ParquetFile(fragment.path, buffer_size=1 << 20, pre_buffer=False) as file:
            first = next(file.iter_batches(16), None)
            for batch in file.iter_batches(max(1, CHUNK_BYTES * len(first) // (first.nbytes + 1000))) if first else ():
                columns = [
                    batch[field.name]
                    if field.name in batch.schema.names
                    else pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch))
                    for field in dataset.schema
                ]
                yield pa.table(columns, schema=dataset.schema)


def _dense(type: int, size: int | None, indices: list[int] | None, values: list[float]) -> Any:
    if type:
        return values
    dense = np.zeros(size or 0)
    dense[indices] = values
    return dense


def _result_type(kind: Any, width: int) -> Any:
    """The same kind of list, of floats, and of the new width if it has one."""
    if not _is_list(kind):
        return kind if pa.types.is_floating(kind) else pa.float32()
    inner = kind.value_field.with_type(_result_type(kind.value_type, width))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner, kind.list_size if _is_list(kind.value_type) else width)
    return pa.large_list(inner) if pa.types.is_large_list(kind) else pa.list_(inner)


class ParquetWriter:
    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self._file = file
        self._writer: Any = None

    def write(self, chunk: Chunk) -> None:
        table = _with_results(chunk)
        self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema)
        try:
            self._writer.write_table(table.cast(self._writer.schema))
        except (pa.ArrowException, ValueError) as error:
            raise ValueError(f"its later rows have other columns or types than its first: {error}") from None

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _with_results(chunk: Chunk) -> Any:
    table = chunk.others
    # Arrow takes sequences as lists of vectors, and has no bfloat16 or foreign byte order.
    arrays = [np.asarray(cell, cell.dtype.name.replace("bfloat16", "float32")) for cell in chunk.cells]
    cells = [list(cell) if cell.ndim == 2 else cell for cell in arrays]
    if not isinstance(table, pa.Table):
        results = pa.array(cells, None if cells else pa.list_(pa.float32()))
        if not table:
            return pa.table({chunk.column: results})
        table = pa.Table.from_struct_array(pa.array([record | {chunk.column: None} for record in table]))
        return table.set_column(table.schema.get_field_index(chunk.column), chunk.column, results)
    field, metadata = table.schema.field(chunk.column), dict(table.schema.metadata or {})
    if _is_spark_vector(field.type):
        results = pa.array([{"type": 1, "values": cell} for cell in cells], field.type)
    else:
        results = pa.array(cells, _result_type(field.type, arrays[0].shape[-1]) if cells else field.type)
        metadata.pop(_SPARK_SCHEMA, None)  # Spark would trust its record of the old type.
    index = table.schema.get_field_index(chunk.column)
    return table.set_column(index, field.with_type(results.type), results).replace_schema_metadata(metadata)
