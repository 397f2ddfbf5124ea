"""Reads, checks, transforms and writes one chunk at a time."""

import glob
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ..client import Client
from ..extras import require
from ..packing import BFLOAT16, FLOAT32, Array
from ..transports import Info
from .arrays import ArrayWriter, read_npy, read_safetensors
from .chunks import Chunk, Source, Writer
from .json_lines import JsonLinesWriter, read_json_lines

Reader = Callable[[Path, str | None, bool], Source]


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name the file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):  # by a killed job
        with suppress(OSError):
            abandoned.unlink()


def transform_file(
    client: Client, info: Info, source: Path, out: Path, layer: str | None, part: str, column: str | None
) -> None:
    """`info` describes the model. If that is replaced midway the job stops, so that no file mixes two versions."""
    if source.resolve(strict=True) == out.resolve():
        raise ValueError("--out is the input itself; name another file")
    read, make_writer = _format(source)[0], _format(out)[1]

    def run(cells: Any) -> Any:
        return client.transform(info["name"], cells, layer, part, fingerprint=info["fingerprint"])

    def results(chunk: Chunk, unit: str) -> Array | list[Array]:
        if not isinstance(chunk.cells, list):
            array: Array = run(_checked_array(chunk.cells, chunk, unit, info))
            return array
        cells = [_checked(cell, unit.format(at), info) for cell, at in zip(chunk.cells, chunk.numbers, strict=True)]
        outputs = run([np.atleast_2d(cell) for cell in cells]) if cells else []
        return [y[0] if x.ndim == 1 else y for x, y in zip(cells, outputs, strict=True)]

    with whole_or_nothing(out) as file:
        try:
            chunks, rows, unit = read(source, column, info["kind"] == "sequence")
            with closing(make_writer(file, out.suffix.lower())) as writer, tqdm(total=rows, unit="row") as progress:
                for chunk in chunks:
                    writer.write(replace(chunk, cells=results(chunk, unit)))
                    progress.update(len(chunk.cells))
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from error


def _format(path: Path) -> tuple[Reader, Callable[[BinaryIO, str], Writer]]:
    example = next(path.rglob("[!._]*.*"), path) if path.is_dir() else path
    match example.suffix.lower():
        case ".npy":
            return read_npy, ArrayWriter
        case ".safetensors":
            return read_safetensors, ArrayWriter
        case ".jsonl" | ".ndjson" | ".json":
            return read_json_lines, JsonLinesWriter
        case ".parquet" | ".pq":
            require("Parquet", "parquet")
            from .parquet import ParquetWriter, read_parquet

            return read_parquet, ParquetWriter
    raise ValueError(f"cannot tell the format of {path}; it must end in .npy, .safetensors, .jsonl or .parquet")


def _checked_array(cells: Array, chunk: Chunk, unit: str, info: Info) -> Array:
    for index in (0, _first_not_finite(cells)) if len(cells) else ():
        _checked(cells[index], unit.format(chunk.numbers[index]), info)
    return cells


def _first_not_finite(cells: Array) -> int:
    if cells.dtype.kind != "f" and cells.dtype != BFLOAT16:
        return 0
    with np.errstate(over="ignore"):
        return int(np.isfinite(cells.astype(FLOAT32, copy=False)).all(tuple(range(1, cells.ndim))).argmin())


def _checked(cell: Any, name: str, info: Info) -> Array:
    """One row's vector or sequence. The server would find these faults too, but cannot know the row's number."""
    d_in = info["layers"][0]["d_in"]
    if cell is None:
        raise ValueError(f"{name} is null")
    try:
        array = np.asarray(cell)
    except ValueError:
        raise ValueError(f"{name} has vectors of uneven width; the model takes {d_in}") from None
    if not 1 <= array.ndim <= 2 or (array.dtype.kind not in "fiu" and array.dtype != BFLOAT16):
        raise ValueError(f"{name} is not a vector or a sequence of vectors, or holds a null or a string")
    if array.shape[-1] != d_in:
        raise ValueError(f"{name} has width {array.shape[-1]}; the model takes {d_in}")
    with np.errstate(over="ignore"):
        if not np.isfinite(array.astype(FLOAT32, copy=False)).all():
            raise ValueError(f"{name} holds a null, a NaN, or a number too large for float32")
    low, high = info["min_length"], info["max_length"]
    if high and (array.ndim == 1 or not low <= len(array) <= high):
        wanted = f"{low} to {high}" if low < high else high
        raise ValueError(f"{name} has shape {list(array.shape)}; the model takes sequences of {wanted} tokens")
    return array.astype(FLOAT32) if isinstance(cell, list) and not isinstance(cell[0], np.ndarray) else array
