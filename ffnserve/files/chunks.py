"""What passes from a reader to a writer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..packing import Array

CHUNK_BYTES = 1 << 24
DEFAULT_COLUMN = "embeddings"


@dataclass
class Chunk:
    """Consecutive rows of a file. Each has a vector [width] or a sequence [tokens, width]."""

    cells: Array | list[Any]  # one array if they all have one shape
    column: str
    numbers: range | list[int]  # by which messages name the rows
    others: Any = None  # the whole rows, as a list of dicts or an Arrow table
    is_whole_file: bool = False  # The file is one vector or sequence, and has no axis of rows.


class Source(NamedTuple):
    chunks: Iterator[Chunk]
    rows: int | None = None
    unit: str = "row {} (counting from 0)"


class Writer(Protocol):
    def write(self, chunk: Chunk) -> None: ...

    def close(self) -> None: ...


def choose_column(column: str | None, names: list[str], candidates: list[str]) -> str:
    """`candidates` are those of the `names` that could hold vectors."""
    if column is None and (len(candidates) == 1 or DEFAULT_COLUMN in candidates):
        return DEFAULT_COLUMN if DEFAULT_COLUMN in candidates else candidates[0]
    if column is None or column not in names:
        problem = "name the vectors with --column" if column is None else f"there is no column {column!r}"
        raise ValueError(f"{problem}; the file has {', '.join(map(repr, names))}")
    return column
