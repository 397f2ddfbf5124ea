"""Files that hold only arrays: .npy, .npz, .safetensors and .pt."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ffnserve_ir.folder.tensor_file import map_tensors

from ...client.arrow_vectors import Cells, column_of, plain_type
from ...client.packing import BFLOAT16, Array, pack
from ...client.transports import Info
from ...extras import require
from ..chunks import Chunk, Job, Source, counted_from, rows_in_chunk
from ..places import DEFAULT_COLUMN, Place
from ..suffixes import Format, writes_table
from .parts import Part

_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError


class _Stored(NamedTuple):
    outline: Array  # It has the right shape and type, and its values are not read.
    slices: Callable[[int], Iterator[Cells]]  # It gives the rows, this many at a time.


def read_arrays(parts: list[Part], job: Job, info: Info) -> Source:
    arrays = _OPENERS[parts[0].format](parts[0].path, job.column or DEFAULT_COLUMN)
    numeric = {name: each for name, (each, _) in arrays.items() if each.dtype.kind in "fiu" or each.dtype == BFLOAT16}
    if not numeric:
        raise ValueError("it has no array of numbers; an array must hold numbers, not objects or text")
    # One array is taken whatever its width, so that the message is about that.
    example = {
        name: each if len(numeric) > 1 else np.zeros(info["layers"][0]["d_in"]) for name, each in numeric.items()
    }
    has_rows = {name: each.ndim > 1 + (info["kind"] == "sequence") for name, each in numeric.items()}

    def chunks(place: Place) -> Iterator[Chunk]:
        if not place.path:
            raise ValueError("an array file has no columns; name one array with --column")
        outline, slices = arrays[name := place.path[0]]
        if not 1 <= outline.ndim <= 3:
            raise ValueError(f"its array has shape {outline.shape}; it must have rank 1, 2 or 3")
        step = rows_in_chunk(4 * outline[:1].size) if has_rows[name] else max(1, len(outline))
        for number, cells in enumerate(slices(step)):
            cells = cells if has_rows[name] else np.asarray(cells)[None]
            row_name = counted_from(number * step) if has_rows[name] else lambda _: "the array"
            if writes_table(job.out):
                kind = plain_type(cells[0] if len(cells) else np.zeros(outline.shape[1:], outline.dtype))
                yield Chunk(pa.record_batch({name: column_of(cells, kind)}), row_name)
            else:
                yield Chunk(
                    pa.record_batch({name: pa.nulls(len(cells))}), row_name, cells=cells, has_rows=has_rows[name]
                )

    counts = {len(each) if has_rows[name] else 1 for name, each in numeric.items()}
    return Source([example], chunks, counts.pop() if len(counts) == 1 else None)


def _open_mapped(path: Path, name: str, is_npy: bool) -> dict[str, _Stored]:
    def mapped() -> dict[str, Array]:
        try:
            return {name: npy.open_memmap(path, mode="r")} if is_npy else map_tensors(path)
        except ValueError as error:
            raise ValueError(f"it is not a whole .npy file of numbers ({error})" if is_npy else error) from None

    def slices(key: str, step: int) -> Iterator[Array]:
        """The file is mapped afresh for each, so that the pages that have been read do not stay in this process."""
        return (np.array(mapped()[key][start : start + step]) for start in range(0, len(mapped()[key]) or 1, step))

    return {key: _Stored(array, partial(slices, key)) for key, array in mapped().items()}


def _open_npz(path: Path, _: str) -> dict[str, _Stored]:
    """np.load would read an array whole."""

    def header(file: IO[bytes]) -> Any:
        read: Any = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return read(file)

    def slices(member: str, step: int) -> Iterator[Cells]:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(member) as file:
                shape, is_fortran, dtype = header(file)
                if is_fortran:
                    yield from _slices_of(np.frombuffer(file.read(), dtype).reshape(shape, order="F"), step)
                for start in () if is_fortran else range(0, shape[0] or 1, step):
                    piece = (min(step, shape[0] - start), *shape[1:])
                    yield np.frombuffer(file.read(math.prod(piece) * dtype.itemsize), dtype).reshape(piece)
        except _ZIP_ERRORS as error:
            raise ValueError(f"its member {member} is damaged or cut off ({error})") from None

    try:
        with zipfile.ZipFile(path) as archive:
            headers = {name: header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}
    except _ZIP_ERRORS as error:
        raise ValueError(f"it is not a whole .npz file ({error})") from None
    if {"indptr.npy", "indices.npy", "format.npy"} <= headers.keys():
        raise ValueError("it is a sparse matrix of SciPy's; save its .toarray() with NumPy")
    return {
        name.removesuffix(".npy"): _Stored(np.broadcast_to(np.zeros((), dtype), shape), partial(slices, name))
        for name, (shape, _, dtype) in headers.items()
    }


def _open_torch(path: Path, name: str) -> dict[str, _Stored]:
    require("reading .pt", "export")
    import torch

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

    found = {}
    for key, item in saved.items() if isinstance(saved, dict) else [(name, saved)]:
        if is_numeric(item):
            found[str(key)] = _Stored(array := as_array(item), partial(_slices_of, array))
        elif isinstance(item, list | tuple) and item and all(map(is_numeric, item)):
            # A list has a row for each tensor. With a third axis, its outline is never taken for one sequence.
            cells = list(map(as_array, item))
            outline = np.broadcast_to(np.zeros(()), (len(cells), *np.atleast_2d(cells[0]).shape))
            found[str(key)] = _Stored(outline, partial(_slices_of, cells))
    return found


def _slices_of(cells: Cells, step: int) -> Iterator[Cells]:
    return (cells[start : start + step] for start in range(0, len(cells) or 1, step))


_OPENERS: dict[Format, Callable[[Path, str], dict[str, _Stored]]] = {
    Format.NPY: partial(_open_mapped, is_npy=True),
    Format.SAFETENSORS: partial(_open_mapped, is_npy=False),
    Format.NPZ: _open_npz,
    Format.TORCH: _open_torch,
}
