"""Delimited text, as spreadsheets, pandas, NumPy and databases save it."""

import csv
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from ..chunks import Chunk, Hints, Record, Source
from ..places import Place
from ..records import chunks_of
from ..suffixes import open_text
from .delimited_layout import Layout, find_layout, is_number
from .parts import Part, is_plain_integer

_LONGEST_LINE = 1 << 28
_SAMPLE_CHARACTERS = 1 << 20


class _File:
    def __init__(self, part: Part, hints: Hints) -> None:
        self.part, self._of = part, f" of {part.label}" if part.label else ""
        lines, size = [], 0
        with open_text(part.path, part.label) as file:
            for line in _lines(file):
                lines.append(line)
                if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(lines) > 2:
                    break
        try:
            self.layout: Layout = find_layout(lines, hints.width, hints.header)
        except ValueError as error:
            raise ValueError(f"{part.label}: {error}" if part.label else error) from None

    def rows(self, has_other_columns: bool) -> Iterator[tuple[str, list[str]]]:
        """Empty rows are a spreadsheet's spacing, unless they can be vectors that are missing."""
        count, empty = len(self.layout.names), None
        with open_text(self.part.path, self.part.label) as file:
            for line, cells in self.layout.dialect.rows(_lines(file)):
                name = f"line {line}{self._of}"
                if line < self.layout.first_line:
                    continue
                if not any(cells):
                    empty = empty or name
                elif empty and not has_other_columns:
                    raise ValueError(f"{empty} is empty; remove it, unless it stands for a vector that is missing")
                elif len(cells) < count or any(cells[count:]):
                    raise ValueError(f"{name} has {len(cells)} cells, and the table has {count} columns")
                else:
                    yield name, cells[:count]

    def number(self, cell: str) -> float:
        if self.layout.decimal_comma:
            cell = cell.translate(_SWAPPED_MARKS)
        return float(cell.replace("\u2212", "-"))

    def numbers(self, row_name: str, row: Record, columns: tuple[str, ...]) -> list[float]:
        try:
            return list(map(self.number if self.layout.decimal_comma else float, map(row.__getitem__, columns)))
        except (ValueError, KeyError):
            return [self._checked(row_name, row, column) for column in columns]

    def _checked(self, row_name: str, row: Record, column: str) -> float:
        if column not in row:
            raise ValueError(f"{row_name} has no column {column!r}")
        try:
            return self.number(cell := row[column])
        except ValueError:
            advice = (
                "; write it with no thousands separator, and with one kind of decimal mark" if is_number(cell) else ""
            )
            found = f"has {cell[:40]!r}" if cell.strip() else "is empty"
            raise ValueError(f"{row_name} {found} in column {column!r}, which needs a number{advice}") from None


# With a decimal comma, a dot can only separate thousands. As a comma, it is refused.
_SWAPPED_MARKS = str.maketrans(",.", ".,")


def read_delimited(parts: list[Part], hints: Hints) -> Source:
    csv.field_size_limit(_LONGEST_LINE)
    first = next((file for file in (_File(part, hints) for part in parts) if file.layout.sample), None)
    if first is None:
        first = _File(parts[0], hints)
    layout = first.layout
    if not layout.names and not first.part.label:
        raise ValueError("it is empty")
    examples = [dict(zip(layout.names, map(_example, cells), strict=False)) for cells in layout.sample]

    def rows(place: Place) -> Iterator[tuple[_File, str, Record]]:
        for part in parts:
            file = first if part is first.part else _File(part, hints)
            for name, cells in file.rows(has_other_columns=len(file.layout.names) > len(place.originals)):
                yield file, name, dict(zip(file.layout.names, cells, strict=True))

    types: dict[Place, dict[str, Callable[[str], Any]]] = {}

    def records(place: Place, whole: bool) -> Iterator[tuple[str, Record, int]]:
        if whole and place not in types:
            types[place] = _number_types((row for _, _, row in rows(place)), place)
        for file, name, row in rows(place):
            size = sum(map(len, row.values())) + 8 * len(row)
            row.update(zip(place.dimensions, file.numbers(name, row, place.dimensions), strict=True))
            for column, kind in types.get(place, {}).items():
                if column in row:
                    row[column] = kind(row[column]) if row[column] else None
            yield name, row | {key: value for key, value in file.part.keys.items() if key not in row}, size

    def chunks(place: Place, whole: bool) -> Iterator[Chunk]:
        return chunks_of(records(place, whole))

    return Source(examples, chunks, has_names=layout.has_header)


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"it has a line of over {_LONGEST_LINE >> 20} MiB")
        yield line


def _example(cell: str) -> Any:
    """Only the kind of a number matters here."""
    if not cell.strip() or cell.strip().lower() in ("nan", "inf", "-inf"):
        return None
    if not is_number(cell):
        return cell
    return 0 if cell.strip().lstrip("-").isdigit() else 0.5


def _number_types(rows: Iterator[Record], place: Place) -> dict[str, Callable[[str], Any]]:
    """A column holds numbers only if each would be written the same way again. Any other stays text, as 007 does."""
    kinds: dict[str, set[type]] = {}
    skipped = set(place.originals)
    for row in rows:
        for column in row.keys() - skipped:
            if cell := row[column]:
                possible = kinds.setdefault(column, {int, float})
                possible &= _ways_to_read(cell)
                if not possible:
                    skipped.add(column)
    return {column: int if int in possible else float for column, possible in kinds.items() if possible}


def _ways_to_read(cell: str) -> set[type]:
    if is_plain_integer(cell):
        return {int, float} if float(cell) == int(cell) else {int}
    return {float} if is_number(cell) and cell.isascii() and "," not in cell and repr(float(cell)) == cell else set()
