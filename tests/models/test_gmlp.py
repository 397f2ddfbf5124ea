import pytest
import torch
from g_mlp_pytorch.g_mlp_pytorch import PreNorm, Residual, gMLPBlock
from torch import nn

from ffnserve_models import GMLP, SpatialGatingUnit
from ffnserve_models.blocks.gmlp import GATES
from tests.support import computed, randomised, row_error, rows


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(("name", "count"), [("gmlp-ti", 187_988), ("gMLP-S", 632_276), ("gmlp-b", 2_405_588)])
def test_vision_presets_have_the_published_sizes(name, count):
    with torch.device("meta"):
        assert parameters(GMLP.preset(name)) == 30 * count


@pytest.mark.parametrize(("name", "millions"), [("gmlp-base", 130), ("amlp-base", 109)])
def test_language_presets_have_the_published_sizes(name, millions):
    with torch.device("meta"):
        assert round((parameters(GMLP.preset(name)) + 32_000 * 512) / 1e6) == millions


@pytest.mark.parametrize(("causal", "attention_dim"), [(False, 8), (True, 8), (True, None)])
def test_amlp_and_causal_blocks_match_g_mlp_pytorch(causal, attention_dim):
    theirs = randomised(
        Residual(PreNorm(16, gMLPBlock(dim=16, dim_ff=48, seq_len=12, attn_dim=attention_dim, causal=causal)))
    )
    renames = {"fn.fn": "mlp", "fn.": "", "proj_in.0": "up_proj", "proj_out": "down_proj", "sgu": "unit"}
    renames |= {"attn.to_qkv": "attention.qkv_proj", "attn.to_out": "attention.out_proj"}
    state = {}
    for name, tensor in theirs.state_dict().items():
        for old, new in renames.items():
            name = name.replace(old, new)
        state[name] = tensor.squeeze(0)
    ours = GMLP(16, 48, 12, causal=causal, attention_dim=attention_dim)
    ours.blocks[0].load_state_dict(state)
    for tokens in (12, 5) if causal else (12,):
        assert row_error(computed(ours, rows(3, tokens, 16)), computed(theirs, rows(3, tokens, 16))) < 1e-5


@pytest.mark.parametrize("gate", GATES)
def test_each_gate_is_the_papers_formula_and_toeplitz_has_a_value_for_each_offset(gate):
    unit, z = randomised(SpatialGatingUnit(6, 4, gate, toeplitz=True)), torch.randn(3, 6)
    matrix = torch.tensor([[unit.weight[3 + j - i].item() for j in range(3)] for i in range(3)])

    def f(v):
        return matrix @ nn.functional.layer_norm(v, v.shape[1:], unit.norm.weight, unit.norm.bias) + unit.bias[:3, None]

    formulas = {
        "split": lambda: z[:, :3] * f(z[:, 3:]),
        "linear": lambda: f(z),
        "additive": lambda: z + f(z),
        "multiplicative": lambda: z * f(z),
    }
    torch.testing.assert_close(unit(z), formulas[gate]())


def test_training_starts_with_tokens_barely_mixed_and_reaches_every_weight():
    stack = GMLP(8, 16, 6, depth=2, causal=True, toeplitz=True, attention_dim=4)
    unit = stack.blocks[0].mlp.unit
    assert unit.weight.abs().max() < 1e-3
    assert (unit.bias == 1).all()
    stack(torch.randn(2, 6, 8)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in stack.parameters())


def test_padding_may_hold_anything():
    stack, x = randomised(GMLP(8, 16, 6, depth=2, attention_dim=4)), torch.randn(1, 6, 8)
    x[:, 4:] = torch.nan
    torch.testing.assert_close(stack(x, torch.arange(6)[None] < 4)[:, :4], stack(x[:, :4]))
    with pytest.raises(ValueError, match="at most 6"):
        stack(torch.randn(7, 8))
