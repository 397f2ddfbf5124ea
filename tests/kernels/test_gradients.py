"""Gradients on both backends, against autograd in float64, in guarded memory."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import Block, FeedForward
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED, PLACEMENTS
from ffnserve_models.blocks.sparse import SparseCoder, SparseMLP
from ffnserve_server.engine import row_errors
from tests.kernels import test_quantised
from tests.kernels.float64 import evaluate
from tests.kernels.rig import TARGETS, compiled, on_kernels, rigged, run_backward
from tests.kernels.test_graphs import random_graph
from tests.kernels.test_mixtures import WIDTHS, mixtures
from tests.kernels.test_quantised import FORMS
from tests.mixtures import clear_of_ties
from tests.support import by_autograd, randomised, rows

ENGINES = ["auto", "onnxruntime"]


@torch.no_grad()
def clear_of_kinks(block, x):
    """Which rows keep every neuron 1e-6 from where its slope jumps. There, either side is right."""
    rows, is_clear = block._before(torch.tensor(x).double()), np.ones(len(x), bool)
    for expert in block.mlp._every_expert():
        if expert.activation == "relu" or hasattr(expert, "limit"):
            before = torch.cat([each(rows) for each in (expert.up_proj, expert.gate_proj) if each], 1)
            is_clear &= ((before.abs() - getattr(expert, "limit", 0)).abs().amin(1) > 1e-6).numpy()
    return is_clear


def check(layer, exact, x, tolerance=1e-5):
    grad_y = rows(len(x), exact.mlp.d_out, seed=1)
    assert row_errors(run_backward(layer, x, grad_y), by_autograd(exact, x, grad_y)).max() < tolerance


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED])
def test_every_activation_and_placement(engine, activation):
    number = [*ACTIVATIONS, *GATED].index(activation)
    norm, placement = ["layer", "rms"][number // 4 % 2], PLACEMENTS[number % 4]
    block = randomised(Block(FeedForward(21, 70, activation), norm, placement, layer_scale=1))
    with rigged():
        check(*on_kernels(block, engine=engine), rows(9, 21) * 3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("storage", FORMATS)
def test_every_weight_format_at_odd_sizes_with_the_same_bits_in_any_batch(target, storage):
    block = randomised(Block(FeedForward(133, 275, "swiglu", d_out=5), None, residual=False))
    x, grad_y = rows(101, 133), rows(101, 5, seed=1)
    with rigged(TARGETS[target], "first" if storage == "bf16" else "last"):
        layer, exact = on_kernels(block, storage, threads=3)
        check(layer, exact, x)
        assert np.array_equal(run_backward(layer, x, grad_y)[:2], run_backward(layer, x[:2], grad_y[:2]))


@pytest.mark.parametrize(
    ("engine", "target", "form"),
    [("onnxruntime", "host", form) for form in FORMS] + [("auto", "plain", form) for form in ("fp8", "Q3_K", "IQ4_XS")],
)
def test_a_checkpoints_own_codes(engine, target, form):
    block = Block(
        test_quantised.with_codes(FeedForward(301, 75, "relu", bias=False), FORMS[form]), None, residual=False
    )
    with rigged(TARGETS[target]):
        check(test_quantised.on_kernels(block, engine=engine), block.double(), rows(15, 301))


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=25)
@given(mixtures(), st.sampled_from(["fp32", "bf16"]), st.sampled_from([1, 7, 200]), st.integers(1, 3))
def test_any_mixture_through_its_routing_weights_too(engine, block, storage, tokens, threads):
    x = rows(tokens, block.mlp.d_model)
    with rigged():
        layer, exact = on_kernels(block, storage, threads, engine)
        assume(len(x := x[clear_of_ties(block, x) & clear_of_kinks(exact, x)]))
        check(layer, exact, x)


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=6)
@given(WIDTHS, st.sampled_from(["none", "layer_norm", "constant_norm_rescale"]), st.booleans())
def test_any_sparse_coder(engine, width, normalisation, jumps):
    mlp = SparseMLP(width, 48, width, jump=jumps, keep=0 if jumps else 3, groups=2)
    with rigged():
        check(*on_kernels(randomised(SparseCoder(mlp, normalisation, True, True, True)), engine=engine), rows(7, width))


@pytest.mark.parametrize("engine", ENGINES)
def test_any_graph_matches_differences_in_float64(engine):
    for seed in range(40):
        graph, tensors, width = random_graph(np.random.default_rng(seed), mixes_tokens=False)
        x, grad_y, steps = rows(3, width), rows(3, graph.d_out, seed=1), np.eye(width) * 1e-6
        above, below = (evaluate(graph, tensors, (x[:, None] + each).reshape(-1, width)) for each in (steps, -steps))
        expected = ((above - below).reshape(3, width, -1) * grad_y[:, None]).sum(-1) / 2e-6
        with rigged():
            actual = run_backward(compiled(graph, Tensors(tensors), 2, engine), x, grad_y)
        # A gradient may cancel to nothing, so it counts as at least of size 1, as its terms are.
        errors = np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1)
        assert errors.max() < 1e-5, seed
