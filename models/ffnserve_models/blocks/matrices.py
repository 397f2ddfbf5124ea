"""How a module is filled with a checkpoint's matrices, which may be quantised or adapted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from ffnserve_ir.matrix import Array, StoredMatrix


@dataclass(frozen=True)
class LowRankMatrix:
    """`merged` is scale * W + b a, where W is the base model's matrix and `scale` has a factor for each output."""

    merged: Tensor
    a: Tensor
    b: Tensor
    scale: Tensor | None = None

    def __len__(self) -> int:
        return len(self.merged)

    def __getitem__(self, rows: slice) -> "LowRankMatrix":
        return LowRankMatrix(self.merged[rows], self.a, self.b[rows], None if self.scale is None else self.scale[rows])

    @property
    def shape(self) -> torch.Size:
        return self.merged.shape


Matrix = Tensor | StoredMatrix | LowRankMatrix


def as_array(tensor: Tensor) -> Array:
    """The same memory, even in bfloat16."""
    tensor = tensor.detach()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def widened(matrix: Matrix) -> Tensor:
    if isinstance(matrix, StoredMatrix):
        return torch.from_numpy(matrix.values())
    return (matrix.merged if isinstance(matrix, LowRankMatrix) else matrix).contiguous()


def scaled(matrix: Matrix, factor: float) -> Matrix:
    """Codes are kept if their scales are floats, which then become float32."""
    if not isinstance(matrix, StoredMatrix) or not matrix.blocks or matrix.blocks["scales"].dtype == np.uint8:
        return widened(matrix) * factor
    floats = {
        key: matrix.blocks[key].astype(np.float32) * factor for key in matrix.blocks.keys() & {"scales", "offsets"}
    }
    form = matrix.format._replace(scale_type=np.dtype(np.float32))
    return replace(matrix, format=form, blocks={**matrix.blocks, **floats})


def load_state(module: nn.Module, state: Mapping[str, Matrix]) -> None:
    """A linear layer computes with one float32 weight, and keeps the original for `quantised_form` or `low_rank_of`."""
    module.load_state_dict({name: widened(matrix) for name, matrix in state.items()}, assign=True)
    for name, matrix in state.items():
        if isinstance(matrix, LowRankMatrix) or (isinstance(matrix, StoredMatrix) and matrix.format.is_quantised):
            vars(module.get_submodule(name.removesuffix(".weight")))["original"] = matrix


def quantised_form(linear: nn.Module) -> StoredMatrix | None:
    found = vars(linear).get("original")
    return found if isinstance(found, StoredMatrix) else None


def low_rank_of(linear: nn.Module) -> LowRankMatrix | None:
    found = vars(linear).get("original")
    return found if isinstance(found, LowRankMatrix) else None


def take_weight(linear: nn.Linear, source: nn.Linear) -> None:
    linear.weight, vars(linear)["original"] = source.weight, vars(source).get("original")
