"""Looks for values that fp16 cannot hold. The CPU provider hides them, so they are sought in PyTorch, in fp32."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ffnserve_models import Block, FeedForward

from .samples import gain_of

_LARGEST = torch.finfo(torch.float16).max
_AIMED_NEURONS = 16


def warn_of_overflow(layer: str, module: nn.Module, probes: Iterable[Tensor]) -> None:
    peaks = [0.0]

    def record(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        peaks.extend(float(values.abs().max()) for values in (*arguments, output))

    hooks = [child.register_forward_hook(record) for child in module.modules() if isinstance(child, nn.Linear)]
    try:
        for x in [*probes, *_aimed(module)]:
            module(x)
    finally:
        for hook in hooks:
            hook.remove()
    if max(peaks) > _LARGEST / 2:
        warnings.warn(
            f"layer {layer} can reach {max(peaks):,.0f}, and fp16 overflows at {_LARGEST:,.0f}; bf16 does not",
            stacklevel=1,
        )


def _aimed(module: nn.Module) -> list[Tensor]:
    """Inputs of ordinary size that point at the strongest neurons. Real text finds those, and random rows do not."""
    mlp = module.mlp if isinstance(module, Block) else module
    if not (isinstance(mlp, FeedForward) and all(type(child) is nn.Linear for child in mlp.children())):
        return []
    scale = gain_of(module)
    up, gate = mlp.up_proj.weight * scale, (mlp.gate_proj or mlp.up_proj).weight * scale
    strength = up.norm(dim=1) * gate.norm(dim=1) * mlp.down_proj.weight.abs().amax(0)
    chosen = strength.topk(min(_AIMED_NEURONS, mlp.d_ff)).indices
    return [normalize(normalize(gate[chosen]) + sign * normalize(up[chosen])) * mlp.d_model**0.5 for sign in (1, -1)]
