"""Where the real CUDA provider places the nodes of each kind of layer."""

import pytest
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED
from ffnserve_models.readers.sources.files import Files
from tests.cuda.scenarios import place_mixtures, refuse_a_stray_node, run_every_part
from tests.support import ROOT, Function, randomised

pytestmark = pytest.mark.stand_in


def test_a_node_that_would_fall_back_to_the_cpu_is_refused(play, tmp_path):
    module = Function(lambda linear, x: nn.functional.softsign(linear(x)).asinh())
    play(refuse_a_stray_node, export(module, tmp_path / "m", d_in=8))


@pytest.mark.parametrize("precision", FORMATS)
def test_every_block_in_every_precision_is_placed_on_cuda(play, lowered, tmp_path, precision):
    blocks = [
        Block(FeedForward(8, 32, "geglu_tanh"), "layer", "sandwich", layer_scale=1).bfloat16(),  # It is stored so.
        randomised(GMLP(8, 16, 6, gate="additive", causal=True, toeplitz=True, attention_dim=4)),
        randomised(GMLP(8, 16, 6, fixed_length=True)),
    ]
    folders = [
        export(block, tmp_path / str(number), d_in=8, precision=precision) for number, block in enumerate(blocks)
    ]
    folders += lowered(precision).iterdir()
    assert f"placed {len(folders)}" in play(run_every_part, *folders)


@pytest.mark.slow
@pytest.mark.parametrize("precision", FORMATS)
def test_every_activation_in_every_precision_is_placed_on_cuda(play, tmp_path, precision):
    folders = [
        export(FeedForward(8, 32, name), tmp_path / name, precision=precision) for name in (*ACTIVATIONS, *GATED)
    ]
    assert f"placed {len(folders)}" in play(run_every_part, *folders)


@pytest.mark.parametrize("precision", FORMATS)
def test_mixtures_are_placed_on_cuda_in_sessions_that_do_not_grow_with_their_experts(play, tmp_path, precision):
    rules = {
        "fp32": {"routing": Routing("sigmoid", choice_bias=True, groups=2, group_best=2), "d_shared": 8},
        "fp16": {"routing": Routing("sparse_mixer", renormalise=False, jitter=0.1), "activation": "gelu"},
        "bf16": {"bias": True, "clamp": (1.7, 7.0)},
        "int8": {"routing": Routing("sigmoid", weigh_inputs=True), "bias": True},
        "int4": {"routing": Routing(groups=2), "d_shared": 8, "shared_gate": True},
    }
    folders = [
        export(MixtureOfExperts(8, 8, count, 2, **rules[precision]), tmp_path / str(count), precision=precision)
        for count in ((4, 32) if precision == "fp32" else (4,))
    ]
    assert f"placed {len(folders)}" in play(place_mixtures, *folders)


def test_sparse_coders_are_placed_on_cuda(play, tmp_path):
    names = ("layer-norm", "rescaled", "layers.1.mlp")
    for name in names:
        export_checkpoint(Files(str(ROOT / "tests/export/sparse_coders"), name), tmp_path / name)
    assert "placed 3" in play(run_every_part, *tmp_path.iterdir())
