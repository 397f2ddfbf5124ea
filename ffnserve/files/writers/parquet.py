"""Parquet, with the types of the first chunk."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ...client.arrow_vectors import Cells
from ..chunks import Chunk, Source
from ..places import Place
from ..results import with_results


class ParquetWriter:
    def __init__(self, file: BinaryIO, _out: Path, _source: Source, place: Place) -> None:
        self._file, self._place = file, place
        self._writer: Any = None

    def write(self, chunk: Chunk, results: Cells) -> int:
        batch = with_results(chunk, self._place, results)
        if not self._writer:
            # Arrow's own format has types that Parquet lacks, and its error would not say which column has one.
            for field in (field for field in batch.schema if not pa.types.is_floating(field.type)):
                try:
                    pq.ParquetWriter(io.BytesIO(), pa.schema([field])).close()
                except pa.ArrowException as error:
                    raise ValueError(f"column {field.name!r} cannot be kept in Parquet: {error}") from None
            self._writer = pq.ParquetWriter(self._file, batch.schema)
        for field, first in zip(batch.schema, self._writer.schema, strict=True):
            if field.type != first.type:
                raise ValueError(f"column {field.name!r} has {first.type} at first, then {field.type}; write .jsonl")
        self._writer.write_batch(batch)
        return len(batch)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
