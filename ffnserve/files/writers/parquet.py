"""Parquet needs every column's type before its first row, so records are first read once through."""

import io
from itertools import repeat
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..chunks import Cells, Chunk, Source
from ..places import Place
from ..readers.json_types import Column


class ParquetWriter:
    def __init__(self, file: BinaryIO, source: Source, place: Place, width: int) -> None:
        """Raises here, before anything has been computed, if a column of records cannot be kept."""
        self._file, self._place, self._is_typed = file, place, source.is_typed
        self._columns = Column()
        self._writer: Any = None
        self._stand_in = np.zeros(width, np.float32)
        if not source.is_typed:
            for chunk in source.chunks(place, True):
                self._columns.observe(chunk.with_results(place, repeat(self._stand_in)))

    def write(self, chunk: Chunk, results: Cells) -> None:
        batch = chunk.with_results(self._place, results)
        if isinstance(batch, list):
            if not self._writer and (self._is_typed or not batch):
                self._columns.observe(batch[:1] or [self._empty_row()])
            batch = self._columns.batch(batch)
        if not self._writer:
            _check_writable(batch)
            self._writer = pq.ParquetWriter(self._file, batch.schema)
        for field, first in zip(batch.schema, self._writer.schema, strict=True):
            if field.type != first.type:
                raise ValueError(
                    f"column {field.name!r} has {first.type} at first, and then {field.type}; write .jsonl"
                )
        self._writer.write_batch(batch)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _empty_row(self) -> dict[str, Any]:
        return self._place.arranged({}, list(self._stand_in) if self._place.spread else [self._stand_in])


def _check_writable(batch: Any) -> None:
    """Arrow's own format has types that Parquet lacks, and its error would not say which column has one."""
    for field in batch.schema:
        if field.type.num_fields or pa.types.is_struct(field.type) or "interval" in str(field.type):
            try:
                pq.ParquetWriter(io.BytesIO(), pa.schema([field])).close()
            except pa.ArrowException as error:
                raise ValueError(f"column {field.name!r} cannot be kept in Parquet: {error}") from None
