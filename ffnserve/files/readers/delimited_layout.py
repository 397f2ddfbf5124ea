"""Says which of a delimited file's first lines are titles, a header or rows, by where the vectors are.

A line that holds a vector is always a row. Where a line could be either, the user is asked.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..cells import is_null, number_type, width_of
from ..chunks import Job

_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*")
_LONG_RUN = 8  # This many numbers are hardly ever in order by chance.

Line = tuple[int, list[str]]  # a record's first line, and its cells


class Layout(NamedTuple):
    names: list[str]
    has_header: bool
    first_line: int  # The rows begin on this line.
    decimal: str
    declared_rows: int | None  # word2vec's first line gives their number.


def holds_vector(cells: list[str], width: int) -> bool:
    return sum(number_type(cell) is not None for cell in cells) >= width or any(map(width_of, cells))


def find_layout(lines: list[Line], width: int, job: Job) -> Layout:
    """`lines` are the first records, and `width` is the model's."""
    start = 1 + (job.skip_rows or 0)
    if not (lines := [line for line in lines if _filled(line[1])]):
        return Layout([], False, start, ".", None)
    count, titles = max(_filled(cells) for _, cells in lines[-3:]), list[Line]()
    while job.skip_rows is None and len(lines) > 1 and _is_title(lines[0][1], lines[1][1], count, width):
        titles.append(lines.pop(0))
    (number, first), *rest = lines
    below = [cells for _, cells in rest]
    # NumPy writes its header as a comment.
    names = first[1:] if first[0] == "#" and _filled(first) > count else [first[0].removeprefix("# "), *first[1:]]
    has_header = _is_header(number, names, below, width) if job.header is None else job.header
    is_word2vec = [cells[1:2] for _, cells in titles] == [[str(count - 1)]] and titles[0][1][0].isdigit()
    for line, cells in () if has_header or is_word2vec else titles:
        if (number_type(cells[0]) or (len(cells) >= count != width)) and not cells[0].startswith("sep="):
            advice = f"for a title, give --skip-rows {number - 1}"
            raise ValueError(f"line {line} may be a title, or a row that lacks its vector; {advice}")
    sample = below if has_header else [first, *below]
    names = _names(names[: _filled(names)]) if has_header else list(map(str, range(max(map(_filled, sample)))))
    first_line = number + has_header if titles or has_header else start
    declared = int(titles[0][1][0]) if is_word2vec and not has_header else None
    return Layout(names, has_header, first_line, job.decimal or _decimal_mark(sample), declared)


def _filled(cells: list[str]) -> int:
    """The cells up to the last that is not empty."""
    return next((len(cells) - count for count, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _is_title(cells: list[str], following: list[str], count: int, width: int) -> bool:
    if any(map(width_of, cells)) or (_filled(cells) >= count and holds_vector(cells, width)):
        return False
    if cells[0].startswith("#"):  # Only the last comment may be the header.
        is_as_long = _filled(cells) - (cells[0] == "#") == count
        return not is_as_long or (following[0].startswith("#") and not holds_vector(following, width))
    return _filled(cells) <= min(2, count - 1)


def _is_header(number: int, first: list[str], below: list[list[str]], width: int) -> bool:
    """It judges the first line's cells above the vectors, and then those above any other numbers."""
    if any(width_of(cell) is not None for cell in first):
        return False
    if not below:
        return not holds_vector(first, width)
    columns = [[row[place] for row in below if place < len(row)] for place in range(len(first))]
    numeric = [place for place, cells in enumerate(columns) if 2 * sum(map(bool, map(number_type, cells))) > len(cells)]
    vectors = [place for place, cells in enumerate(columns) if any(map(width_of, cells[:2]))]
    above = [first[place] for place in vectors or numeric]
    words = [cell for cell in above if not (is_null(cell) or number_type(cell))]
    numbers = [place for place in numeric if number_type(first[place])]
    if above and all(is_null(cell) or cell.startswith(("[", "{")) for cell in above):
        return False
    counts_up = [first[place].strip() for place in numbers] in (
        [str(start + step) for step in range(len(numbers))] for start in (0, 1)
    )
    has_fractions = any(number_type(row[place]) is float for row in below for place in numbers if place < len(row))
    if vectors:
        is_doubtful = bool(words) and 0 < len(numbers) == len(numeric)
    elif 2 * len(numbers) < len(numeric) or not numeric:
        is_doubtful = bool(numbers) and not counts_up and 2 * len(words) < len(numeric)
    elif counts_up and len(numbers) > 1:  # pandas names an array's columns so.
        is_doubtful = not (has_fractions or words)
    elif not words and not _may_be_names(first, below, numbers, has_fractions):
        return False
    else:
        is_doubtful = True
    if is_doubtful:
        begins = f"it begins {', '.join(repr(cell[:20]) for cell in first[:3])}"
        raise ValueError(f"line {number} may be the columns' names or a row; give --header or --no-header ({begins})")
    return True


def _may_be_names(first: list[str], below: list[list[str]], places: list[int], has_fractions: bool) -> bool:
    """Whether its numbers are unlike those below, as wavelengths or years would be."""

    def numbers(row: list[str]) -> list[float]:
        cells = [row[place] for place in places if place < len(row) and number_type(row[place])]
        return [float(cell.replace(",", ".").replace("\u2212", "-")) for cell in cells]

    def is_ordered(values: list[float]) -> bool:
        return len({np.sign(second - first) for first, second in pairwise(values)}) == 1 and values[0] != values[1]

    names, rows = numbers(first), list(map(numbers, below))
    is_whole = all(number_type(first[place]) is int for place in places)
    if len(names) < 2 or len(set(names)) < len(names):
        return False
    is_regular = len(names) >= _LONG_RUN or (len(names) > 2 and (is_whole or float(np.ptp(np.diff(names))) < 1e-9))
    is_apart = min(map(abs, names)) > 10 * max((abs(value) for row in rows for value in row), default=np.inf)
    return (
        (is_whole and has_fractions)
        or is_apart
        or (is_ordered(names) and is_regular and not all(map(is_ordered, rows)))
    )


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() or f"Unnamed: {number}" for number, cell in enumerate(cells)]  # pandas calls them this too.
    if len(set(names)) < len(names):
        repeated = next(name for number, name in enumerate(names) if name in names[:number])
        raise ValueError(f"its header names two columns {repeated!r}; rename one or, if it is a row, give --no-header")
    return names


def _decimal_mark(sample: list[list[str]]) -> str:
    """A text column may hold a number of either kind, so the vector's many cells decide."""
    numbers = [cell for row in sample for cell in row if number_type(cell)]
    commas = [cell for cell in numbers if "," in cell]
    is_comma = len(commas) > sum("." in cell for cell in numbers) and not all(map(_MAYBE_THOUSANDS.fullmatch, commas))
    return "," if is_comma else "."
