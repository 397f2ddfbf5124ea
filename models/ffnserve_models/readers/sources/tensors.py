"""The tensors in a checkpoint's files."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ...blocks.matrices import Matrix
from .files import CheckpointError, Files

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class _Pickled:
    """A file of torch.save, read as a safetensors file is."""

    def __init__(self, files: Files, name: str) -> None:
        path = files.get(name)
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        except Exception as error:  # Unpickling fails in many ways.
            raise CheckpointError(
                f"{name} of {files.label} is damaged, or holds more than tensors and is not safe to load"
            ) from error
        self.keys = tensors.keys
        self.get_tensor = self.get_slice = tensors.__getitem__


class Tensors:
    """A checkpoint's weights by name. A safetensors file stays mapped only while one tensor is copied out of it."""

    def __init__(self, files: Files, candidates: tuple[str, ...] = WEIGHT_FILES) -> None:
        self._files = files
        self.used: set[str] = set()
        self._unpickled = lru_cache(maxsize=2)(partial(_Pickled, files))  # A layer may span two shards.
        for name in candidates:
            if not name.endswith(".index.json") and files.has(name):
                with self._open(name) as file:
                    self.locations: dict[str, str] = dict.fromkeys(file.keys(), name)
                return
            if files.has(index := name.removesuffix(".index.json") + ".index.json"):
                self.locations = files.read_json(index).get("weight_map", {})
                return
        raise CheckpointError(f"could not get {' or '.join(candidates)}, whole or in shards, from {files.label}")

    @classmethod
    def of_transformers(cls, files: Files, config: Mapping[str, Any]) -> "Tensors":
        """The config may name the file of weights, or their index."""
        name = config.get("transformers_weights")
        if name is None:
            return cls(files)
        if not str(name).endswith((".safetensors", ".safetensors.index.json")):
            raise CheckpointError(f"transformers_weights of {files.label} is {name!r}; it must name safetensors")
        return cls(files, (name,))

    @property
    def label(self) -> str:
        return self._files.label

    def __contains__(self, name: str) -> bool:
        return name in self.locations

    def __getitem__(self, name: str) -> torch.Tensor:
        """The tensor, widened to float32."""
        return self.widened(name, self.as_stored(name))

    def as_stored(self, name: str, index: int | None = None) -> torch.Tensor:
        """A copy of the tensor in its own type, or of one entry along its first axis. The rest is not read."""
        if name not in self:
            raise CheckpointError(f"{self.label} has no tensor {name}")
        self.used.add(name)
        with self._open(self.locations[name]) as file:
            try:
                tensor: torch.Tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
            except IndexError:
                raise CheckpointError(f"{name} of {self.label} has no entry {index}") from None
            return tensor.clone()

    def matrix(self, name: str, index: int | None = None) -> Matrix:
        """A matrix that is one tensor, or one entry of it."""
        return self.widened(name, self.as_stored(name, index))

    def in_pieces(self, name: str) -> Iterator[torch.Tensor]:
        """Stacked experts come one at a time, so that memory holds no more than one. Any other tensor comes whole."""
        with self._open(self.locations[name]) as file:
            stored = file.get_slice(name)
            shape = stored.shape if isinstance(stored, torch.Tensor) else stored.get_shape()
        for index in range(shape[0]) if len(shape) > 2 else [None]:
            yield self.as_stored(name, index)

    def widened(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise CheckpointError(
                f"{name} of {self.label} is stored as {tensor.dtype}, which its quantization_config does not explain"
            )
        return tensor.float()

    def refuse_unused(self, names: Iterable[str]) -> None:
        """A tensor that is passed over may be one that changes the answer."""
        if unused := sorted(set(names) - self.used):
            raise CheckpointError(
                f"{self.label} has the tensor {unused[0]}{f' and {len(unused) - 1} more' if unused[1:] else ''}, "
                "which its config does not call for or ffnserve does not understand; "
                "if you can run the module yourself, export that with ffnserve_export.export"
            )

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: self._files.digest(name) for name in sorted(set(self.locations.values()))}

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        if name.endswith(".bin"):
            yield self._unpickled(name)
            return
        if name.endswith(".npz"):
            try:
                with np.load(self._files.get(name), allow_pickle=False) as arrays:
                    yield SimpleNamespace(keys=arrays.keys, get_tensor=lambda key: torch.from_numpy(arrays[key]))
            except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
                raise CheckpointError(f"{name} of {self.label} is damaged, or holds more than numbers") from error
            return
        try:
            with safe_open(self._files.get(name), "pt") as file:
                yield file
        except SafetensorError as error:
            raise CheckpointError(f"{name} of {self._files.label} is damaged or incomplete: {error}") from error
