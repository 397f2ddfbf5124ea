"""Which files make up an input, in what order, and what their folders' names say of their rows."""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ..suffixes import KNOWN, Format, format_of

# In these tables, a log says which of the files hold live rows. The others hold rows that were deleted or replaced.
_LOGS = {
    "_delta_log": ("Delta", "DeltaTable(PATH).to_pyarrow_table() of the package deltalake, or with Spark"),
    "metadata/*.metadata.json": ("Iceberg", "pyiceberg or Spark"),
    ".hoodie/hoodie.properties": ("Hudi", "Spark"),
}
_STREAM_LOG = "_spark_metadata"
_NO_ROWS = re.compile(r"(README|LICEN[CS]E).*|.*\.(md|crc)|dataset_infos?\.json|state\.json|cache-\w+\.arrow")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Keys = dict[str, str | int | None]


class Part(NamedTuple):
    path: Path
    label: str  # Messages call it this. It is empty if the input is one file.
    keys: Keys  # These come from folders named KEY=VALUE. Every part has all of them.


@contextmanager
def rereadable(source: Path) -> Iterator[Path]:
    """An input is opened several times, and a pipe would give each reading only what the last had left."""
    if source.is_file() or source.is_dir():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        with source.open("rb") as pipe, Path(folder, source.name).open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield Path(folder, source.name)


def list_parts(source: Path) -> tuple[Format, list[Part]]:
    if not source.is_dir():
        if (found := format_of(source)) is None:
            raise ValueError(f"cannot tell its format; its name must end in {KNOWN}")
        return found, [Part(source, "", {})]
    _refuse_if_logged(source.resolve())
    found, names = _one_format(sorted(_data_files(source), key=_natural_order))
    _refuse_uncommitted(source, names)
    return found, [Part(source / name, str(name), keys) for name, keys in zip(names, _keys(names), strict=True)]


def is_plain_integer(text: str) -> bool:
    """Whether the number would be written the same way again, which 007 would not."""
    return _WHOLE_NUMBER.fullmatch(text) is not None


def _refuse_if_logged(folder: Path) -> None:
    above = folder
    while "=" in above.name:  # One partition of such a table has dead rows too.
        above = above.parent
    for table in (above, above.parent) if above.name == "data" else (above,):
        _refuse_table(table)


def _refuse_table(folder: Path) -> None:
    for pattern, (kind, reader) in _LOGS.items():
        if any(folder.glob(pattern)):
            raise ValueError(
                f"{folder.name} is a table of {kind}, whose files also hold deleted rows; "
                f"read its live rows with {reader}, and save those as Parquet"
            )


def _refuse_uncommitted(folder: Path, names: list[Path]) -> None:
    """A Spark stream lists the files that it has committed. Any other is from a task that was run again."""
    if (folder / _STREAM_LOG).is_dir():
        logs = (path.read_bytes() for path in (folder / _STREAM_LOG).glob("[!.]*"))
        committed = {name for log in logs for name in re.findall(rb'/([^/"]+)"', log)}
        if strays := [name for name in names if os.fsencode(name.name) not in committed]:
            raise ValueError(f"Spark's stream did not commit {strays[0]}, so its rows may be repeats; move it away")


def _data_files(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        _refuse_table(Path(folder))
        folders[:] = [name for name in folders if "=" in name or not name.startswith((".", "_"))]
        for name in files:
            if not name.startswith((".", "_")) and not _NO_ROWS.fullmatch(name):
                yield Path(folder, name).relative_to(root)


def _natural_order(name: Path) -> list[list[str | int]]:
    """Dask's part.2 comes before its part.10."""
    pieces = (re.split("([0-9]+)", part) for part in name.parts)
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(part)] for part in pieces]


def _one_format(names: list[Path]) -> tuple[Format, list[Path]]:
    formats = {name: format_of(name) for name in names}
    if Format.PARQUET in formats.values():  # Hive gives its parts no suffix.
        formats |= {name: Format.PARQUET for name in names if not name.suffix}
    tables = {name: found for name, found in formats.items() if found and found.is_table}
    tables = {name: found for name, found in tables.items() if name.suffix.lower() != ".txt"} or tables
    examples = {found: name for name, found in tables.items()}
    if not examples:
        raise ValueError("the folder has no file of Parquet, Arrow, JSON or delimited text")
    if len(examples) > 1:
        mixed = " and ".join(map(str, examples.values()))
        raise ValueError(f"the folder has files of several formats, such as {mixed}; name one, or keep them apart")
    if others := [name for name in names if name not in tables]:
        warnings.warn(f"{len(others)} of the folder's files are left out, such as {others[0]}", stacklevel=1)
    return next(iter(examples)), list(tables)


def _keys(names: list[Path]) -> list[Keys]:
    """A key is a number only if all its values are plain integers."""
    folders = ((folder.partition("=") for folder in name.parts[:-1]) for name in names)
    texts = [{unquote(key): unquote(value) for key, equals, value in each if equals} for each in folders]
    parts: list[Keys] = [{} for _ in names]
    for key in dict.fromkeys(key for found in texts for key in found):
        values = [found.get(key, _NULL_KEY) for found in texts]
        is_number = all(value == _NULL_KEY or is_plain_integer(value) for value in values)
        for keys, value in zip(parts, values, strict=True):
            keys[key] = None if value == _NULL_KEY else int(value) if is_number else value
    return parts
