"""A chunk whose rows are Python's own dicts, as JSON and delimited text give them."""

from collections.abc import Iterable, Iterator
from typing import Any

from .cells import CellError, as_array, from_base64, is_spark_vector
from .chunks import Cells, Found, Record, is_full
from .places import Place


class Records:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._names: list[str] = []

    def __len__(self) -> int:
        return len(self._records)

    def add(self, name: str, record: Record) -> None:
        self._records.append(record)
        self._names.append(name)

    def name(self, row: int) -> str:
        return self._names[row]

    def find(self, place: Place) -> Found:
        cells, rows = [], []
        for row, holder in self._holders(place):
            try:
                cells.append(_cell_of(holder, place))
            except CellError as error:
                raise error.located(self.name(row), str(place)) from None
            rows.append(row)
        return Found(cells, rows)

    def with_results(self, place: Place, results: Iterable[Any]) -> list[Record]:
        for (_, holder), result in zip(self._holders(place), results, strict=False):
            if place.path and is_spark_vector(holder[place.path[-1]]):
                result = {"type": 1, "values": result}
            arranged = place.arranged(holder, result if place.spread else [result])
            holder.clear()
            holder.update(arranged)
        return self._records

    def _holders(self, place: Place) -> Iterator[tuple[int, Record]]:
        """Each object that has a cell, and the index of its row."""
        needed = set(place.originals)
        for row, record in enumerate(self._records):
            for holder in _descend(record, place.path[:-1]):
                if not isinstance(holder, dict) or not holder.keys() >= needed:
                    missing = str(place) if place.path else next(key for key in place.dimensions if key not in record)
                    has = ", ".join(repr(key[:60]) for key in list(record)[:12])
                    raise ValueError(f"{self.name(row)} has no {missing!r}; it has {has or 'nothing'}")
                yield row, holder


def chunks_of(rows: Iterable[tuple[str, Record, int]]) -> Iterator[Records]:
    """Each row comes with its name and the size of its text. With no rows, there is one empty chunk."""
    chunk, size = Records(), 0
    for name, record, text_bytes in rows:
        if is_full(len(chunk), size):
            yield chunk
            chunk, size = Records(), 0
        chunk.add(name, record)
        size += text_bytes
    yield chunk


def _descend(value: Any, keys: tuple[str, ...]) -> list[Any]:
    if not keys or not isinstance(value, dict):
        return [value]
    inner = value.get(keys[0])
    return [holder for item in (inner if isinstance(inner, list) else [inner]) for holder in _descend(item, keys[1:])]


def _cell_of(holder: Record, place: Place) -> Cells:
    if place.dimensions:
        return as_array([holder[name] for name in place.dimensions])
    cell = holder[place.path[-1]]
    if isinstance(cell, str) and cell and holder.get("object") == "embedding":  # OpenAI's replies may use base64.
        return from_base64(cell)
    return as_array(cell)
