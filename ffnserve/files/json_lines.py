"""JSON Lines: an object on each line. A folder of them, as Spark writes, is read in the order of their names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .chunks import CHUNK_BYTES, DEFAULT_COLUMN, Chunk, Source, choose_column


def read_json_lines(path: Path, column: str | None, mixes: bool) -> Source:
    paths = sorted(path.glob("[!._]*.json*")) if path.is_dir() else [path]
    return Source(_chunks(paths, column), unit="line {}")


def _chunks(paths: list[Path], column: str | None) -> Iterator[Chunk]:
    chunk, size = None, 0
    for number, line in enumerate(_lines(paths), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(record, dict):
            raise ValueError(f'line {number} is not an object such as {{"{DEFAULT_COLUMN}": [...]}}')
        column = column or choose_column(None, list(record), [key for key in record if _has_numbers(record[key])])
        if column not in record:
            raise ValueError(f"line {number} has no {column!r}; it has {', '.join(map(repr, record))}")
        if chunk and size > CHUNK_BYTES // 2:
            yield chunk
            chunk, size = None, 0
        chunk = chunk or Chunk([], column, [], [])
        assert isinstance(chunk.cells, list) and isinstance(chunk.numbers, list)
        chunk.cells.append(record[column])
        chunk.numbers.append(number)
        chunk.others.append(record)
        size += len(line)
    yield chunk or Chunk([], column or DEFAULT_COLUMN, [], [])


def _lines(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        with path.open(encoding="utf-8-sig") as file:
            try:
                yield from file
            except UnicodeError:
                raise ValueError("it is not UTF-8 text; save it as UTF-8, uncompressed") from None


def _has_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float | list)


class JsonLinesWriter:
    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self._file = file

    def write(self, chunk: Chunk) -> None:
        records = chunk.others.to_pylist() if hasattr(chunk.others, "to_pylist") else chunk.others
        for record, cell in zip(records or [{}] * len(chunk.cells), chunk.cells, strict=True):
            line = json.dumps(
                record | {chunk.column: cell.tolist()}, ensure_ascii=False, separators=(",", ":"), default=str
            )
            self._file.write(f"{line}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        pass
