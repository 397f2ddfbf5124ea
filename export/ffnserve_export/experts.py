"""Writes one expert to a file of its own, and reads it back."""

from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ffnserve_models import FeedForward, MixtureOfExperts
from ffnserve_server.format.files import read_tensors
from ffnserve_server.format.matrix import Array, StoredMatrix
from ffnserve_server.format.weight_formats import FORMATS, FP32, WeightFormat

from .folder import Folder
from .precision import IntegerLinear
from .storing import TORCH_TYPES


class ExpertWriter:
    def __init__(self, folder: Folder, precision: WeightFormat) -> None:
        self._folder, self._precision = folder, precision
        # At fp32, these are the formats that have held every matrix so far with no loss, narrowest first.
        self._lossless = [FORMATS["bf16"], FORMATS["fp16"], FP32]

    @property
    def storage(self) -> WeightFormat:
        return self._lossless[0] if self._precision is FP32 else self._precision

    def write(self, expert: FeedForward) -> str:
        tensors: dict[str, Tensor] = {}
        for name, linear in expert.named_children():
            assert isinstance(linear, nn.Linear)
            if self._precision.is_integer:
                stored = IntegerLinear(linear, self._precision, None).state_dict()
            else:
                stored = linear.state_dict() | {"weight": self._narrowed(linear.weight)}
            tensors |= {f"{name}.{kind}": tensor.detach().contiguous().clone() for kind, tensor in stored.items()}
        return self._folder.add(".safetensors", lambda path: safetensors.torch.save_file(tensors, path))

    def read(self, name: str, mixture: MixtureOfExperts, d_ff: int) -> FeedForward:
        """The expert as it is stored, in float32. At a 16-bit precision it rounds as a card's arithmetic does."""
        tensors = read_tensors(self._folder.path, name)
        expert = mixture._expert_with(_widened(tensors, mixture.d_model, d_ff))
        if self._precision.is_half:
            dtype = TORCH_TYPES[self._precision.name]
            for linear in expert.children():
                linear.register_forward_pre_hook(lambda _, given: given[0].to(dtype).float())
                linear.register_forward_hook(lambda _, __, y: y.to(dtype).float())
        return expert

    def _narrowed(self, weight: Tensor) -> Tensor:
        if self._precision is FP32:
            self._lossless = [row for row in self._lossless if row is FP32 or _holds(row, weight)]
        return weight.to(TORCH_TYPES[self.storage.name])


def _holds(weight_format: WeightFormat, weight: Tensor) -> bool:
    return weight.to(TORCH_TYPES[weight_format.name]).float().equal(weight)


def _widened(tensors: Mapping[str, Array], d_model: int, d_ff: int) -> dict[str, Tensor]:
    state = {}
    for key, tensor in tensors.items():
        name, _, kind = key.partition(".")
        if kind == "weight":
            shape = (d_model, d_ff) if name == "down_proj" else (d_ff, d_model)
            state[key] = torch.from_numpy(StoredMatrix.named(name, tensors, *shape).values())
        elif kind == "bias":
            state[key] = torch.from_numpy(tensor.astype(np.float32))
    return state
