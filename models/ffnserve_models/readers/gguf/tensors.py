"""The tensors of a GGUF model, over all of its files. Each is read when it is asked for, an expert at a time."""

from collections.abc import Iterator
from functools import cached_property

import gguf
import numpy as np
import torch

from ffnserve_ir.matrix import Array

from ...blocks.matrices import Matrix
from ..sources.files import CheckpointError
from ..sources.tensors import Tensors
from .files import GgufFiles
from .header import TensorInfo, read_header
from .unpacking import UNPACKERS

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufTensors(Tensors):
    def __init__(self, files: GgufFiles) -> None:
        self._files, self._parts, self.used, self.locations = files, files.parts, set(), {}
        self.infos: dict[str, TensorInfo] = {}
        for number, part in enumerate(files.parts):
            metadata, infos = read_header(files.get(part))
            place = metadata.get("split.no", 0), metadata.get("split.count", 1)
            if not np.array_equal(place, (number, len(files.parts))) and place != (0, 0):
                raise CheckpointError(
                    f"{part} has split.no {place[0]} and split.count {place[1]}, which its name does not say; "
                    "keep the names that llama-gguf-split gave, such as NAME-00001-of-00003.gguf"
                )
            if not number:
                self.metadata, self.first_path = metadata, files.get(part)
            for name in infos.keys() & self.infos.keys():
                raise CheckpointError(f"{name} is in both {self.locations[name]} and {part}")
            self.infos |= infos
            self.locations |= dict.fromkeys(infos, part)
        if not np.array_equal(count := self.metadata.get("split.tensors.count", len(self.infos)), len(self.infos)):
            raise CheckpointError(f"{self.label} should have {count} tensors, and its files have {len(self.infos)}")

    def check_type(self, name: str) -> None:
        if (kind := self.infos[name].type) not in (*FLOATS, *UNPACKERS):
            raise CheckpointError(
                f"{name} of {self.label} is stored as {kind}; supported are {', '.join([*UNPACKERS, *FLOATS])}. "
                "Take a variant such as Q4_K_M or, for a smaller one, Q3_K_M or Q2_K"
            )

    def as_bytes(self, name: str, index: int | None = None) -> Array:
        """[..., bytes in a row], of the tensor or of one entry along its first axis"""
        if name not in self:
            raise CheckpointError(f"{self.label} has no tensor {name}")
        path, _, shape, start, size = self.infos[name]
        if not size:
            self.check_type(name)
        if index is not None:
            if len(shape) < 2 or index >= shape[0]:
                raise CheckpointError(f"{name} of {self.label} has no entry {index}")
            size //= shape[0]
            shape, start = shape[1:], start + index * size
        self.used.add(name)
        return np.fromfile(path, np.uint8, size, offset=start).reshape(*shape[:-1], -1)

    def as_stored(self, name: str, index: int | None = None) -> torch.Tensor:
        """Floats keep their type, and anything else is dequantised."""
        data, kind = self.as_bytes(name, index), self.infos[name].type
        if kind in FLOATS:
            return torch.from_numpy(data).view(FLOATS[kind])
        return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))

    def matrix(self, name: str, index: int | None = None) -> Matrix:
        """A matrix of one row is stored as a vector."""
        self.check_type(name)
        kind, shape = self.infos[name].type, self.infos[name].shape
        if len(shape) - (index is not None) > 2:
            raise CheckpointError(f"{name} of {self.label} has shape {list(shape)}, which is not that of a matrix")
        if kind in FLOATS:
            return self.as_stored(name, index).float().reshape(-1, shape[-1])
        rows, (_, size) = (
            np.atleast_2d(self.as_bytes(name, index)),
            gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]],
        )
        return UNPACKERS[kind](rows.reshape(len(rows), -1, size))

    def in_pieces(self, name: str) -> Iterator[torch.Tensor]:
        shape = self.infos[name].shape
        return (self.as_stored(name, index) for index in (range(shape[0]) if len(shape) > 2 else [None]))

    @cached_property
    def digests(self) -> dict[str, str]:
        """By the number of the part, so that renaming a file changes no fingerprint."""
        return {f"{number + 1:05}.gguf": self._files.digest(part) for number, part in enumerate(self._parts)}
