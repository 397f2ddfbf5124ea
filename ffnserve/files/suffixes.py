"""What a file's name says of its format and its compression."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa


class Format(Enum):
    NPY = (".npy",)
    NPZ = (".npz",)
    SAFETENSORS = (".safetensors",)
    TORCH = (".pt", ".pth")
    JSON = (".jsonl", ".json", ".ndjson")
    DELIMITED = (".csv", ".tsv", ".txt", ".tab", ".vec")
    PARQUET = (".parquet", ".pq", ".parq")
    ARROW = (".arrow", ".feather")

    @property
    def is_table(self) -> bool:
        return self in (Format.JSON, Format.DELIMITED, Format.PARQUET, Format.ARROW)


def _gzip(file: BinaryIO, mode: str) -> Any:
    return gzip.GzipFile("", mode, 6, file, mtime=0)  # The header must not take the name of the partial file.


def _zstd(file: BinaryIO, mode: str) -> Any:
    return (pa.input_stream if mode == "rb" else pa.output_stream)(file, compression="zstd")


_CODECS: dict[str, Callable[[BinaryIO, Any], Any]] = {
    ".gz": _gzip,
    ".gzip": _gzip,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": _zstd,
}
KNOWN = ".npy, .npz, .safetensors, .pt, .jsonl, .json, .csv, .tsv, .txt, .vec, .parquet or .arrow"


def inner_suffix(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def format_of(path: Path) -> Format | None:
    found = next((each for each in Format if inner_suffix(path) in each.value), None)
    # In pandas' habit of naming a file x.parquet.gzip, the compression is Parquet's own.
    can_be_compressed = found in (Format.JSON, Format.DELIMITED, Format.PARQUET)
    return found if can_be_compressed or path.suffix.lower() not in _CODECS else None


def writes_table(out: Path) -> bool:
    return format_of(out) in (Format.JSON, Format.PARQUET)


def through_codec(file: BinaryIO, path: Path, mode: str) -> BinaryIO:
    codec = _CODECS.get(path.suffix.lower())
    return codec(file, mode) if codec else file


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line endings are left as they are, since one may be inside a quoted cell."""
    with path.open("rb") as file:
        try:
            with io.TextIOWrapper(through_codec(file, path, "rb"), "utf-8-sig", newline="") as text:
                yield text
        except UnicodeError:
            advice = "save it as UTF-8 or, if it is compressed, end its name in .gz, .bz2, .xz or .zst"
            raise ValueError(f"it is not UTF-8 text; {advice}") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"it cannot be read to its end: {error}") from None
