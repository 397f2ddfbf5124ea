"""JSON Lines or, if the input was one JSON document and so is the output, that document's own layout."""

import json
from typing import Any, BinaryIO

import numpy as np

from .cells import NumberText
from .chunks import Cells, Chunk
from .places import Place

_plain = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class JsonWriter:
    def __init__(self, file: BinaryIO, place: Place, frame: tuple[str, str] | None) -> None:
        self._file, self._place, self._frame = file, place, frame
        self._separator = ""
        if frame:
            self._put(frame[0])

    def write(self, chunk: Chunk, results: Cells) -> None:
        records = chunk.with_results(self._place, results)
        if not isinstance(records, list):
            from .writers.json import to_records

            records = to_records(records)
        for record in records:
            try:
                text = encode(record)
            except RecursionError:
                raise ValueError("a row is nested too deeply") from None
            self._put(f"{self._separator}\n{text}" if self._frame else f"{text}\n")
            self._separator = ","

    def close(self) -> None:
        if self._frame:
            self._put(f"\n{self._frame[1]}\n")
        self._file.close()

    def _put(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))  # This turns half a surrogate pair into its escape.


def encode(value: Any) -> str:
    """The standard encoder cannot write a number as the text that it came as."""
    kind = type(value)
    if kind is NumberText:
        return str(value, "ascii")
    if kind is int:
        return repr(value)
    if kind is dict:
        return f"{{{','.join([f'{_plain(key)}:{encode(item)}' for key, item in value.items()])}}}"
    if kind is list:
        return f"[{','.join(map(encode, value))}]"
    return _plain(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
