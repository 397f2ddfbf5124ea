"""Made-up inputs for a down projection. They need no text, and only the layer's own weights."""

import torch
from torch import Tensor, nn

from ffnserve_models import Block, FeedForward

_BATCHES, _TOKENS = 8, 512


def gain_of(module: nn.Module) -> Tensor | float:
    """That of the norm before its MLP."""
    gain = getattr(module.input_norm, "weight", None) if isinstance(module, Block) else None
    return 1.0 if gain is None else gain


def hidden_samples(mlp: FeedForward, gain: Tensor | float) -> Tensor:
    """A trained layer's neurons point along the directions in which its real inputs vary, so the layer is given random
    mixtures of its own neurons' directions. `gain` is that of the norm before it.
    """
    generator = torch.Generator().manual_seed(0)
    directions = torch.cat([each.weight for each in (mlp.gate_proj, mlp.up_proj) if each is not None]) * gain
    hidden = []
    for _ in range(_BATCHES):
        mixtures = torch.randn(_TOKENS, len(directions), generator=generator) @ directions
        hidden.append(mlp._up(nn.functional.normalize(mixtures) * mlp.d_model**0.5 * gain))
    return torch.cat(hidden)
