"""What passes from a reader to a writer.

A reader gives its input as chunks of consecutive rows, each an Arrow batch. The job takes each chunk's vectors out, and
puts the results in their place. A cell is one vector [width], or one sequence [tokens, width].
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ..client.arrow_vectors import Cells
from .places import Place, Record

# A chunk has about this many bytes of numbers, or half as many of text, and no more rows than this.
CHUNK_BYTES, CHUNK_ROWS = 1 << 24, 1 << 14
# JSON on its way to JSON stays text: one value, or some of an object's keys with their values.
JSON_VALUE, JSON_MEMBERS = (pa.opaque(pa.string(), name, "ffnserve") for name in ("value", "members"))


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
    delimiter: str | None = None
    skip_rows: int | None = None
    decimal: str | None = None
    resume: bool = False


class Chunk(NamedTuple):
    batch: Any  # For an array output, it may lack the other columns.
    name: Callable[[int], str]  # It gives what a message calls the chunk's row of this index.
    is_text: bool = False  # Its numbers have no type of their own, so they are sent and written in float32.
    cells: Cells | None = None  # From an array to an array, these stand in for the batch, and keep any shape and type.
    has_rows: bool = True  # Such an array may be one cell, with no axis of rows.


class Source(NamedTuple):
    examples: list[Record]  # These are the first few rows, in which the vectors' place is looked for.
    chunks: Callable[[Place], Iterator[Chunk]]  # It gives at least one.
    rows: int | None = None  # They are counted apart from the chunks, where the format allows.
    has_names: bool = True  # Delimited text may have no header.
    advice: str = ""  # This is for when no vectors are found.
    frame: tuple[str, str] | None = None  # A JSON document has this text before its list of rows, and after it.


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, row_bytes)))


def in_chunks(rows: Iterable[tuple[str, Any, int]]) -> Iterator[tuple[list[str], list[Any]]]:
    """Each row comes with its name and the size of its text. With no rows, there is one empty chunk."""
    names, chunk, size = list[str](), list[Any](), 0
    for name, row, text_bytes in rows:
        if len(chunk) >= CHUNK_ROWS or size > CHUNK_BYTES // 2:
            yield names, chunk
            names, chunk, size = [], [], 0
        names.append(name)
        chunk.append(row)
        size += text_bytes
    yield names, chunk


def counted_from(start: int) -> Callable[[int], str]:
    return lambda row: f"row {start + row} (counting from 0)"
