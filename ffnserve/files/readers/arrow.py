"""One file of Parquet, or of Arrow's own format, as a schema and batches of a bounded size."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...client.arrow_vectors import is_list, storage, storage_type
from ..chunks import rows_in_chunk

_BUFFER_BYTES = 1 << 20


class TableFile(Protocol):
    rows: int | None

    def __init__(self, path: Path) -> None: ...

    def schema(self, columns: list[str] | None) -> Any:
        """None means all the columns. One that the file lacks is left out."""

    def batches(self, columns: list[str] | None) -> Iterator[Any]: ...

    def head(self, rows: int) -> Any:
        """The first rows, for finding the vectors. Other columns may be inexact."""


def empty_batch(schema: Any) -> Any:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def _chosen(schema: Any, columns: list[str] | None) -> Any:
    return pa.schema([field for field in schema if columns is None or field.name in columns], schema.metadata)


class IpcFile:
    """Feather, or the streams that Hugging Face's datasets saves."""

    rows: int | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        with pa.OSFile(str(path)) as file:
            self._is_stream = file.read(6) != b"ARROW1"
            self._schema = self._open(file).schema

    def schema(self, columns: list[str] | None) -> Any:
        return _chosen(self._schema, columns)

    def batches(self, columns: list[str] | None) -> Iterator[Any]:
        with pa.OSFile(str(self._path)) as file:
            reader = self._open(file)
            for batch in reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # Unlike Parquet's, this format's offsets are used as they are stored.
                step = rows_in_chunk(batch.nbytes // max(1, len(batch)))
                batch = batch if columns is None else batch.select(self.schema(columns).names)
                yield from (batch.slice(start, step) for start in range(0, len(batch), step))

    def head(self, rows: int) -> Any:
        return next(self.batches(None), empty_batch(self._schema)).slice(0, rows)

    def _open(self, file: Any) -> Any:
        file.seek(0)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(file)


class ParquetFile:
    """Spark stores a timestamp as INT96, which has both a wider range and a finer step than any of Arrow's units."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open("us") as file:
            self.rows: int | None = file.metadata.num_rows
            self._is_int96 = [column.physical_type == "INT96" for column in file.schema]
            self._schema, self._is_arrows = file.schema_arrow, b"ARROW:schema" in (file.metadata.metadata or {})
            self._schema = self._schema.with_metadata(
                {key: value for key, value in (file.metadata.metadata or {}).items() if key != b"ARROW:schema"}
            )

    def schema(self, columns: list[str] | None) -> Any:
        return _chosen(self._with_int96_as(self._unit if columns is None else "us"), columns)

    def batches(self, columns: list[str] | None) -> Iterator[Any]:
        step = rows_in_chunk((first := self.head(16)).nbytes // max(1, len(first)))
        with self._open(self._unit if columns is None else "us") as file:
            # The first rows may be smaller than the rest. The sizes in the footer, though compressed, cover all.
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            step = min([step, *(rows_in_chunk(group.total_byte_size // max(1, group.num_rows)) for group in groups)])
            yield from file.iter_batches(step, columns=columns and self.schema(columns).names, use_threads=False)

    def head(self, rows: int) -> Any:
        with self._open("us") as file:
            return next(file.iter_batches(rows), empty_batch(file.schema_arrow))

    def _open(self, unit: str) -> Any:
        return pq.ParquetFile(self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=unit)

    def _with_int96_as(self, unit: str) -> Any:
        """INT96 is an instant, and Spark takes any other timestamp for one only if it says that it is in UTC."""
        marks = iter(self._is_int96)

        def changed(kind: Any) -> Any:
            return pa.timestamp(unit, kind.tz if self._is_arrows else "UTC") if next(marks) else kind

        if not any(self._is_int96):
            return self._schema
        return pa.schema(
            [field.with_type(_map_leaves(field.type, changed)) for field in self._schema], self._schema.metadata
        )

    @cached_property
    def _unit(self) -> str:
        """Microseconds hold all that Spark writes. Hive and Impala may write nanoseconds."""
        pairs = zip(self._with_int96_as("us"), self._with_int96_as("ns"), strict=True)
        names = [coarse.name for coarse, fine in pairs if coarse.type != fine.type]
        if not names:
            return "us"
        finer = farther = None
        with self._open("us") as coarse, self._open("ns") as fine:
            for name in names:
                for both in zip(*(file.iter_batches(columns=[name]) for file in (coarse, fine)), strict=True):
                    for micro, nano in zip(*(_timestamps_in(batch[0]) for batch in both), strict=True):
                        if micro.dtype != nano.dtype:  # Any other is not stored as INT96.
                            count = micro.view(np.int64)
                            # Both sides wrap around alike where a time is out of range.
                            finer = finer or (name if (nano.view(np.int64) != count * 1000).any() else None)
                            farther = farther or (name if (abs(count) >= (1 << 63) // 1000).any() else None)
        if finer and farther:
            raise ValueError(
                f"column {finer!r} has nanoseconds, and column {farther!r} has a time outside the years 1677 to 2262; "
                "no timestamp of Arrow's holds both"
            )
        return "ns" if finer else "us"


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
    if pa.types.is_large_list(plain):
        return pa.large_list(changed[0])
    return pa.list_(changed[0]) if is_list(plain) else pa.struct(changed)


def _timestamps_in(array: Any) -> Iterator[Any]:
    array = storage(array)
    if pa.types.is_timestamp(array.type):
        yield array.drop_null().to_numpy()
    elif pa.types.is_struct(array.type):
        yield from itertools.chain.from_iterable(map(_timestamps_in, array.flatten()))
    elif array.type.num_fields:
        yield from _timestamps_in(array.values)
