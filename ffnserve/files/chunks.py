"""What passes from a reader to a writer.

A reader gives chunks of consecutive rows. The job takes each chunk's vectors out, and the writer puts the results
back in their place. A cell is one vector [width], or one sequence [tokens, width].
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ..client.packing import Array
from .places import Place

# A chunk has about this many bytes of numbers, or half as many of text, and no more rows than this.
CHUNK_BYTES, CHUNK_ROWS = 1 << 24, 1 << 14

Cells = Array | list[Any]  # They are one array if they all have one shape.
Record = dict[str, Any]


class Found(NamedTuple):
    cells: Cells
    rows: Sequence[int] | Array  # This has the row of each cell. A row with a list of objects may have several.


class Chunk(Protocol):
    def __len__(self) -> int: ...

    def name(self, row: int) -> str:
        """What a message calls the chunk's row of this index."""

    def find(self, place: Place) -> Found: ...

    def with_results(self, place: Place, results: Iterable[Array]) -> Any:
        """The whole rows, as a list of records or as an Arrow batch. The chunk is used up."""


class Source(NamedTuple):
    examples: list[Record]  # These are the first few rows, in which the vectors' place is looked for.
    # It reads from the start at each call. If its second argument is false, it may leave the other columns out.
    chunks: Callable[[Place, bool], Iterator[Chunk]]
    rows: int | None = None
    is_typed: bool = False  # Whether the first chunk shows every column and its type.
    has_names: bool = True  # Delimited text may have no header.
    # For a JSON document, this has the text before its list of rows and after it, and the names of any other fields.
    frame: tuple[str, str, list[str]] | None = None


class Hints(NamedTuple):
    """What a reader may need to know of the job."""

    width: int
    mixes_tokens: bool
    column: str | None
    header: bool | None


class Writer(Protocol):
    def write(self, chunk: Chunk, results: Cells) -> None: ...

    def close(self) -> None: ...


def rows_in_chunk(row_bytes: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, row_bytes)))


def is_full(rows: int, text_bytes: int) -> bool:
    return rows >= CHUNK_ROWS or text_bytes > CHUNK_BYTES // 2


def counted_from_zero(number: int) -> str:
    return f"row {number} (counting from 0)"
