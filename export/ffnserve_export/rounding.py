"""Rounds a matrix to an integer format."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ffnserve_server.format.weight_formats import WeightFormat


class Rounded(NamedTuple):
    codes: Tensor  # [outputs, groups, group] in uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # [outputs, groups] in uint8, if the format has no fixed zero


def rounded(weight: Tensor, weight_format: WeightFormat) -> Rounded:
    groups = nn.functional.pad(weight, (0, -weight.shape[1] % weight_format.group))
    groups = groups.view(len(weight), -1, weight_format.group)
    if weight_format.zero is not None:
        scales = groups.abs().amax(-1).clamp_min(1e-30) / (weight_format.zero - 1)
        return Rounded((groups / scales[..., None]).round_().add_(weight_format.zero).to(torch.uint8), scales, None)
    top = 2**weight_format.bits - 1
    low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    scales = (high - low).clamp_min(1e-30) / top
    zeros = (-low / scales).round()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return Rounded(codes.to(torch.uint8), scales, zeros.to(torch.uint8))


def packed(codes: Tensor, bits: int) -> Tensor:
    """[..., codes] -> [..., bytes], with each byte filled from its low bits up."""
    per_byte = 8 // bits
    together = nn.functional.pad(codes, (0, -codes.shape[-1] % per_byte)).unflatten(-1, (-1, per_byte))
    shifted: Tensor = together << torch.arange(0, 8, bits, dtype=torch.uint8)
    return shifted.sum(-1, dtype=torch.uint8)
