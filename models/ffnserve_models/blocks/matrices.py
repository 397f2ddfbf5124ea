"""A matrix as a checkpoint holds it, in floats or quantised, and how a module is filled with such matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

Kind = Literal["fp8", "mxfp4", "int8", "int4"]

_FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# What each code stands for. An integer's code has been raised by half its range.
_VALUES = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "mxfp4": torch.tensor([sign * size for sign in (1.0, -1.0) for size in _FP4_SIZES]),
    "int8": torch.arange(-128.0, 128),
    "int4": torch.arange(-8.0, 8),
}


@dataclass(frozen=True)
class Quantised:
    """A weight is (its code's value - its zero's value) * its scale. `group` neighbours in a row share the last two."""

    kind: Kind
    codes: Tensor  # [outputs, inputs], a byte each
    scales: Tensor  # [outputs, groups]. In a float type they are themselves, and a byte b stands for 2 ** (b - 127).
    zeros: Tensor | None  # [outputs, groups], as codes
    group: int

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: slice) -> "Quantised":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def widened(self) -> Tensor:
        values, groups = _VALUES[self.kind], torch.arange(self.shape[1]) // self.group
        weight = values[self.codes.int()]
        if self.zeros is not None:
            weight -= values[self.zeros.int()][:, groups]
        scales = (self.scales.double() - 127).exp2() if self.scales.dtype == torch.uint8 else self.scales
        return weight.mul_(scales.float()[:, groups])


Matrix = Tensor | Quantised


def widened(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Quantised) else matrix.contiguous()


def load_state(module: nn.Module, state: Mapping[str, Matrix]) -> None:
    """A linear layer computes with a quantised weight in float32, and keeps the original for `quantised_form`."""
    module.load_state_dict({name: widened(matrix) for name, matrix in state.items()}, assign=True)
    for name, matrix in state.items():
        if isinstance(matrix, Quantised):
            vars(module.get_submodule(name.removesuffix(".weight")))["quantised"] = matrix


def quantised_form(linear: nn.Module) -> Quantised | None:
    found = vars(linear).get("quantised")
    return found if isinstance(found, Quantised) else None
