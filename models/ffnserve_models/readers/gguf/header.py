"""The metadata and the table of tensors at the start of a GGUF file.

The gguf package's reader makes several arrays for every token, and believes any count. This one walks past lists of
strings, and holds every count and size against the file and against a limit before it acts on it.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from ..sources.files import CheckpointError

# Each is several times that of any published model.
_MOST_BYTES, _MOST_KEYS, _MOST_TENSORS, _MOST_STRINGS = 64 << 20, 1 << 12, 1 << 16, 1 << 22
_MOST_AXES, _LONGEST_NAME = 4, 256
_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__.keys() - {"STRING", "ARRAY"}
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """A list of strings, such as the tokens, which is still in its file."""

    path: Path
    start: int
    count: int

    def read(self) -> list[str]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return [file.read(*_LENGTH.unpack(file.read(8))).decode(errors="replace") for _ in range(self.count)]


class TensorInfo(NamedTuple):
    path: Path
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in PyTorch's order
    start: int
    size: int  # in bytes, and 0 for a type that the gguf package does not know


class Header(NamedTuple):
    metadata: dict[str, Any]  # A list of numbers is a NumPy array.
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise CheckpointError(f"{path.name} is not a GGUF file; if Git LFS left a pointer there, download it again")
        size = path.stat().st_size
        with mmap.mmap(file.fileno(), min(size, _MOST_BYTES), access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(path, data, size).header()
            except ValueError as error:
                raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, size: int) -> None:
        self._path, self._data, self._size, self._at, self._strings_left = path, data, size, 4, _MOST_STRINGS

    def header(self) -> Header:
        if (version := self._integer(4)) not in (2, 3):
            raise ValueError(f"its version is {version}; supported are 2 and 3, little-endian")
        tensor_count, key_count = self._count("tensors", _MOST_TENSORS), self._count("keys", _MOST_KEYS)
        metadata, entries = dict[str, Any](), dict[str, tuple[tuple[int, ...], int, int]]()
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        for _ in range(tensor_count):
            name = self._new_name(entries)
            axes = [self._integer(8) for _ in range(self._count(f"axes in {name}", _MOST_AXES, width=4))]
            entries[name] = tuple(reversed(axes)), self._integer(4), self._integer(8)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        first = end = self._at + -self._at % alignment
        tensors = {}
        for name, (shape, number, offset) in sorted(entries.items(), key=lambda entry: entry[1][2]):
            tensors[name] = info = self._tensor(name, shape, number, first + offset)
            if offset % alignment or info.start < end:
                raise ValueError(f"{name} is not aligned, or overlaps the tensor before it")
            if (end := info.start + info.size) > self._size:
                raise ValueError(f"{name} ends at byte {end:,}, and the file has {self._size:,}")
        return Header(metadata, tensors)

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, start: int) -> TensorInfo:
        if number not in GGML_QUANT_SIZES:
            return TensorInfo(self._path, f"type {number}", shape, start, 0)
        kind = GGMLQuantizationType(number)
        weights, size = GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % weights:
            raise ValueError(f"{name} has shape {list(shape)}, which is not whole blocks of {kind.name}")
        return TensorInfo(self._path, kind.name, shape, start, math.prod(shape) // weights * size)

    def _value(self, key: str) -> Any:
        kind = self._integer(4)
        if kind == GGUFValueType.STRING:
            return self._take(self._integer(8)).decode(errors="replace")
        if is_list := kind == GGUFValueType.ARRAY:
            kind = self._integer(4)
        if kind == GGUFValueType.STRING:
            return self._strings()
        if kind not in _NUMBERS:
            raise ValueError(f"{key} has values of type {kind}, which are not numbers or strings")
        dtype = _NUMBERS[GGUFValueType(kind)]
        values = np.frombuffer(self._take((self._integer(8) if is_list else 1) * dtype.itemsize), dtype)
        # The shortest digits that give a float32 are those that the model's config had, such as 1e-05.
        return values if is_list else float(str(values[0])) if dtype.kind == "f" else values.item()

    def _strings(self) -> Strings:
        count = self._count("more strings", self._strings_left)
        self._strings_left -= count
        start = end = self._at
        for _ in range(count):
            if (end := end + 8) > len(self._data):
                break
            end += _LENGTH.unpack_from(self._data, end - 8)[0]
        self._skip(end - start)
        return Strings(self._path, start, count)

    def _new_name(self, seen: dict[str, Any]) -> str:
        name = self._take(self._count("bytes in a name", _LONGEST_NAME)).decode(errors="replace")
        if name in seen or not name.isprintable():
            raise ValueError(f"the name {name!r} comes twice, or is not text")
        return name

    def _count(self, what: str, most: int, width: int = 8) -> int:
        if (count := self._integer(width)) > most:
            raise ValueError(f"it claims {count:,} {what}, and at most {most:,} are read")
        return count

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self._at - size : self._at]

    def _skip(self, size: int) -> None:
        self._at += size
        if self._at > len(self._data):
            raise ValueError(f"its header runs past the end of the file, or past {_MOST_BYTES >> 20} MiB")
