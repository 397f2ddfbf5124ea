"""JSON as rows: an object on each line, a list of objects, or one object that holds such a list."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from ..chunks import Hints, Record, Source, counted_from_zero
from ..json_writing import encode
from ..places import DEFAULT_COLUMN, width_of
from ..records import chunks_of
from ..suffixes import inner_suffix, open_text
from .parts import Part

_READ_CHARACTERS = 1 << 20
_LARGEST_VALUE = 1 << 29
_EXAMPLES = 8
_SPACE = re.compile(r"[ \t\r\n]*")
_LIST_OF_OBJECTS = re.compile(r"\[\s*[{\]]")
_LIST_OF_ROWS = re.compile(r"\[\s*[{\]\[]")


class _Value(NamedTuple):
    name: str
    value: Any
    size: int
    is_in_list: bool


def _object(pairs: list[tuple[str, Any]]) -> Record:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {repeated!r} twice, and only one could be kept")
    return found


_DECODER = json.JSONDecoder(parse_float=str.encode, object_pairs_hook=_object)


class _Scanner:
    """Takes one value at a time from a text, of which it holds little more than that value."""

    def __init__(self, file: TextIO, label: str) -> None:
        self._file, self._of = file, f" of {label}" if label else ""
        self._text, self._at, self._line = "", 0, 1

    def values(self, list_of_rows: re.Pattern[str]) -> Iterator[_Value]:
        """The items of a list that `list_of_rows` matches count as values too."""
        while self._next_character():
            if len(self._text) - self._at < 4096:
                self._read_more()
            if list_of_rows.match(self._text, self._at):
                yield from self._items()
            else:
                name = f"line {self._line}{self._of}"
                yield _Value(name, *self._value(name), is_in_list=False)

    def _items(self) -> Iterator[_Value]:
        self._at += 1
        number = 0
        while (character := self._next_character()) != "]":
            name = f"{counted_from_zero(number)}{self._of}"
            if not character or (number and character != ","):
                raise ValueError(f"the list is cut off, or lacks a comma, before {name}")
            if number:
                self._at += 1
                self._next_character()
            yield _Value(name, *self._value(name), is_in_list=True)
            number += 1
        self._at += 1

    def _value(self, name: str) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if len(self._text) - self._at > _LARGEST_VALUE:
                    raise ValueError(f"{name} has over {_LARGEST_VALUE >> 20} MiB; put a row on each line") from None
                if not (may_be_cut and self._read_more()):
                    raise ValueError(f"{name} is not valid JSON: {error.msg}") from None
            except RecursionError:
                raise ValueError(f"{name} is nested too deeply") from None
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            else:
                return value, self._advance(end)

    def _next_character(self) -> str:
        """Skips white space. At the end of the text, it gives an empty string."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]  # It may be empty.
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, end: int) -> int:
        start, self._at = self._at, end
        self._line += self._text.count("\n", start, end)
        return end - start

    def _read_more(self) -> bool:
        """What is held at least doubles, so a long value is tried only a few times."""
        more = self._file.read(max(_READ_CHARACTERS, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def read_json(parts: list[Part], hints: Hints) -> Source:
    first = list(islice((value for part in parts for value in _values(part)), 2))
    is_document = len(parts) == 1 and inner_suffix(parts[0].path) == ".json"
    key = _key_of_rows(first[0].value) if is_document and len(first) == 1 and not first[0].is_in_list else None
    frame = None
    if key is not None:
        frame = _frame_around(first[0].value, key)
    elif is_document and (first[0].is_in_list if first else parts[0].path.stat().st_size > 1):
        frame = "[", "]", []
    del first

    def rows() -> Iterator[tuple[str, Record, int]]:
        for part in parts:
            for name, value, size, _ in _values(part) if key is None else _rows_under(part, key):
                record = {DEFAULT_COLUMN: value} if isinstance(value, list) else value
                if not isinstance(record, dict):
                    raise ValueError(f'{name} is not an object such as {{"{DEFAULT_COLUMN}": [...]}}')
                for column, cell in part.keys.items():
                    record.setdefault(column, cell)
                yield name, record, size

    examples = [record for _, record, _ in islice(rows(), _EXAMPLES)]
    return Source(examples, lambda _place, _whole: chunks_of(rows()), frame=frame)


def _values(part: Part) -> Iterator[_Value]:
    # In a file of lines, a list of vectors is one row's sequence.
    list_of_rows = _LIST_OF_ROWS if inner_suffix(part.path) == ".json" else _LIST_OF_OBJECTS
    with open_text(part.path, part.label) as file:
        yield from _Scanner(file, part.label).values(list_of_rows)


def _key_of_rows(document: Any) -> str | None:
    """In OpenAI's reply, and in pandas' orient="table", the rows are under one key of an object."""
    if not isinstance(document, dict):
        return None
    keys = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    has_own_vector = any(isinstance(value, list) and width_of(value) for value in document.values())
    return keys[0] if len(keys) == 1 and not has_own_vector else None


def _rows_under(part: Part, key: str) -> Iterator[_Value]:
    (document,) = _values(part)
    rows = document.value[key]
    for number, row in enumerate(rows):
        yield _Value(f"{counted_from_zero(number)} of {key!r}", row, document.size // len(rows), is_in_list=True)


def _frame_around(document: Record, key: str) -> tuple[str, str, list[str]]:
    fields = [f"{encode(name)}:{'' if name == key else encode(value)}" for name, value in document.items()]
    place = list(document).index(key) + 1
    after = "".join(f",{field}" for field in fields[place:])
    return f"{{{','.join(fields[:place])}[", f"]{after}}}", [name for name in document if name != key]
