"""How a module is filled with a checkpoint's matrices, which may be quantised."""

from collections.abc import Mapping

import ml_dtypes
import torch
from torch import Tensor, nn

from ffnserve_ir.matrix import Array, StoredMatrix

Matrix = Tensor | StoredMatrix


def as_array(tensor: Tensor) -> Array:
    """The same memory, even in bfloat16."""
    tensor = tensor.detach()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def widened(matrix: Matrix) -> Tensor:
    return torch.from_numpy(matrix.values()) if isinstance(matrix, StoredMatrix) else matrix.contiguous()


def load_state(module: nn.Module, state: Mapping[str, Matrix]) -> None:
    """A linear layer computes with a quantised weight in float32, and keeps the original for `quantised_form`."""
    module.load_state_dict({name: widened(matrix) for name, matrix in state.items()}, assign=True)
    for name, matrix in state.items():
        if isinstance(matrix, StoredMatrix) and matrix.format.group:
            vars(module.get_submodule(name.removesuffix(".weight")))["quantised"] = matrix


def quantised_form(linear: nn.Module) -> StoredMatrix | None:
    found = vars(linear).get("quantised")
    return found if isinstance(found, StoredMatrix) else None
