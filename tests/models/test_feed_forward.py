import math

import numpy as np
import pytest
import torch

from ffnserve_models import Block, FeedForward
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED
from tests.support import computed, randomised, row_error, rows

FORMULAS = {
    "relu": lambda z: np.maximum(z, 0),
    "relu2": lambda z: np.maximum(z, 0) ** 2,
    "gelu": lambda z: z / 2 * (1 + np.vectorize(math.erf)(z / math.sqrt(2))),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "quick_gelu": lambda z: z / (1 + np.exp(-1.702 * z)),
    "silu": lambda z: z / (1 + np.exp(-z)),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}


def affine(linear, x):
    return x @ linear.weight.detach().double().numpy().T + (0 if linear.bias is None else linear.bias.detach().numpy())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED])
def test_it_computes_its_formula(activation, bias):
    mlp, x = randomised(FeedForward(6, 20, activation, d_out=9, bias=bias)), rows(2, 5, 6)
    if activation in GATES:
        hidden = FORMULAS[GATES[activation]](affine(mlp.gate_proj, x)) * affine(mlp.up_proj, x)
    else:
        hidden = FORMULAS[activation](affine(mlp.up_proj, x))
    assert row_error(computed(mlp, x), affine(mlp.down_proj, hidden)) < 1e-5
    assert any(name.endswith("bias") for name in mlp.state_dict()) == bias


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("placement", ["pre", "post", "sandwich", "out"])
def test_norms_stand_where_the_placement_says(kind, placement):
    block, x = randomised(Block(FeedForward(6, 20), kind, placement, eps=0.1, layer_scale=1.0)), rows(5, 6)

    def norm(module, z):
        z = z - z.mean(-1, keepdims=True) * (kind == "layer")
        z = z / np.sqrt((z**2).mean(-1, keepdims=True) + 0.1) * module.weight.detach().numpy()
        return z + module.bias.detach().numpy() if kind == "layer" else z

    scale = block.layer_scale.detach().numpy()
    expected = {
        "pre": lambda: x + scale * computed(block.mlp, norm(block.input_norm, x)),
        "post": lambda: norm(block.output_norm, x + scale * computed(block.mlp, x)),
        "sandwich": lambda: x + scale * norm(block.output_norm, computed(block.mlp, norm(block.input_norm, x))),
        "out": lambda: x + scale * norm(block.output_norm, computed(block.mlp, x)),
    }[placement]()
    assert row_error(computed(block, x), expected) < 1e-5


def test_every_parameter_gets_a_gradient():
    block = Block(FeedForward(6, 20, "geglu"), "layer", "sandwich", layer_scale=0.1)
    block(torch.randn(5, 6)).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in block.parameters())


def test_wrong_arguments_name_the_right_ones():
    with pytest.raises(ValueError, match=r"'tanh'.*swiglu"):
        FeedForward(4, 8, "tanh")
    with pytest.raises(ValueError, match="sandwich"):
        Block(FeedForward(4, 8), placement="before")
    with pytest.raises(ValueError, match="residual=False"):
        Block(FeedForward(4, 8, d_out=2))
