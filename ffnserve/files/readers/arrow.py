"""Parquet, and Arrow's own format: Feather, or the streams that Hugging Face's datasets saves."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...client.arrow_vectors import cells_of, holds_vectors, is_list, storage, storage_type
from ...client.transports import Info
from ..cells import SPARK_VECTOR
from ..chunks import Chunk, Job, Source, counted_from, rows_in_chunk
from ..places import Place, Record
from ..suffixes import Format, writes_table
from .joining import conformed, joined_schema
from .parts import Part

_EXAMPLE_ROWS = 16


def read_arrow(parts: list[Part], job: Job, _: Info) -> Source:
    is_parquet, is_whole = parts[0].format is Format.PARQUET, writes_table(job.out)
    schemas, units, rows, head = list[Any](), [], 0, None
    for part in parts:
        with part.named_in_errors():
            units.append(_int96_unit(part.path) if is_parquet and is_whole else "us")
            schema, count = _describe_parquet(part.path, units[-1]) if is_parquet else _describe_ipc(part.path)
            schemas.append(schemas[-1] if schemas and schema.equals(schemas[-1]) else schema)
            rows += count
            if count and head is None:
                head = next(
                    _parquet_batches(part.path, "us", None, _EXAMPLE_ROWS) if is_parquet else _ipc_batches(part.path)
                )

    def chunks(place: Place) -> Iterator[Chunk]:
        columns = None if is_whole else list(place.path[:1] or place.dimensions)
        schema, start = joined_schema(parts, schemas, columns), 0
        for part, unit, own in zip(parts, units, schemas, strict=True):
            with part.named_in_errors():
                wanted = columns and [name for name in columns if name in own.names]
                for batch in _parquet_batches(part.path, unit, wanted) if is_parquet else _ipc_batches(part.path):
                    yield Chunk(conformed(batch, schema, part), counted_from(start))
                    start += len(batch)
        if not start:
            yield Chunk(_no_rows(schema), str)

    head = _no_rows(schemas[0]) if head is None else head.slice(0, _EXAMPLE_ROWS)
    return Source([_example(head.to_struct_array())], chunks, rows)


def _no_rows(schema: Any) -> Any:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def _example(array: Any) -> Any:
    """A value of the array's kind, even if it has none."""
    kind, valid = array.type, array.is_valid().to_pylist()
    first = array.slice(valid.index(True) if True in valid else len(array), 1)
    if holds_vectors(kind):
        cell: Any = next(iter(cells_of(first)), [])
        return cell if isinstance(cell, np.ndarray) else next((each for each in cell if each is not None), np.zeros(0))
    if pa.types.is_struct(kind) and {field.name for field in kind} != SPARK_VECTOR:
        example: Record = {field.name: _example(child) for field, child in zip(kind, array.flatten(), strict=True)}
        return example
    if is_list(kind) and pa.types.is_struct(kind.value_type):
        return [_example(array.flatten())]
    if pa.types.is_struct(kind) or "string" in str(kind).partition("map<")[0]:
        return first[0].as_py() if len(first) else "text"
    return (
        0 if pa.types.is_integer(kind) else 0.5 if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else "text"
    )


def _open_ipc(file: Any) -> Any:
    is_stream = file.read_at(6, 0) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _describe_ipc(path: Path) -> tuple[Any, int]:
    with pa.OSFile(str(path)) as file:
        return _open_ipc(file).schema, sum(map(len, _ipc_batches(path)))


def _ipc_batches(path: Path) -> Iterator[Any]:
    with pa.OSFile(str(path)) as file:
        reader = _open_ipc(file)
        is_stream = isinstance(reader, pa.RecordBatchReader)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # Unlike Parquet's, this format's offsets are used as they are stored.
            step = rows_in_chunk(batch.nbytes // max(1, len(batch)))
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _open_parquet(path: Path, unit: str) -> Any:
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=unit)


def _describe_parquet(path: Path, unit: str) -> tuple[Any, int]:
    """Spark's INT96 is an instant, and Spark takes any other timestamp for one only if it says that it is in UTC."""
    with _open_parquet(path, unit) as file:
        metadata, is_int96 = dict(file.metadata.metadata or {}), (each.physical_type == "INT96" for each in file.schema)
        is_arrows = metadata.pop(b"ARROW:schema", None)

        def changed(kind: Any) -> Any:
            return pa.timestamp(unit, kind.tz if is_arrows else "UTC") if next(is_int96) else kind

        fields = [field.with_type(_map_leaves(field.type, changed)) for field in file.schema_arrow]
        return pa.schema(fields, metadata), file.metadata.num_rows


def _parquet_batches(path: Path, unit: str, columns: list[str] | None, step: int = 0) -> Iterator[Any]:
    with _open_parquet(path, unit) as file:
        if not step:  # The first rows may be smaller than the rest. The footer's sizes, though compressed, cover all.
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            sizes = [group.total_byte_size // max(1, group.num_rows) for group in groups]
            sizes += [
                first.nbytes // len(first) for first in islice(_parquet_batches(path, unit, None, _EXAMPLE_ROWS), 1)
            ]
            step = rows_in_chunk(max(sizes, default=0))
        yield from filter(len, file.iter_batches(step, columns=columns, use_threads=False))


def _int96_unit(path: Path) -> str:
    """INT96 has both a wider range and a finer step than any of Arrow's units. Hive and Impala write nanoseconds."""
    finer = farther = None
    with _open_parquet(path, "us") as coarse, _open_parquet(path, "ns") as fine:
        for name in (column.path for column in coarse.schema if column.physical_type == "INT96"):
            for both in zip(*(file.iter_batches(columns=[name]) for file in (coarse, fine)), strict=True):
                micro, nano = (_leaf(batch[0]).drop_null().cast(pa.int64()).to_numpy() for batch in both)
                # Both sides wrap around alike where a time is out of range.
                finer = finer or (name if (nano != micro * 1000).any() else None)
                farther = farther or (name if (abs(micro) >= (1 << 63) // 1000).any() else None)
    if finer and farther:
        raise ValueError(
            f"column {finer!r} has nanoseconds, and column {farther!r} has a time outside the years 1677 to 2262; "
            "no timestamp of Arrow's holds both"
        )
    return "ns" if finer else "us"


def _leaf(array: Any) -> Any:
    """The values of an array that has one of Parquet's own columns, however deep."""
    if not (array := storage(array)).type.num_fields:
        return array
    return _leaf(array.field(0) if pa.types.is_struct(array.type) else array.values)


def _map_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Visits them in the order of Parquet's own columns."""
    plain = storage_type(kind)
    if not plain.num_fields:
        return change(kind)
    fields = [plain.field(index) for index in range(plain.num_fields)]
    changed = [field.with_type(_map_leaves(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    if pa.types.is_map(plain):
        return pa.map_(*changed[0].type)
    return (
        (pa.large_list if pa.types.is_large_list(plain) else pa.list_)(changed[0])
        if is_list(plain)
        else pa.struct(changed)
    )
