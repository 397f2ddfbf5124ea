"""Works out, from its first lines, how a file of delimited text is laid out."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..places import width_of

_SAMPLE_ROWS = 24
_NUMBER = re.compile(r"\s*[-+\u2212]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?\s*")
_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*")


class Dialect(NamedTuple):
    delimiter: str
    skips_spaces: bool = False

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not a blank line, with the number of its first line."""
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.skips_spaces, strict=True)
        line = 1
        try:
            for cells in reader:
                if len(cells) > 1 or (cells and not cells[0].isspace()):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line} has a quote that is not closed, or text after one ({error})") from None


# Of those that find the most numbers, the first is taken.
_DIALECTS = (Dialect(","), Dialect(";"), Dialect("\t"), Dialect("|"), Dialect(" ", True), Dialect(",", True))


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    has_header: bool
    first_line: int  # The rows begin on this line.
    decimal_comma: bool
    sample: list[list[str]]  # These are the first few rows.


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def find_layout(lines: list[str], width: int, header: bool | None) -> Layout:
    """`width` is the model's, and `header` says whether there is one, if the user has told."""
    dialect, rows = max(
        ((each, _sample(each, lines)) for each in _DIALECTS), key=lambda tried: _numbers_in(tried[1], width)
    )
    if not rows:
        for _ in _DIALECTS[0].rows(lines):  # This says what is wrong with the first row, if there is one.
            pass
        return Layout(dialect, [], False, len(lines) + 1, False, [])
    rows, titles = _without_titles(rows, dialect)
    (line, first), *rest = rows
    if header is None:
        header = _is_header(first, rest[0][1] if rest else [], width)
        if titles and not header:
            raise ValueError(f"line {titles[0]} has fewer cells than the rows after it; if it is a title, remove it")
    sample = [cells for _, cells in (rest if header else rows)]
    count = max(map(_filled_length, [first] if header else sample))
    names = _names(first[:count]) if header else list(map(str, range(count)))
    return Layout(dialect, names, header, line + header, _has_decimal_commas(sample), sample)


def _sample(dialect: Dialect, lines: list[str]) -> list[tuple[int, list[str]]]:
    rows: list[tuple[int, list[str]]] = []
    with suppress(ValueError):  # The dialect is wrong, or the lines end inside a cell.
        rows.extend(islice((row for row in dialect.rows(lines) if any(row[1])), _SAMPLE_ROWS))
    return rows


def _numbers_in(rows: list[tuple[int, list[str]]], width: int) -> tuple[float, int]:
    """A vector's numbers count for a little less, so that a whole line is not taken for one cell. Ties go by cells."""
    cells = [cell for _, row in rows[-3:] for cell in row]
    numbers = sum(1 if is_number(cell) else 0.9 * _vector_width(cell, width) for cell in cells)
    is_even = len({len(row) for _, row in rows[-3:]}) == 1
    return numbers * (1 if is_even else 0.5), is_even and len(cells) > 3


def _vector_width(cell: str, width: int) -> int:
    """Without brackets, a few numbers may be only a piece of a line that was split in the wrong places."""
    found = width_of(cell) or 0
    return found if found == width or not is_number(cell.lstrip(" -")[:1]) else 0


def _filled_length(cells: list[str]) -> int:
    return next((len(cells) - count for count, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _without_titles(
    rows: list[tuple[int, list[str]]], dialect: Dialect
) -> tuple[list[tuple[int, list[str]]], list[int]]:
    """Leaves out comments and titles above the table, and gives the lines of the titles."""
    length, titles = max(_filled_length(cells) for _, cells in rows[-3:]), list[int]()
    while len(rows) > 1:
        line, cells = rows[0]
        if cells[0].startswith("# ") or (cells[0] == "#" and dialect.delimiter == " "):
            # NumPy writes its header as a comment.
            named = cells[1:] if cells[0] == "#" else [cells[0][2:], *cells[1:]]
            if len(named) == length and not rows[1][1][0].startswith("#"):
                return [(line, named), *rows[1:]], titles
        elif _filled_length(cells) <= min(2, length - 1):
            if any(width_of(cell) for cell in cells):
                break
            if not cells[0].startswith("sep="):  # Excel takes such a line as the name of the delimiter.
                titles.append(line)
        elif not (cells[0].startswith("#") and len(cells) != length):
            break
        rows = rows[1:]
    return rows, titles


def _is_header(first: list[str], second: list[str], width: int) -> bool:
    if any(width_of(cell) is not None for cell in first):
        return False
    numbers = [cell.strip() for cell in first if is_number(cell)]
    if len(numbers) < min(width, _filled_length(first) / 2):
        return True
    # pandas names an array's columns 0, 1, 2 and so on.
    if not any(numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1)):
        return False
    has_fractions = any(is_number(cell) and not cell.strip().lstrip("-").isdigit() for cell in second)
    if has_fractions or any(
        is_number(below) and not is_number(cell) for cell, below in zip(first, second, strict=False)
    ):
        return True
    raise ValueError("its first line only counts up, so it may be names or a row; give --header or --no-header")


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() or f"Unnamed: {number}" for number, cell in enumerate(cells)]  # pandas calls them this too.
    if len(set(names)) < len(names):
        repeated = next(name for number, name in enumerate(names) if name in names[:number])
        raise ValueError(
            f"its header names two columns {repeated!r}; rename one or, if that line is a row, give --no-header"
        )
    return names


def _has_decimal_commas(sample: list[list[str]]) -> bool:
    """A text column may hold a number of either kind, so the vector's many cells decide."""
    numbers = [cell for row in sample for cell in row if is_number(cell)]
    commas = [cell for cell in numbers if "," in cell]
    if len(commas) <= sum("." in cell for cell in numbers):
        return False
    return not all(map(_MAYBE_THOUSANDS.fullmatch, commas))
