"""Reads, checks, transforms and writes one chunk at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..client.client import Client, as_seen_by
from ..client.transports import Info
from . import chunks
from .chunks import Job
from .journal import Identity, open_journal
from .output import prepare_folder, remove_abandoned, whole_or_nothing
from .places import Place, find_place
from .readers.arrays import read_arrays
from .readers.arrow import read_arrow
from .readers.delimited import read_delimited
from .readers.json import read_json
from .readers.parts import Part, list_parts, rereadable
from .suffixes import Format, format_of
from .vectors import vectors_of
from .writers.arrays import ArrayWriter
from .writers.json import JsonWriter
from .writers.parquet import ParquetWriter

_READERS = {
    Format.JSON: read_json,
    Format.DELIMITED: read_delimited,
    Format.PARQUET: read_arrow,
    Format.ARROW: read_arrow,
}
_WRITERS: dict[Format | None, type[ArrayWriter | JsonWriter | ParquetWriter]] = {
    Format.NPY: ArrayWriter,
    Format.SAFETENSORS: ArrayWriter,
    Format.JSON: JsonWriter,
    Format.PARQUET: ParquetWriter,
}


def transform_file(client: Client, info: Info, job: Job) -> None:
    """`info` describes the model. If that is replaced midway the job stops, so that no file mixes two versions."""
    if (found := format_of(job.out)) is None or found not in _WRITERS:
        reason = ", since delimited text keeps no types, and a spreadsheet would run its text as formulas"
        endings = ".npy, .safetensors, .jsonl, .json or .parquet"
        raise ValueError(f"--out {job.out} must end in {endings}{reason if found is Format.DELIMITED else ''}")
    if job.out_column is not None and not found.is_table:
        raise ValueError("--out-column needs a table, and an array holds only the results; write .jsonl or .parquet")
    try:
        with rereadable(job.input) as source:
            _run(client, as_seen_by(job.part, info), replace(job, input=source), found)
    except ValueError as error:
        raise ValueError(f"{job.input}: {error}") from error
    except RecursionError:
        raise ValueError(f"{job.input}: it is nested too deeply") from None


def _run(client: Client, info: Info, job: Job, out_format: Format) -> None:
    d_in, d_out = info["layers"][0]["d_in"], info["layers"][-1]["d_out"]
    parts = list_parts(job.input)
    _refuse_overwriting(job, parts)
    source = _READERS.get(parts[0].format, read_arrays)(parts, job, info)
    place = find_place(source.examples, job.column, d_in, source.has_names, source.advice)
    place = place.with_results(job.out_column, d_out, source.has_names, bool(info.get("pooled")))
    send = partial(client.transform, info["name"], layer=job.layer, part=job.part, fingerprint=info["fingerprint"])
    prepare_folder(job.out)
    with open_journal(job.out, _identity(info, job, parts, place), job.resume) as journal:
        remove_abandoned(job.out)
        with (
            whole_or_nothing(job.out) as file,
            _unchanged(job.input, parts),
            closing(_WRITERS[out_format](file, job.out, source, place)) as writer,
            tqdm(total=source.rows, unit="row") as progress,
        ):
            read = written = 0
            for chunk in source.chunks(place):
                vectors = vectors_of(chunk, place, info, needs_one_in_each_row=not out_format.is_table)
                shape = len(vectors.lengths if place.pooled else vectors.rows), d_out
                results = journal.results(vectors.rows, shape, partial(send, vectors.rows, lengths=vectors.lengths))
                written += writer.write(chunk, results if place.pooled else vectors.restore(results))
                read += len(chunk.batch)
                progress.update(len(chunk.batch))
            if written != (expected := read if source.rows is None else source.rows):
                raise ValueError(f"it has {expected} rows, and the output would have {written}")


def _refuse_overwriting(job: Job, parts: list[Part]) -> None:
    if job.out.exists() and any(job.out.samefile(part.path) for part in parts):
        raise ValueError("--out is the input itself, or one of its parts; name another file")
    folders = {job.input.resolve(), *(part.path.parent.resolve() for part in parts if part.label)}
    if folders.intersection((job.out.parent.resolve() / job.out.name).parents):
        raise ValueError("--out is inside the input's folder, where it would be read as more rows; name another place")


@contextmanager
def _unchanged(source: Path, parts: list[Part]) -> Iterator[None]:
    """An input that has changed explains any fault in it better than the fault does."""

    def check() -> None:
        if list_parts(source) != parts:
            raise ValueError("it changed during the job, so the rows may be of two versions; run the job again")

    try:
        yield
    except Exception:
        check()
        raise
    check()


def _identity(info: Info, job: Job, parts: list[Part], place: Place) -> Identity:
    stamps = [(part.label, part.stamp[:2]) for part in parts]
    return {
        "the input": hashlib.sha256(ascii(stamps).encode()).hexdigest(),
        "the model": info["fingerprint"],
        "--layer": " ".join(layer["name"] for layer in info["layers"]),
        "--part": job.part,
        "--column": str(place),
        "--header": str(job.header),
        "the size of a chunk": f"{chunks.CHUNK_BYTES} {chunks.CHUNK_ROWS}",
    }
