"""Where in each row the vectors are, and where their results go."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cells import NUMBERS, CellError, as_array, from_base64, is_spark_vector

DEFAULT_COLUMN = "embeddings"
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_DEEPEST = 8
_MOST_LISTED = 12

Example = dict[str, Any]


@dataclass(frozen=True)
class Place:
    """Has either a `path` or `dimensions`."""

    path: tuple[str, ...] = ()  # These keys lead to the cell. A list of objects on the way gives a cell for each.
    dimensions: tuple[str, ...] = ()  # Each of these columns has one number of the vector.
    result_names: tuple[str, ...] = ()  # This is one column of vectors or, with `spread`, a column for each number.
    spread: bool = False
    keeps_original: bool = False
    pooled: bool = False  # A sequence's result is then one vector.

    def __str__(self) -> str:
        return ".".join(self.path) if self.path else f"{self.dimensions[0]}..{self.dimensions[-1]}"

    @property
    def originals(self) -> tuple[str, ...]:
        """The keys that hold the input, in the innermost object."""
        return self.path[-1:] or self.dimensions

    def arranged(self, columns: dict[str, Any], results: Sequence[Any]) -> dict[str, Any]:
        """The innermost object's columns, with the results in the originals' place or at the end."""
        new = dict(zip(self.result_names, results, strict=True))
        if self.result_names == self.originals and not self.keeps_original:
            return columns | new
        replaced = () if self.keeps_original else set(self.originals)
        if taken := [name for name in new if name in columns and name not in replaced]:
            raise ValueError(f"there is a column {taken[0]!r} already; give the results another name with --out-column")
        arranged: dict[str, Any] = {}
        for name, column in columns.items():
            if name not in replaced:
                arranged[name] = column
            elif name == self.originals[0]:
                arranged |= new
        return arranged | new


def find_place(examples: list[Example], column: str | None, width: int, has_names: bool = True) -> Place:
    """`column` is the user's choice: a name, a path with dots, or FIRST..LAST. `width` is the model's."""
    if not examples:
        return Place((column or DEFAULT_COLUMN,))
    if column is not None:
        return _named(examples, column)
    # The first row may have a null in the vectors' place, and should then be refused for that.
    widths = next(filter(None, (dict(_cells_in(example)) for example in examples)), {})
    stored = [place for place in widths if isinstance(examples[0].get(str(place)), list | np.ndarray | dict)]
    if Place((DEFAULT_COLUMN,)) in widths:
        return Place((DEFAULT_COLUMN,))
    if len(stored) == 1 and widths[stored[0]] == width:
        return stored[0]
    widths |= {place: len(place.dimensions) for place in _dimensions_in(examples, width, has_names)}
    chosen = [place for place, found in widths.items() if found == width] or list(widths)
    if len(chosen) == 1 and (chosen[0].path or widths[chosen[0]] == width):
        return chosen[0]
    raise ValueError(_ambiguity(examples, widths, width, has_names))


def with_result_names(place: Place, out_column: str | None, width: int, has_names: bool) -> Place:
    """Numbered columns give columns that are numbered alike. Any others give one column of vectors."""
    names: tuple[str, ...] = (place.path[-1] if place.path else DEFAULT_COLUMN,)
    spread = out_column is None and has_names and _numbered_runs(place.dimensions) == [place.dimensions]
    if spread:
        prefix, first, suffix = _name_parts(place.dimensions[0])
        names = tuple(f"{prefix}{int(first) + step:0{len(first)}}{suffix}" for step in range(width))
    keeps_original = out_column is not None
    return Place(place.path, place.dimensions, names if out_column is None else (out_column,), spread, keeps_original)


def width_of(value: Any, key: str = "") -> int | None:
    """Gives None unless the value is a vector or a sequence."""
    if isinstance(value, list):
        first = next((item for item in value if item is not None), None)
        return len(value) if type(first) in NUMBERS else width_of(first) if isinstance(first, list) else None
    if not (isinstance(value, np.ndarray | str) or is_spark_vector(value)):
        return None
    try:
        array = from_base64(value) if key == "embedding" and isinstance(value, str) else as_array(value)
    except CellError:
        return 0 if isinstance(value, str) and value.startswith("[") and "..." in value else None
    is_one_number = isinstance(value, str) and array.size < 2 and not value.startswith("[")
    return None if is_one_number or not array.ndim else int(array.shape[-1])


def _leaves(example: Example, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in example.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict) and not is_spark_vector(inner) and len(path) < _DEEPEST:
            yield from _leaves(inner, (*path, key))
        else:
            yield (*path, key), value


def _cells_in(example: Example) -> Iterator[tuple[Place, int]]:
    for path, value in _leaves(example):
        if (width := width_of(value, path[-1])) is not None:
            yield Place(path), width


def _numeric_columns(examples: list[Example]) -> list[str]:
    """A column counts even if a few of its cells are wrong or all are null, so that their rows are refused for that."""

    def is_numeric(name: str) -> bool:
        values = [value for example in examples if (value := example.get(name)) is not None]
        return 2 * sum(type(value) in NUMBERS for value in values) >= len(values)

    return list(filter(is_numeric, examples[0]))


def _dimensions_in(examples: list[Example], width: int, has_names: bool) -> list[Place]:
    """These are runs of numbered columns or, if there are none, all the columns of numbers."""
    numeric = _numeric_columns(examples)
    runs = _numbered_runs(numeric)
    if runs and has_names:
        return [Place(dimensions=run) for run in runs]
    if len(numeric) != width:
        return [Place(dimensions=run) for run in runs]
    # Nothing but their count says that these are the vector. Whole numbers at one end may be an id or a label.
    whole = [all(type(example.get(name)) in (int, type(None)) for example in examples) for name in numeric]
    if (whole[0] or whole[-1]) and sum(whole) <= 2 < len(whole):
        return []
    return [Place(dimensions=tuple(numeric))]


def _name_parts(name: str) -> tuple[str, str, str]:
    """Its prefix, its last number and its suffix. The number is empty if it has none."""
    found = _NUMBERED.fullmatch(name[-200:])
    return (name[:-200] + found[1], found[2], found[3]) if found else (name, "", "")


def _numbered_runs(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each run is in the order of its numbers, since a writer may have sorted e10 before e2."""
    groups = defaultdict[tuple[str, str], list[tuple[int, str]]](list)
    for name in names:
        prefix, number, suffix = _name_parts(name)
        if number:
            groups[prefix, suffix].append((int(number), name))
    runs = []
    for group in map(sorted, groups.values()):
        if len(group) > 1 and [number - group[0][0] for number, _ in group] == list(range(len(group))):
            runs.append(tuple(name for _, name in group))
    return runs


