"""The tensors in a checkpoint's files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .files import CheckpointError, Files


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

    def __init__(self, files: Files, candidates: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")) -> None:
        self._files = files
        self._unpickled = lru_cache(maxsize=2)(partial(_Pickled, files))  # A layer may span two shards.
        for name in candidates:
            if files.has(name):
                with self._open(name) as file:
                    self.locations: dict[str, str] = dict.fromkeys(file.keys(), name)
                return
            if files.has(f"{name}.index.json"):
                self.locations = files.read_json(f"{name}.index.json").get("weight_map", {})
                return
        raise CheckpointError(f"could not get {' or '.join(candidates)}, whole or in shards, from {files.label}")

    def __contains__(self, name: str) -> bool:
        return name in self.locations

    def __getitem__(self, name: str) -> torch.Tensor:
        """The tensor, widened to float32."""
        return self.part(name, None)

    def part(self, name: str, index: int | None) -> torch.Tensor:
        """One entry along the tensor's first axis, or all of it, in float32. The rest is not read."""
        if name not in self:
            raise CheckpointError(f"{self._files.label} has no tensor {name}")
        with self._open(self.locations[name]) as file:
            try:
                tensor: torch.Tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
            except IndexError:
                raise CheckpointError(f"{name} of {self._files.label} has no entry {index}") from None
            if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
                raise CheckpointError(f"{name} is stored as {tensor.dtype}; quantised checkpoints are not supported")
            return tensor.to(torch.float32, copy=True)

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: self._files.digest(name) for name in sorted(set(self.locations.values()))}

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        if name.endswith(".bin"):
            yield self._unpickled(name)
            return
        try:
            with safe_open(self._files.get(name), "pt") as file:
                yield file
        except SafetensorError as error:
            raise CheckpointError(f"{name} of {self._files.label} is damaged or incomplete: {error}") from error


def filled(module: torch.nn.Module, state: dict[str, torch.Tensor], label: str) -> torch.nn.Module:
    try:
        module.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise CheckpointError(f"the tensors of {label} do not fit together: {error}") from error
    return module.eval()
