"""Which files make up an input, in what order, and what their folders' names say of their rows."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from ..suffixes import KNOWN, Format, format_of

# In these tables, a log says which of the files hold live rows. The others hold rows that were deleted or replaced.
_LOGS = {
    "_delta_log": ("Delta", "DeltaTable(PATH).to_pyarrow_table() of the package deltalake, or with Spark"),
    "metadata/*.metadata.json": ("Iceberg", "pyiceberg or Spark"),
    ".hoodie/hoodie.properties": ("Hudi", "Spark"),
}
_STREAM_LOG = "_spark_metadata"
# Only files and folders that are known to have no rows of their own are left out.
_NO_ROWS = re.compile(
    r"(README|LICEN[CS]E|NOTICE)(\.txt|\.rst)?|.*\.(md|crc|py|ya?ml|png|jpe?g|pdf|lock)|dataset_infos?\.json"
    r"|_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|_temporary|_spark_metadata|.*_\$folder\$"
    r"|\.git(attributes|ignore|keep)?|\.cache|\.ipynb_checkpoints|\.DS_Store|\._.*|__MACOSX|Thumbs\.db|desktop\.ini"
)
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # It would be written the same way again, which 007 would not.

Keys = dict[str, str | int | None]


class Part(NamedTuple):
    path: Path
    format: Format
    label: str  # Messages call it this. It is empty if the input is one file.
    keys: Keys  # These come from folders named KEY=VALUE. Every part has all of them.
    stamp: tuple[int, ...]  # Any change to the file changes this. Its size and its time come first.

    def row_name(self, name: str) -> str:
        return f"{name} of {self.label}" if self.label else name

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            raise ValueError(error if self.label in str(error) else f"{self.label}: {error}") from None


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


def list_parts(source: Path) -> list[Part]:
    """There is at least one, and all have one format."""
    if not source.is_dir():
        if (found := format_of(source)) is None:
            raise ValueError(f"cannot tell its format; its name must end in {KNOWN}")
        return [Part(source, found, "", {}, _stamp(source))]
    table = source.resolve()
    while "=" in table.name:  # One partition of a table with a log has dead rows too.
        table = table.parent
    _refuse_if_logged(table.parent if table.name == "data" else table)
    names = sorted((path.relative_to(source) for path in _data_files(source)), key=_natural_order)
    found = _one_format(names)
    if (source / _STREAM_LOG).is_dir():  # It lists the committed files. Any other is from a task that was run again.
        logs = (path.read_bytes() for path in (source / _STREAM_LOG).glob("[!.]*"))
        committed = {name for log in logs for name in re.findall(rb'/([^/"]+)"', log)}
        if strays := [name for name in names if os.fsencode(name.name) not in committed]:
            raise ValueError(f"Spark's stream did not commit {strays[0]}, so its rows may be repeats; move it away")
    named = zip(names, _keys(names), strict=True)
    return [Part(source / name, found, str(name), keys, _stamp(source / name)) for name, keys in named]


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _refuse_if_logged(folder: Path) -> None:
    for pattern, (kind, reader) in _LOGS.items():
        if any(folder.glob(pattern)):
            raise ValueError(
                f"{folder.name} is a table of {kind}, whose files also hold deleted rows; "
                f"read its live rows with {reader}, and save those as Parquet"
            )


def _data_files(folder: Path) -> Iterator[Path]:
    """What Hugging Face's datasets saves is read by its own lists, since older shards may be left beside them."""
    _refuse_if_logged(folder)
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if len(splits) != 1:
                raise ValueError(
                    f"it is a DatasetDict of {', '.join(splits)}; name one split, as in {folder / splits[0]}"
                )
            paths = [folder / Path(splits[0]).name]
        elif (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
            paths = [folder / Path(shard["filename"]).name for shard in shards]
        else:
            paths = [path for path in folder.iterdir() if not _NO_ROWS.fullmatch(path.name)]
    except (LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(f"the list of splits or shards that datasets saved in {folder} is damaged") from None
    for path in paths:
        yield from _data_files(path) if path.is_dir() else [path]


def _natural_order(name: Path) -> list[list[str | int]]:
    """Dask's part.2 comes before its part.10."""
    pieces = (re.split("([0-9]+)", part) for part in name.parts)
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(part)] for part in pieces]


def _one_format(names: list[Path]) -> Format:
    examples = {format_of(name) if name.suffix else Format.PARQUET: name for name in names}  # Hive gives no suffix.
    hidden = [name for name in names if any(part[0] in "._" and "=" not in part for part in name.parts)]
    if strays := [name for found, name in examples.items() if not (found and found.is_table)] + hidden:
        raise ValueError(
            f"{strays[0]} may hold rows, but is hidden or is not named as a table; rename it, or move it away"
        )
    if len(examples) > 1:
        mixed = " and ".join(map(str, examples.values()))
        raise ValueError(f"the folder has files of several formats, such as {mixed}; name one, or keep them apart")
    if (found := next(iter(examples), None)) is None:
        raise ValueError("the folder has no file of Parquet, Arrow, JSON or delimited text")
    return found


def _keys(names: list[Path]) -> list[Keys]:
    """A key is a number only if all its values are plain integers."""
    folders = ((folder.partition("=") for folder in name.parts[:-1]) for name in names)
    texts = [{unquote(key): unquote(value) for key, equals, value in each if equals} for each in folders]
    parts: list[Keys] = [{} for _ in names]
    for key in dict.fromkeys(key for found in texts for key in found):
        values = [found.get(key, _NULL_KEY) for found in texts]
        is_number = all(value == _NULL_KEY or PLAIN_INTEGER.fullmatch(value) for value in values)
        for keys, value in zip(parts, values, strict=True):
            keys[key] = None if value == _NULL_KEY else int(value) if is_number else value
    return parts
