"""JSON Lines or, if the input was one JSON document and so is the output, that document's own layout.

What JSON has no type for becomes text that loses nothing.
"""

import base64
import json
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ...client.arrow_vectors import Cells, cells_of, holds_vectors, is_list, lengths_of, storage
from ..chunks import JSON_MEMBERS, JSON_VALUE, Chunk, Source
from ..places import Place
from ..results import with_results
from ..suffixes import through_codec

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


class JsonWriter:
    def __init__(self, file: BinaryIO, out: Path, source: Source, place: Place) -> None:
        self._file, self._place, self._frame = through_codec(file, out, "wb"), place, source.frame
        self._separator = ""
        self._put(self._frame[0] if self._frame else "")

    def write(self, chunk: Chunk, results: Cells) -> int:
        rows = _objects(with_results(chunk, self._place, results).to_struct_array(), is_table=True)
        for row in rows:
            self._put(f"{self._separator}\n{row}" if self._frame else f"{row}\n")
            self._separator = ","
        return len(rows)

    def close(self) -> None:
        self._put(f"\n{self._frame[1]}\n" if self._frame else "")
        self._file.close()

    def _put(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))  # This turns half a surrogate pair into its escape.


def _objects(structs: Any, is_table: bool = False) -> list[str]:
    if len({field.name for field in structs.type}) < structs.type.num_fields:
        raise ValueError("two of its fields have one name")
    members = []
    for field, column in zip(structs.type, structs.flatten(), strict=True):
        key = "" if field.type == JSON_MEMBERS else f"{_encode(field.name)}:"
        try:
            members.append([key + text for text in _texts(field, column)])
        except (ValueError, pa.ArrowException) as error:
            problem = f"column {field.name!r} cannot be kept in JSON: {error}; write .parquet"
            raise ValueError(problem if is_table else error) from None
    return [f"{{{','.join(filter(None, (each[row] for each in members)))}}}" for row in range(len(structs))]


def _texts(field: Any, array: Any) -> list[str]:
    """Each value as JSON."""
    kind, named = array.type, (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if kind in (JSON_VALUE, JSON_MEMBERS):
        return list(array.storage.to_pylist())
    if (extension := getattr(kind, "extension_name", named)) == "pandas.period":
        raise ValueError("it holds periods, which are stored as bare counts")
    if extension in ("arrow.uuid", "arrow.bool8"):
        return _each(str if extension == "arrow.uuid" else bool, array.to_pylist())
    if isinstance(kind, pa.FixedShapeTensorType) and holds_vectors(kind):
        return _each(np.ndarray.tolist, cells_of(array))
    kind = (array := storage(array.dictionary_decode() if pa.types.is_dictionary(kind) else array)).type
    texts: Iterable[str]
    if pa.types.is_struct(kind):
        texts = _objects(array)
    elif pa.types.is_map(kind):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        both = zip(*map(_texts, (kind.key_field, kind.item_field), pairs.flatten().flatten()), strict=True)
        texts = map(_map_text, _grouped(list(both), pairs))
    elif is_list(kind) and not pa.types.is_floating(kind.value_type):
        texts = (f"[{','.join(items)}]" for items in _grouped(_texts(kind.value_field, array.flatten()), array))
    elif is_list(kind):
        texts = map(_encode, _grouped(array.flatten().cast(pa.float64()).to_pylist(), array))
    else:
        texts = _scalars(array)
    return [text if valid else "null" for text, valid in zip(texts, array.is_valid().to_pylist(), strict=True)]


def _scalars(array: Any) -> list[str]:
    kind, types = array.type, pa.types
    if types.is_timestamp(kind) or types.is_date(kind):
        times = array.to_numpy(zero_copy_only=False)
        times = times.astype("datetime64[D]") if types.is_date(kind) else times
        return _each(str, np.datetime_as_string(times, timezone="UTC" if getattr(kind, "tz", None) else "naive"))
    if types.is_time(kind):
        return _each(str, array.cast(pa.string()).to_pylist())
    if types.is_duration(kind):
        seconds = (Decimal(count or 0).scaleb(-_DIGITS[kind.unit]) for count in array.cast(pa.int64()).to_pylist())
        return _each(lambda span: f"{'-' if span < 0 else ''}PT{abs(span):f}S", seconds)
    if types.is_decimal(kind):
        return _each("{:f}".format, array.to_pylist())
    if "binary" in str(kind):
        return _each(lambda data: base64.b64encode(data).decode(), array.to_pylist())
    if types.is_floating(kind):
        return _each(float, array.cast(pa.float64()).to_pylist())
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind) or "string" in str(kind):
        return list(map(_encode, array.to_pylist()))
    raise ValueError(f"it holds {kind}")


def _grouped(items: list[Any], lists: Any) -> list[list[Any]]:
    lengths = lengths_of(lists)
    return [items[end - size : end] for end, size in zip(np.cumsum(lengths), lengths, strict=True)]


def _map_text(pairs: list[tuple[str, str]]) -> str:
    """A map whose keys are not all different texts stays a list of pairs."""
    if all(key.startswith('"') for key, _ in pairs) and len(dict(pairs)) == len(pairs):
        return f"{{{','.join(f'{key}:{item}' for key, item in pairs)}}}"
    return f"[{','.join(f'[{key},{item}]' for key, item in pairs)}]"


def _each(change: Callable[[Any], Any], values: Iterable[Any]) -> list[str]:
    return ["null" if value is None else _encode(change(value)) for value in values]
