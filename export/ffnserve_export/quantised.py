"""Lays out a quantised checkpoint's matrix as a model folder stores it, with no weight changed."""

import torch
from torch import Tensor, nn

from ffnserve_ir.weight_formats import QUANTISED, QUANTISED_GROUPS
from ffnserve_models.blocks.matrices import Quantised, quantised_form

from .rounding.codes import packed


def quantised_tensors(linear: nn.Module) -> dict[str, Tensor] | None:
    """What is stored in place of the layer's weight, or None if the weight has to be stored in floats."""
    matrix = quantised_form(linear)
    if matrix is None or (group := _group_for(matrix)) is None:
        return None
    outputs, inputs = matrix.shape
    theirs = torch.arange(0, inputs, group) // matrix.group
    codes = nn.functional.pad(matrix.codes, (0, -inputs % group)).reshape(outputs, -1, group)
    tensors = {
        matrix.kind: packed(codes, QUANTISED[matrix.kind].bits),
        "scales": matrix.scales[:, theirs],
        "shape": torch.tensor(matrix.shape),
    }
    if matrix.zeros is not None:
        tensors["zeros"] = matrix.zeros[:, theirs]
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _group_for(matrix: Quantised) -> int | None:
    """Each of our groups must lie within one of the checkpoint's. The best size takes the fewest bits for a row."""
    inputs, bits = matrix.shape[1], QUANTISED[matrix.kind].bits
    fitting = [size for size in QUANTISED_GROUPS if matrix.group >= inputs or matrix.group % size == 0]
    scale_bits = 8 * matrix.scales.element_size()
    return min(fitting, key=lambda size: -(-inputs // size) * (size * bits + scale_bits), default=None)
