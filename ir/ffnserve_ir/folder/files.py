"""Reads a model's files. Each is named by its content, and what is used is the very copy that was checked.

Nothing stays mapped or open, so whatever happens to the folder later cannot reach what has been read.
"""

import hashlib
import io
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ..errors import LoadError
from ..matrix import Array
from .tensor_file import view_tensors

_NAME_DIGITS = 32
FILE_PATTERN = r"^[0-9a-f]{32}\.(onnx|safetensors|npy|json)$"
File = Annotated[str, Field(pattern=FILE_PATTERN)]


class ChangedFileError(LoadError):
    def __init__(self, name: str) -> None:
        super().__init__(f"its file {name} is missing or damaged; copy or export the model again")


def content_name(path: Path) -> str:
    """The name that this file has in a model folder."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_NAME_DIGITS] + path.suffix


def name_for(content: bytes, suffix: str) -> str:
    return hashlib.sha256(content).hexdigest()[:_NAME_DIGITS] + suffix


def read_checked(folder: Path, name: str) -> bytes:
    path = folder / name
    try:
        content = path.read_bytes() if path.is_file() else None
    except FileNotFoundError:
        content = None
    if content is None or name_for(content, path.suffix) != name:
        raise ChangedFileError(name)
    return content


def read_tensors(folder: Path, name: str | None) -> dict[str, Array]:
    return view_tensors(np.frombuffer(read_checked(folder, name), np.uint8)) if name else {}


def read_array(folder: Path, name: str) -> Array:
    array: Array = np.load(io.BytesIO(read_checked(folder, name)))
    return array
