"""Where in each row the vectors are, and where their results go."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .cells import is_null, is_spark_vector, number_type, width_of

DEFAULT_COLUMN = "embeddings"
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_DEEPEST = 8
_MOST_LISTED = 12

Record = dict[str, Any]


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

    def with_results(self, out_column: str | None, width: int, has_names: bool, pooled: bool) -> "Place":
        """Numbered columns give columns that are numbered alike. Any others give one column of vectors."""
        names: tuple[str, ...] = self.path[-1:] or (DEFAULT_COLUMN,)
        spread = out_column is None and has_names and _numbered_runs(self.dimensions) == [self.dimensions]
        if spread:
            prefix, first, suffix = _name_parts(self.dimensions[0])
            names = tuple(f"{prefix}{int(first) + step:0{len(first)}}{suffix}" for step in range(width))
        names = names if out_column is None else (out_column,)
        return replace(self, result_names=names, spread=spread, keeps_original=out_column is not None, pooled=pooled)


def find_place(examples: list[Record], column: str | None, width: int, has_names: bool, advice: str) -> Place:
    """`column` is the user's choice: a name, a path with dots, or FIRST..LAST. `width` is the model's."""
    if not examples:
        return Place((column or DEFAULT_COLUMN,))
    if column is not None:
        return _named(examples, column, advice)
    widths: dict[Place, int] = {}
    for path, value in (leaf for example in examples for leaf in _leaves(example)):
        if widths.get(Place(path)) != width and (found := width_of(value, path[-1])) is not None:
            widths[Place(path)] = found
    if Place((DEFAULT_COLUMN,)) in widths:
        return Place((DEFAULT_COLUMN,))
    numeric = _numeric_columns(examples)
    runs = _numbered_runs(numeric)
    if len(numeric) == width and not (runs and has_names) and width not in widths.values():
        # Nothing but their count says that these are the vector. Whole numbers at one end may be an id or a label.
        whole = [all(number_type(example.get(name)) is not float for example in examples) for name in numeric]
        runs = [] if (whole[0] or whole[-1]) and sum(whole) <= 2 < len(whole) else [tuple(numeric)]
    widths |= {Place(dimensions=run): len(run) for run in runs}
    chosen = [place for place, found in widths.items() if found == width] or list(widths)
    if len(chosen) == 1 and (chosen[0].path or widths[chosen[0]] == width):
        return chosen[0]
    places = _listed([f"{str(place)[:60]!r} of width {found}" for place, found in widths.items()])
    has = f"it has {places}" if widths else f"no column is plainly a vector, and the file has {_columns(examples)}"
    if len(numeric) >= max(width, 2):
        has += f". For a column for each dimension, give the ends, as in --column {numeric[-width]}..{numeric[-1]}"
    raise ValueError(f"name the vectors with --column; the model takes width {width}, and {has}{advice}")


def _leaves(example: Record, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in example.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict) and not is_spark_vector(inner) and len(path) < _DEEPEST:
            yield from _leaves(inner, (*path, key))
        else:
            yield (*path, key), value


def _numeric_columns(examples: list[Record]) -> list[str]:
    """A column counts even if a few of its cells are wrong or all are null, so that their rows are refused for that."""

    def is_numeric(name: str) -> bool:
        values = [value for example in examples if not is_null(value := example.get(name))]
        unsigned = (value.strip("()-") if isinstance(value, str) else value for value in values)  # as in accounts
        return 2 * sum(number_type(value) is not None for value in unsigned) >= len(values)

    return list(filter(is_numeric, examples[0]))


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


def _named(examples: list[Record], column: str, advice: str) -> Place:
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
    raise ValueError(f"there is no column {column!r}; the file has {_columns(examples)}{advice}")


def _columns(examples: list[Record]) -> str:
    return _listed([repr(name[:60]) for name in examples[0]])


def _listed(shown: list[str]) -> str:
    return ", ".join(shown if len(shown) <= _MOST_LISTED else [*shown[: _MOST_LISTED - 2], "...", *shown[-2:]])
