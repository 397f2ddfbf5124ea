"""Gives records one Arrow type for each column, from all of their values.

Arrow's own guess sees one batch at a time, turns true into 1.0 beside a float, and does not name the column at fault.
"""

import math
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ...client.arrow_vectors import lists_of
from ..cells import NumberText
from ..chunks import JSON_MEMBERS, JSON_VALUE
from ..places import Record


class ValueText(str):
    """A value that stays JSON."""


class MembersText(str):
    """Some of an object's keys and values, which stay JSON."""


_WORDS = {
    **dict.fromkeys((NumberText, int, float), "numbers"),
    bool: "true or false",
    str: "text",
    list: "lists",
    dict: "objects",
    ValueText: "vectors",
    MembersText: "members",
}
_SCALARS = {"text": pa.string(), "true or false": pa.bool_(), "vectors": JSON_VALUE, "members": JSON_MEMBERS}
# Every row takes room for every key, so there must be a limit. Deeper nesting than this, Parquet's readers refuse.
_MOST_COLUMNS, _MOST_KEYS, _DEEPEST = 20_000, 1000, 24
_DOUBLE_DIGITS, _DECIMAL_DIGITS = 17, 38


class Column:
    """All that has been seen in one place of the records. The outermost has an empty path, and holds the records."""

    def __init__(self, path: tuple[str, ...] = (), depth: int = 0) -> None:
        self._path, self._depth = path, depth
        self._holds: str | None = None
        self._fields: dict[str, Column] = {}
        self._items: Column | None = None
        self._has_fractions, self._fits_double = False, True
        self._lowest = self._highest = self._whole_digits = self._scale = 0
        if depth > _DEEPEST:
            raise self._refusal(f"is nested over {_DEEPEST} deep")

    def observe(self, values: list[Any]) -> None:
        values = [value for value in values if value is not None]
        kinds = set(map(type, values))
        for holds in map(_WORDS.__getitem__, kinds):
            if self._holds not in (None, holds):
                raise self._refusal("has both {} and {}".format(*sorted((self._holds, holds))))
            self._holds = holds
        if self._holds == "objects":
            self._observe_objects(values)
        elif self._holds == "lists":
            self._items = self._items or Column(self._path, self._depth + 1)
            items = [item for value in values for item in value]
            # Fractions in a list are nearly always another embedding, and would take too long to judge one by one.
            self._items.observe(
                [0.5 if type(item) is NumberText and len(item) < 26 and b"e+" not in item else item for item in items]
            )
        elif self._holds == "numbers":
            for number in set(values) if len(kinds) == 1 else values:
                self._observe_number(number)

    def array(self, values: list[Any]) -> Any:
        nulls = pa.array([value is None for value in values], pa.bool_())
        if self._holds == "objects" and self._fields:
            children = [
                column.array([value.get(name) if value else None for value in values])
                for name, column in self._fields.items()
            ]
            return pa.StructArray.from_arrays(children, list(self._fields), mask=nulls)
        if self._holds == "objects":  # Parquet has no struct without fields.
            return pa.array([None if value is None else [] for value in values], pa.map_(pa.string(), pa.string()))
        if self._items:
            items = self._items.array([item for value in values for item in value or ()])
            return lists_of(items, np.array([len(value or ()) for value in values], int), pa.list_(items.type), nulls)
        try:
            return self._scalars(values)
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise self._refusal(f"has a value that Parquet cannot hold ({error})") from None

    def _scalars(self, values: list[Any]) -> Any:
        if self._holds != "numbers":
            return pa.array(values, _SCALARS[self._holds] if self._holds else pa.null())
        if not self._has_fractions and -(1 << 63) <= self._lowest <= self._highest < 1 << 63:
            return pa.array(values, pa.int64())
        if not self._has_fractions and 0 <= self._lowest <= self._highest < 1 << 64:
            return pa.array(values, pa.uint64())
        if self._has_fractions and self._fits_double:
            return pa.array([None if value is None else float(value) for value in values], pa.float64())
        exact = [None if value is None else _as_decimal(value) for value in values]
        return pa.array(exact, pa.decimal128(_DECIMAL_DIGITS, self._scale))

    def _observe_objects(self, objects: list[Record]) -> None:
        most = _MOST_KEYS if self._path else _MOST_COLUMNS
        gathered: dict[str, list[Any]] = {}
        for found in objects:
            for key, value in found.items():
                gathered.setdefault(key, []).append(value)
        for key, values in gathered.items():
            if key not in self._fields:
                if len(self._fields) == most:
                    raise self._refusal(f"has over {most:,} different keys")
                self._fields[key] = Column((*self._path, key), self._depth + 1)
            self._fields[key].observe(values)

    def _observe_number(self, number: Any) -> None:
        if isinstance(number, int):
            self._lowest, self._highest = min(self._lowest, number), max(self._highest, number)
            self._fits_double &= abs(number) <= 1 << 53
        else:
            self._has_fractions = True
            if isinstance(number, float) and not math.isfinite(number):
                return
        exact = _as_decimal(number)
        _, digits, exponent = exact.as_tuple()
        assert isinstance(exponent, int)
        if isinstance(number, NumberText) and exact:
            significant = len(bytes(digits).rstrip(b"\0"))
            self._fits_double &= significant <= _DOUBLE_DIGITS and 0 < abs(float(number)) < math.inf
        self._whole_digits, self._scale = max(self._whole_digits, len(digits) + exponent), max(self._scale, -exponent)
        if not self._fits_double and self._whole_digits + self._scale > _DECIMAL_DIGITS:
            raise self._refusal(f"has numbers that fit neither a double nor a decimal of {_DECIMAL_DIGITS} digits")

    def _refusal(self, problem: str) -> ValueError:
        where = f"column {'.'.join(self._path)!r}" if self._path else "the table"
        return ValueError(f"{where} {problem}, so Parquet cannot keep it; write .jsonl")


def _as_decimal(number: Any) -> Decimal:
    return Decimal(number.decode() if isinstance(number, NumberText) else repr(number))
