"""Reads, checks, transforms and writes one chunk at a time."""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from ..client.client import Client, as_seen_by
from ..client.packing import Array
from ..client.transports import Info
from ..extras import require
from . import chunks
from .chunks import Hints, Source, Writer
from .journal import Identity, open_journal
from .json_writing import JsonWriter
from .output import prepare_folder, remove_abandoned, whole_or_nothing
from .places import Place, find_place, with_result_names
from .readers import arrays
from .readers.delimited import read_delimited
from .readers.json import read_json
from .readers.parts import Part, list_parts, rereadable
from .suffixes import Format, format_of, inner_suffix, through_codec
from .vectors import Checked, checked_cells


@dataclass
class Job:
    """The arguments of `ffnserve transform`."""

    input: Path
    out: Path
    layer: str | None = None
    part: str = "block"
    column: str | None = None
    out_column: str | None = None
    header: bool | None = None
    resume: bool = False


def _read_arrow(is_parquet: bool, parts: list[Part], hints: Hints) -> Source:
    require("Parquet" if is_parquet else "Arrow", "parquet")
    from .readers.arrow import IpcFile, ParquetFile
    from .readers.joining import read_tables

    return read_tables(parts, ParquetFile if is_parquet else IpcFile)


_READERS: dict[Format, Callable[[list[Part], Hints], Source]] = {
    Format.NPY: arrays.read_npy,
    Format.NPZ: arrays.read_npz,
    Format.SAFETENSORS: arrays.read_safetensors,
    Format.TORCH: arrays.read_torch,
    Format.JSON: read_json,
    Format.DELIMITED: read_delimited,
    Format.PARQUET: partial(_read_arrow, True),
    Format.ARROW: partial(_read_arrow, False),
}


def transform_file(client: Client, info: Info, job: Job) -> None:
    """`info` describes the model. If that is replaced midway the job stops, so that no file mixes two versions."""
    out_format = _checked_output(job)
    try:
        with rereadable(job.input) as source:
            _run(client, as_seen_by(job.part, info), replace(job, input=source), out_format)
    except ValueError as error:
        raise ValueError(f"{job.input}: {error}") from error


def _checked_output(job: Job) -> Format:
    source, out = job.input.resolve(strict=True), job.out.resolve()
    if out == source:
        raise ValueError("--out is the input itself; name another file")
    if out.is_relative_to(source):
        raise ValueError("--out is inside the input's folder, where it would be read as more rows; name another place")
    found = format_of(job.out)
    if found not in (Format.NPY, Format.SAFETENSORS, Format.JSON, Format.PARQUET):
        reason = ", since delimited text keeps no types, and a spreadsheet would run its text as formulas"
        endings = ".npy, .safetensors, .jsonl, .json or .parquet"
        raise ValueError(f"--out {job.out} must end in {endings}{reason if found is Format.DELIMITED else ''}")
    if job.out_column is not None and not found.is_table:
        raise ValueError(
            "--out-column needs a table, and an array file holds only the results; write .jsonl or .parquet"
        )
    if found is Format.PARQUET:
        require("Parquet", "parquet")
    return found


def _run(client: Client, info: Info, job: Job, out_format: Format) -> None:
    d_in, d_out, mixes_tokens = info["layers"][0]["d_in"], info["layers"][-1]["d_out"], info["kind"] == "sequence"
    in_format, parts = list_parts(job.input)
    source = _READERS[in_format](parts, Hints(d_in, mixes_tokens, job.column, job.header))
    place = find_place(source.examples, job.column, d_in, source.has_names)
    place = replace(with_result_names(place, job.out_column, d_out, source.has_names), pooled=bool(info.get("pooled")))

    def compute(checked: Checked) -> Array:
        results: Array = client.transform(
            info["name"], checked.rows, job.layer, job.part, lengths=checked.lengths, fingerprint=info["fingerprint"]
        )
        return results

    prepare_folder(job.out)
    with open_journal(job.out, _identity(info, job, parts, place), job.resume) as journal:
        remove_abandoned(job.out)
        with (
            whole_or_nothing(job.out) as file,
            closing(_writer(file, job.out, out_format, source, place, d_out)) as writer,
            tqdm(total=source.rows, unit="row") as progress,
        ):
            for chunk in source.chunks(place, out_format.is_table):
                checked = checked_cells(chunk, place, info)
                shape = len(checked.lengths if place.pooled else checked.rows), d_out
                results = journal.results(checked.rows, shape, partial(compute, checked))
                writer.write(chunk, results if place.pooled else checked.restore(results))
                progress.update(len(chunk))


def _identity(info: Info, job: Job, parts: list[Part], place: Place) -> Identity:
    stamps = [(part.label, (found := part.path.stat()).st_size, found.st_mtime_ns) for part in parts]
    return {
        "the input": hashlib.sha256(ascii(stamps).encode()).hexdigest(),
        "the model": info["fingerprint"],
        "--layer": " ".join(layer["name"] for layer in info["layers"]),
        "--part": job.part,
        "--column": str(place),
        "--header": str(job.header),
        "the size of a chunk": f"{chunks.CHUNK_BYTES} {chunks.CHUNK_ROWS}",
    }


def _writer(file: BinaryIO, out: Path, out_format: Format, source: Source, place: Place, d_out: int) -> Writer:
    if not out_format.is_table:
        return arrays.ArrayWriter(file, place, is_npy=out_format is Format.NPY)
    frame = source.frame if inner_suffix(out) == ".json" else None
    if source.frame and source.frame[2] and not frame:
        outside = ", ".join(map(repr, source.frame[2]))
        warnings.warn(f"the fields {outside} are outside the rows, and only a .json output keeps them", stacklevel=1)
    if out_format is Format.JSON:
        return JsonWriter(through_codec(file, out, "wb"), place, frame and frame[:2])
    from .writers.parquet import ParquetWriter

    return ParquetWriter(file, source, place, d_out)