def _named(examples: list[Example], column: str) -> Place:
    if any(column in example for example in examples):
        return Place((column,))
    for example in examples:
        for path, _ in _leaves(example):
            if ".".join(path) == column:
                return Place(path)
    first, _, last = column.partition("..")
    for names in (*_numbered_runs(list(examples[0])), tuple(examples[0])):
        if first in names and last in names[names.index(first) :]:
            return Place(dimensions=names[names.index(first) : names.index(last) + 1])
    raise ValueError(f"there is no column {column!r}; the file has {_listed(list(examples[0]))}")


def _ambiguity(examples: list[Example], widths: dict[Place, int], width: int, has_names: bool) -> str:
    if widths:
        places = [f"{str(place)!r} of width {found}" for place, found in widths.items()]
        found = f"it has {', '.join(places[:_MOST_LISTED])}{' and more' * (len(places) > _MOST_LISTED)}"
    else:
        found = f"no column is plainly a vector, and the file has {_listed(list(examples[0]))}"
    message = f"name the vectors with --column; the model takes width {width}, and {found}"
    if len(numeric := _numeric_columns(examples)) >= max(width, 2):
        message += f". For a column for each dimension, give the ends, as in --column {numeric[-width]}..{numeric[-1]}"
    if not has_names:
        message += ". It has no header, so its columns are numbered from 0"
    if examples[0] and all(isinstance(value, dict) for value in examples[0].values()):
        message += ". From pandas, save JSON with orient='records'"
    return message


def _listed(names: list[str]) -> str:
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown if len(shown) <= _MOST_LISTED else [*shown[: _MOST_LISTED - 2], "...", *shown[-2:]])
