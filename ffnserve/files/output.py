"""An output appears whole, or not at all."""

import glob
import os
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
        with os.fdopen(_create_like(path, partial), "wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    remove_abandoned(path)


def _create_like(output: Path, path: Path) -> int:
    """Creates a file for an output's data, which nobody can read who is barred by the umask or from that output."""
    old = output.stat() if output.exists() else None
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, old.st_mode & 0o666 if old else 0o666)
    if old:
        allowed = old.st_mode
        try:
            os.fchown(descriptor, -1, old.st_gid)
        except OSError:  # Its group's rights would go to another group.
            allowed &= ~0o070
        if (mode := os.fstat(descriptor).st_mode & 0o777) & ~allowed:
            os.fchmod(descriptor, mode & allowed)
    return descriptor


def remove_abandoned(path: Path) -> None:
    """A job that is killed leaves its partial file."""
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            abandoned.unlink()
