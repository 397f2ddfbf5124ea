"""An output appears whole, or not at all."""

import glob
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def prepare_folder(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name the file to write")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[BinaryIO]:
    prepare_folder(path)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    remove_abandoned(path)


def remove_abandoned(path: Path) -> None:
    """A job that is killed leaves its partial file."""
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            abandoned.unlink()
