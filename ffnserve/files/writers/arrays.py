""".npy and .safetensors, which hold only the results."""

import json
import math
from pathlib import Path
from typing import BinaryIO

from numpy.lib import format as npy

from ffnserve_ir.folder.tensor_file import TYPES

from ...client.arrow_vectors import Cells
from ...client.packing import BFLOAT16, FLOAT32
from ..chunks import Chunk, Source
from ..places import DEFAULT_COLUMN, Place
from ..suffixes import Format, format_of


class ArrayWriter:
    """The header is written again at the end, in the same space, once the number of rows is known."""

    def __init__(self, file: BinaryIO, out: Path, _source: Source, place: Place) -> None:
        self._file, self._is_npy = file, format_of(out) is Format.NPY
        self._name = place.path[-1] if place.path else DEFAULT_COLUMN
        self._shape: list[int] = []

    def write(self, chunk: Chunk, results: Cells) -> int:
        array = results if chunk.has_rows else results[0]
        if isinstance(array, list) or (self._shape and len(array) and list(array.shape[1:]) != self._shape[1:]):
            raise ValueError("its sequences differ in length, and an array cannot hold those; write .jsonl or .parquet")
        if not self._shape:
            self._shape = [0, *array.shape[1:]]
            self._dtype = FLOAT32 if self._is_npy and array.dtype == BFLOAT16 else array.dtype.newbyteorder("=")
            self._write_header()
        self._shape[0] += len(array)
        self._file.write(array.astype(self._dtype, copy=False).tobytes())
        return min(len(results), len(chunk.batch))  # A row with a list of objects has several results.

    def close(self) -> None:
        if self._shape:
            self._file.seek(0)
            self._write_header()

    def _write_header(self) -> None:
        if self._is_npy:  # NumPy leaves room for the first axis to grow.
            fields = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(self._shape)}
            return npy.write_array_header_1_0(self._file, fields)
        code = next(code for code, dtype in TYPES.items() if dtype == self._dtype)
        size = math.prod(self._shape) * self._dtype.itemsize
        header = json.dumps({self._name: {"dtype": code, "shape": self._shape, "data_offsets": [0, size]}}).encode()
        room = 256 + 16 * len(self._name)
        self._file.write(room.to_bytes(8, "little") + header.ljust(room))
