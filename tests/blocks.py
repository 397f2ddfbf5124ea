"""The small blocks that most tests serve. Each run exports them afresh, so no test passes while export is broken."""

import torch
from torch import nn

from ffnserve_models import GMLP, Block, FeedForward
from tests.support import Function, randomised


def _wavy(inner, x):
    return inner[2](inner[1](inner[0](x)).sin())


def small_blocks():
    """`own` is a user's module that cannot be lifted, so onnxruntime serves it, and it has no neurons."""
    with torch.random.fork_rng(devices=[]):
        blocks = {
            "block": Block(FeedForward(8, 32, "swiglu"), "rms"),
            "narrow": FeedForward(8, 16, d_out=3),
            "amlp": GMLP(8, 16, 12, depth=2, attention_dim=4),
            "own": Function(_wavy, nn.ModuleList([nn.LayerNorm(8), nn.Linear(8, 40), nn.Linear(40, 8)])),
        }
    return {name: randomised(block) for name, block in blocks.items()}
