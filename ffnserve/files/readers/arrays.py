"""Files that hold only arrays: .npy, .npz, .safetensors and .pt."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ffnserve_ir.folder.tensor_file import TYPES, map_tensors

from ...client.packing import BFLOAT16, FLOAT32, Array, pack
from ...extras import require
from ..chunks import Cells, Chunk, Found, Hints, Record, Source, counted_from_zero, rows_in_chunk
from ..places import DEFAULT_COLUMN, Place
from .parts import Part

# It takes a number of rows, and gives an array's rows that many at a time. With None, it gives the whole array.
Slices = Callable[[int | None], Iterator[Cells]]


class ArrayRows:
    def __init__(self, cells: Cells, start: int, is_whole_file: bool = False) -> None:
        self._cells, self._start = cells, start
        self.is_whole_file = is_whole_file  # The file is one vector or sequence, and has no axis of rows.

    def __len__(self) -> int:
        return len(self._cells)

    def name(self, row: int) -> str:
        return "the array" if self.is_whole_file else counted_from_zero(self._start + row)

    def find(self, place: Place) -> Found:
        return Found(self._cells, range(len(self)))

    def with_results(self, place: Place, results: Iterable[Array]) -> list[Record]:
        pairs = zip(self._cells, results, strict=True)
        return [place.arranged({place.path[0]: cell}, [result]) for cell, result in pairs]


def read_npy(parts: list[Part], hints: Hints) -> Source:
    def mapped() -> Array:
        try:
            return npy.open_memmap(parts[0].path, mode="r")
        except ValueError as error:
            raise ValueError(f"it is not a whole .npy file of numbers ({error})") from None

    return _source({hints.column or DEFAULT_COLUMN: (mapped(), partial(_mapped_slices, mapped))}, hints)


def read_safetensors(parts: list[Part], hints: Hints) -> Source:
    def mapped(name: str) -> Array:
        return map_tensors(parts[0].path)[name]

    tensors = map_tensors(parts[0].path).items()
    return _source({name: (array, partial(_mapped_slices, partial(mapped, name))) for name, array in tensors}, hints)


def _mapped_slices(mapped: Callable[[], Array], step: int | None) -> Iterator[Array]:
    """The file is mapped afresh for each slice, so that the pages that have been read do not stay in this process."""
    if step is None:
        yield np.array(mapped())
    else:
        yield from (np.array(mapped()[start : start + step]) for start in range(0, len(mapped()) or 1, step))


def read_npz(parts: list[Part], hints: Hints) -> Source:
    path, arrays = parts[0].path, {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in filter(lambda name: name.endswith(".npy"), archive.namelist()):
                with archive.open(member) as file:
                    shape, _, dtype = _read_header(file)
                outline = np.broadcast_to(np.zeros((), dtype), shape)
                arrays[member.removesuffix(".npy")] = outline, partial(_member_slices, path, member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a whole .npz file ({error})") from None
    if {"indptr", "indices", "format"} <= arrays.keys():
        raise ValueError("it is a sparse matrix of SciPy's; save its .toarray() with NumPy")
    return _source(arrays, hints)


def _read_header(file: IO[bytes]) -> Any:
    read: Any = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _member_slices(path: Path, member: str, step: int | None) -> Iterator[Cells]:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            shape, is_fortran, dtype = _read_header(file)
            if step is None or is_fortran:
                whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
                yield from _slices_of(whole, step)
                return
            for start in range(0, shape[0] or 1, step):
                piece = (min(step, shape[0] - start), *shape[1:])
                yield np.frombuffer(file.read(math.prod(piece) * dtype.itemsize), dtype).reshape(piece)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"its member {member} is damaged or cut off ({error})") from None


def read_torch(parts: list[Part], hints: Hints) -> Source:
    require("reading .pt", "export")
    import torch

    path = parts[0].path
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # A damaged pickle can raise anything.
        raise ValueError(
            "torch cannot load it with weights_only, so it is damaged, or holds more than tensors in lists and dicts"
        ) from None

    def as_array(tensor: Any) -> Array:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
        return pack(tensor).rows.reshape(tensor.shape)

    def is_numeric(item: Any) -> bool:
        return isinstance(item, torch.Tensor) and item.ndim > 0 and not item.is_complex() and item.dtype != torch.bool

    def find(item: Any, name: str) -> Iterator[tuple[str, tuple[Array, Slices]]]:
        if is_numeric(item):
            yield name, (array := as_array(item), partial(_slices_of, array))
        elif isinstance(item, list | tuple) and item and all(map(is_numeric, item)):
            # A list has a row for each tensor. With a third axis, its outline is never taken for one sequence.
            cells = list(map(as_array, item))
            outline = np.broadcast_to(np.zeros(()), (len(cells), *np.atleast_2d(cells[0]).shape))
            yield name, (outline, partial(_slices_of, cells))

    items = saved.items() if isinstance(saved, dict) else [(hints.column or DEFAULT_COLUMN, saved)]
    return _source({name: entry for key, item in items for name, entry in find(item, str(key))}, hints)


def _slices_of(cells: Cells, step: int | None) -> Iterator[Cells]:
    return iter([cells]) if step is None else (cells[start : start + step] for start in range(0, len(cells) or 1, step))


def _source(arrays: Mapping[str, tuple[Array, Slices]], hints: Hints) -> Source:
    """Each name has an array with the right shape and type, whose values are not read, and the way to read them."""

    def is_numeric(array: Array) -> bool:
        return array.dtype.kind in "fiu" or array.dtype == BFLOAT16

    def chunks(place: Place, _whole: bool) -> Iterator[Chunk]:
        if not place.path:
            raise ValueError("an array file has no columns; name one array with --column")
        outline, slices = arrays[place.path[0]]
        if not is_numeric(outline) or not 1 <= outline.ndim <= 3:
            found = f"has shape {outline.shape} and type {outline.dtype}"
            raise ValueError(f"its array {found}; it must have rank 1, 2 or 3, and hold numbers, not objects or text")
        if outline.ndim == 1 or (outline.ndim == 2 and hints.mixes_tokens):
            yield ArrayRows(np.asarray(next(slices(None)))[None], 0, is_whole_file=True)
        else:
            step = rows_in_chunk(4 * outline[:1].size)
            yield from (ArrayRows(cells, number * step) for number, cells in enumerate(slices(step)))

    if not arrays:
        raise ValueError("it has no array of numbers")
    only = next(iter(arrays.values()))[0] if len(arrays) == 1 else None
    if only is not None:  # `chunks` says what is wrong with it, if anything is.
        example: Record = {name: np.zeros(hints.width) for name in arrays}
    else:
        example = {name: outline if is_numeric(outline) else "text" for name, (outline, _) in arrays.items()}
    has_rows = only is not None and only.ndim > 1 + hints.mixes_tokens
    return Source([example], chunks, len(only) if only is not None and has_rows else None, is_typed=True)


class ArrayWriter:
    """The header is written again at the end, in the same space, once the number of rows is known."""

    def __init__(self, file: BinaryIO, place: Place, is_npy: bool) -> None:
        self._file, self._is_npy = file, is_npy
        self._name = place.path[-1] if place.path else DEFAULT_COLUMN
        self._shape: list[int] = []

    def write(self, chunk: Chunk, results: Cells) -> None:
        if isinstance(results, list) and len({cell.shape for cell in results}) > 1:
            raise _ragged()
        array = np.asarray(results)
        array = array[0] if isinstance(chunk, ArrayRows) and chunk.is_whole_file else array
        if not self._shape:
            self._shape = [0, *array.shape[1:]]
            self._dtype = FLOAT32 if self._is_npy and array.dtype == BFLOAT16 else array.dtype.newbyteorder("=")
            self._write_header()
        if len(array) and list(array.shape[1:]) != self._shape[1:]:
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
