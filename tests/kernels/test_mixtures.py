"""Mixtures on the kernels, against PyTorch in float64, in guarded memory."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ffnserve_ir.rewrites import Variant
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import Block, MixtureOfExperts, Routing
from ffnserve_server.engine import row_errors
from tests.kernels.rig import TARGETS, hidden_layer, in_float64, on_kernels, rigged, run, setting
from tests.mixtures import choices, clear_of_ties, inside
from tests.support import randomised, rows

WIDTHS = st.sampled_from([5, 16, 33, 65, 513]) | st.integers(3, 70)
# Each rule and each activation compiles a kernel, so there are only a few.
RULES = [
    Routing(),
    Routing(renormalise=False, groups=4, top_groups=2, scale=1.5),
    Routing("sigmoid", choice_bias=True, groups=2, group_best=2, scale=2.5),
    Routing("sigmoid", renormalise=False, weigh_inputs=True),
    Routing("sparse_mixer", renormalise=False, jitter=0.3),
]
FORMS = [{"activation": "swiglu"}, {"activation": "relu"}, {"clamp": (1.7, 0.8)}]


@st.composite
def mixtures(draw):
    rule, d_shared = draw(st.sampled_from(RULES)), draw(st.just(0) | WIDTHS)
    size = draw(st.integers(rule.group_best, 19 // rule.groups))
    top_k = draw(st.integers(1, min(5, size * rule.top_groups)))
    options = {"bias": draw(st.booleans()), "shared_gate": bool(d_shared) and draw(st.booleans())}
    options |= draw(st.sampled_from(FORMS))
    mlp = MixtureOfExperts(
        draw(WIDTHS), draw(WIDTHS), size * rule.groups, top_k, routing=rule, d_shared=d_shared, **options
    )
    return randomised(Block(mlp, "rms"))


@pytest.mark.parametrize("target", [*TARGETS, "onnxruntime"])
@settings(max_examples=40)
@given(
    mixtures(),
    st.sampled_from(list(FORMATS)),
    st.sampled_from([1, 2, 7, 97, 300]),
    st.integers(1, 4),
    st.sampled_from(["first", "last"]),
)
def test_any_mixture_matches_float64_with_its_choices_neurons_and_edits(target, block, storage, tokens, threads, side):
    engine = "onnxruntime" if target == "onnxruntime" else "auto"
    storage = "bf16" if engine != "auto" and FORMATS[storage].is_quantised else storage  # It rounds inputs to 8 bits.
    x = rows(tokens, block.mlp.d_model)
    x = x[clear_of_ties(block, x) & clear_of_ties(block.mlp, x)]
    assume(len(x))
    d_hidden, random = sum(expert.d_ff for expert in block.mlp._every_expert()), np.random.default_rng(0)
    places = np.unique(random.integers(0, len(x) * d_hidden, 40))
    edits = setting(places, values := random.standard_normal(len(places), np.float32))
    with rigged(TARGETS.get(target, TARGETS["host"]), side):
        layer, exact = on_kernels(block, storage, threads, engine)
        hidden, y = inside(exact, x, zip(*divmod(places, d_hidden), values.tolist(), strict=True))
        found = [
            (run(layer, x), in_float64(exact, x)),
            (run(layer, x, "mlp"), in_float64(exact.mlp, x)),
            (run(layer, x, **edits), y),
            (hidden_layer(layer, x, d_hidden, **edits), hidden),
        ]
        pairs, (indices, weights) = layer.programs[Variant("block", gives="experts")].run(x), choices(exact, x)
    for actual, expected in found:
        assert row_errors(actual, expected).max() < (1e-5)
    assert np.array_equal(np.sort(pairs[:, ::2]), np.sort(indices))
    assert np.allclose(pairs[:, 1::2], weights, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    block, x = randomised(Block(MixtureOfExperts(40, 70, 4, 2, d_shared=9), "rms")), rows(300, 40)
    with rigged():
        together, layer = run(on_kernels(block, "bf16", threads=3)[0], x), on_kernels(block, "bf16")[0]
        assert np.array_equal(together, np.concatenate([run(layer, row[None]) for row in x]))


def test_the_weights_of_an_expert_that_no_token_chose_are_not_read():
    """They are made unreadable, so reading one would end the process."""
    mlp, x = randomised(MixtureOfExperts(256, 256, 8, 2)), rows(2, 256)
    with rigged(side="first"):
        layer, exact = on_kernels(mlp)
        for expert in set(range(8)) - set(choices(mlp, x)[0].ravel()):
            for panels in (
                layer.matrices[name, True].func.__self__._panels[expert] for name in ("up_proj", "down_proj")
            ):
                place = ctypes.c_void_p(panels.ctypes.data), ctypes.c_size_t(panels.nbytes)
                assert (panels.nbytes % mmap.PAGESIZE, ctypes.CDLL(None).mprotect(*place, 0)) == (0, 0)
        assert row_errors(run(layer, x), in_float64(exact, x)).max() < 1e-5


@pytest.mark.parametrize("rule", RULES, ids=range(len(RULES)))
def test_a_router_that_overflows_spoils_its_own_row_and_no_other(rule):
    mlp, x = randomised(MixtureOfExperts(8, 8, 8, 2, routing=rule)), rows(5, 8)
    with torch.no_grad():
        mlp.router.weight[:4, 0], mlp.router.weight[4:, 0], mlp.router.weight[:, 1] = -1e30, 0, 1e30
    x[:, :2], x[1, 0], x[2, 1], x[3, :2] = 0, 1e10, 1e10, 1e10
    with rigged():
        layer, _ = on_kernels(mlp)
        for y in (run(layer, x), hidden_layer(layer, x, 64), layer.programs[Variant("mlp", gives="experts")].run(x)):
            assert np.isfinite(y).all(axis=1).tolist() == [True, False, False, False, True]
