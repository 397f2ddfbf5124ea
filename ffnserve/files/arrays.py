"""Files that are a header and then an array's bytes: .npy and .safetensors. They are mapped, and written in order."""

import json
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from ffnserve_server.format.tensor_file import TYPES, map_tensors

from ..packing import BFLOAT16, FLOAT32, Array
from .chunks import CHUNK_BYTES, DEFAULT_COLUMN, Chunk, Source, choose_column


def read_npy(path: Path, column: str | None, mixes: bool) -> Source:
    try:
        array = npy.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"it is not a whole .npy file of numbers ({error})") from None
    return _source(array, column or DEFAULT_COLUMN, mixes)


def read_safetensors(path: Path, column: str | None, mixes: bool) -> Source:
    tensors = map_tensors(path)
    column = choose_column(column, list(tensors), list(tensors))
    return _source(tensors[column], column, mixes)


def _source(array: Array, column: str, mixes: bool) -> Source:
    if not 1 <= array.ndim <= 3:
        raise ValueError(f"its array has shape {array.shape}; it must have rank 1, 2 or 3")
    if array.ndim == 1 or (array.ndim == 2 and mixes):  # The whole file is one vector, or one sequence.
        return Source(iter([Chunk(array[None], column, range(1), is_whole_file=True)]), 1, "the array")
    step = max(1, CHUNK_BYTES // max(1, array[:1].size * 4))
    starts = range(0, len(array) or 1, step)
    return Source((Chunk(array[at : at + step], column, range(at, at + step)) for at in starts), len(array))


class ArrayWriter:
    """The header is written again at the end, in the same space, once the number of rows is known."""

    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self._file, self._is_npy = file, suffix == ".npy"
        self._shape: list[int] = []

    def write(self, chunk: Chunk) -> None:
        if isinstance(chunk.cells, list) and len({cell.shape for cell in chunk.cells}) > 1:
            raise _ragged()
        array = np.asarray(chunk.cells)
        array = array[0] if chunk.is_whole_file else array
        if not self._shape:
            self._name, self._shape = chunk.column, [0, *array.shape[1:]]
            self._dtype = FLOAT32 if self._is_npy and array.dtype == BFLOAT16 else array.dtype.newbyteorder("=")
            self._write_header()
        if list(array.shape[1:]) != self._shape[1:]:
            raise _ragged()
        self._shape[0] += len(array)
        self._file.write(array.astype(self._dtype, copy=False).tobytes())

    def close(self) -> None:
        if self._shape:
            self._file.seek(0)
            self._write_header()

    def _write_header(self) -> None:
        if self._is_npy:  # NumPy leaves room for the first axis to grow.
            fields = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(self._shape)}
            return npy.write_array_header_1_0(self._file, fields)
        code = next(code for code, dtype in TYPES.items() if dtype == self._dtype)
        size = int(np.prod(self._shape)) * self._dtype.itemsize
        header = json.dumps({self._name: {"dtype": code, "shape": self._shape, "data_offsets": [0, size]}}).encode()
        room = 256 + 16 * len(self._name)
        self._file.write(room.to_bytes(8, "little") + header.ljust(room))


def _ragged() -> ValueError:
    return ValueError("its sequences differ in length, and an array cannot hold those; write .jsonl or .parquet")
