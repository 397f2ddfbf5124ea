"""The kernels on codes, for every kind of table, scale and offset, on every target."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from ffnserve_export.frontends.blocks import convert_feed_forward
from ffnserve_export.frontends.converter import Options
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS, KINDS
from ffnserve_models import Block, FeedForward, MixtureOfExperts
from ffnserve_models.readers.filling import filled
from ffnserve_server.engine import row_errors
from tests.kernels.rig import TARGETS, compiled, hidden_layer, in_float64, rigged, run, run_backward
from tests.mixtures import clear_of_ties
from tests.support import by_autograd, row_error, rows

FORMS = {
    "fp8": {"kind": "fp8", "block": 128, "scales": "f4"},
    "mxfp4": {"kind": "mxfp4", "block": 32, "scales": "u1"},
    "nvfp4": {"kind": "nvfp4", "block": 64, "scales": "f4", "factors": ("u1", 4)},
    "int8 by rows": {"kind": "int8", "block": 10_000},
    "int8 with zeros": {"kind": "int8", "block": 8, "zeros": True},
    "GPTQ": {"kind": "int4", "block": 64, "scales": bfloat16, "zeros": True, "order": True},
    "Q2_K": {"kind": "int2", "block": 256, "offsets": True, "factors": ("u1", 16)},
    "Q3_K": {"kind": "int3", "block": 256, "factors": ("i1", 16)},
    "Q5_K": {"kind": "int5", "block": 256, "offsets": True, "factors": ("u2", 8)},
    "Q6_K": {"kind": "int6", "block": 256, "factors": ("i1", 16)},
    "int7": {"kind": "int7", "block": 32, "offsets": True},
    "IQ4_XS": {"kind": "iq4", "block": 256, "factors": ("i1", 8)},
}
Q4_0, Q8_0 = {"kind": "int4", "block": 32}, {"kind": "int8", "block": 32}


def random_matrix(outputs, inputs, kind, block, scales="f2", factors=None, zeros=False, offsets=False, order=False):
    """Its weights are about 0.1."""
    rng, grid, form = (
        np.random.default_rng(int(torch.randint(1 << 30, ()))),
        (outputs, -(-inputs // block)),
        KINDS[kind],
    )
    codes, more = rng.integers(1 << form.bits, size=(outputs, inputs), dtype="u1"), {}
    codes[np.isnan(form.table[codes])] = 0
    sizes = rng.uniform(0.1, 0.2, grid) / np.nanmax(form.table)
    if factors:
        info = np.iinfo(factors[0])
        more["factors"] = rng.integers(info.min, 127 if kind == "nvfp4" else info.max, (*grid, factors[1]), factors[0])
        sizes /= 8 if kind == "int2" else 64
    if zeros:
        more["zeros"] = rng.integers(1 << form.bits, size=grid, dtype="u1")
    if offsets:
        more["offsets"] = (-sizes * form.middle).astype(scales)
    sizes = np.log2(sizes) + 127.5 if scales == "u1" else sizes
    order = rng.permutation(inputs) if order else None
    return StoredMatrix.of_codes(kind, codes, sizes.astype(scales), block=block, order=order, **more)


def with_codes(mlp, form):
    shapes = {name: weight.shape for name, weight in mlp.state_dict().items()}
    state = {name: random_matrix(*shape, **form) for name, shape in shapes.items() if name.endswith("_proj.weight")}
    return filled(mlp, mlp.state_dict() | state, "test")


@torch.no_grad()
def on_kernels(module, precision="fp32", engine="auto"):
    converted = convert_feed_forward(module, Options(FORMATS[precision]))
    experts = list(converted.converter.experts)
    tensors = Tensors(converted.converter.tensors, experts.__getitem__, converted.converter.storage())
    return compiled(converted.graph, tensors, 2, engine)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# Between them, these take every path that differs from target to target.
ELSEWHERE = [
    (target, form) for target in TARGETS.keys() - {"host"} for form in ("fp8", "mxfp4", "Q3_K", "Q6_K", "IQ4_XS")
]


@pytest.mark.parametrize(("target", "form"), [*(("host", form) for form in FORMS), *sorted(ELSEWHERE)])
def test_every_weight_is_right_and_a_row_is_the_same_in_any_batch(target, form):
    d_model, d_ff, x = 601, 75, rows(15, 601)
    x[1, [3, 600]] = 1e4
    mlp = with_codes(FeedForward(d_model, d_ff, "relu", bias=False), FORMS[form])
    with rigged(TARGETS[target]):
        layer = on_kernels(mlp)
        y, each_input = run(layer, x), hidden_layer(layer, np.eye(d_model, dtype="f4"), d_ff)
        assert all(np.array_equal(run(layer, x[:count]), y[:count]) for count in range(1, 8))
    weight, (held, _) = mlp.up_proj.weight.data, layer.matrices["up_proj", False](0)
    assert row_error(each_input, weight.T.relu().numpy()) < 1e-6
    assert np.array_equal(held.row(70), weight[70])
    assert np.array_equal(held.column(590), weight[:, 590])
    assert row_error(y, in_float64(mlp.double(), x)) < 2e-6


@pytest.mark.parametrize("form", FORMS)
def test_experts_and_their_gradients(form):
    block = Block(with_codes(MixtureOfExperts(70, 300, 3, 2), FORMS[form]), None, residual=False)
    x = rows(40, 70)
    x = x[clear_of_ties(block, x)]
    with rigged(side="first"):
        layer, exact, grad_y = on_kernels(block), block.double(), rows(*x.shape, seed=1)
        assert row_errors(run(layer, x), in_float64(exact, x)).max() < 1e-5
        assert row_errors(run_backward(layer, x, grad_y), by_autograd(exact, x, grad_y)).max() < 1e-5


@pytest.mark.parametrize("form", [Q4_0, Q8_0], ids=["Q4_0", "Q8_0"])
@settings(max_examples=15)
@given(st.integers(8, 700), st.lists(st.floats(0, 12), min_size=1, max_size=3), st.floats(-15, 15))
def test_outliers_take_nothing_from_the_other_inputs_even_if_their_weights_are_zero(form, inputs, sizes, scale):
    codes = np.random.default_rng(0).integers(1 << KINDS[form["kind"]].bits, size=(40, inputs), dtype="u1")
    channels = np.random.default_rng(inputs).choice(inputs, len(sizes) if inputs > 64 else 1, replace=False)
    codes[:, channels] = KINDS[form["kind"]].middle
    matrix = StoredMatrix.of_codes(form["kind"], codes, np.ones((40, -(-inputs // 32)), "f2"), block=32)
    mlp = FeedForward(inputs, 40, "relu", bias=False)
    mlp, x = filled(mlp, mlp.state_dict() | {"up_proj.weight": matrix}, "test"), rows(5, inputs) * 10**scale
    x[:, channels] *= 10 ** np.array(sizes[: len(channels)])
    with rigged():
        assert row_error(hidden_layer(on_kernels(mlp), x, 40), np.maximum(x.astype("f8") @ matrix.values().T, 0)) < 1e-5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_the_largest_sums_do_not_overflow(target, kind):
    codes = np.repeat(np.array([[0], [(1 << KINDS[kind].bits) - 1]], "u1"), 64, axis=1)
    matrix, mlp = (
        StoredMatrix.of_codes(kind, codes, np.ones((2, 1), "f2"), block=64),
        FeedForward(64, 2, "relu", bias=False),
    )
    x = np.array([1, -1, 0.49806, -0.49806], "f4")[:, None].repeat(64, 1)
    x[2:, ::32] = 1  # The others' low digits are then near -128.
    with rigged(TARGETS[target]):
        layer = on_kernels(filled(mlp, mlp.state_dict() | {"up_proj.weight": matrix}, "test"))
        assert row_error(hidden_layer(layer, x, 2), np.maximum(x.astype("f8") @ matrix.values().T, 0)) < 1e-6


@pytest.mark.parametrize(("precision", "target"), [*zip(["int8", "int4", "bf16"], TARGETS, strict=False)])
def test_a_lower_precision_keeps_the_codes_and_rounds_the_inputs_to_16_bits(precision, target):
    mlp, x = with_codes(FeedForward(300, 520, "swiglu", bias=False), FORMS["Q6_K"]), rows(9, 300)
    with rigged(TARGETS[target]):
        y = run(layer := on_kernels(mlp, precision), x)
    assert layer.matrices["down_proj", False](0)[0].layout.format.name == "int6"
    assert 1e-6 < row_error(y, in_float64(mlp.double(), x)) < 1e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("count", [1, 50])
def test_an_input_that_is_not_finite_is_never_hidden(bad, count):
    x = rows(2, 100)
    x[0, :count] = bad
    with rigged():
        y = run(on_kernels(with_codes(FeedForward(100, 40, "relu", bias=False), Q4_0)), x)
    assert np.isfinite(y).tolist() == [[False] * 100, [True] * 100]


def test_experts_keep_their_codes_beside_a_projection_in_floats():
    mlp, x = MixtureOfExperts(64, 32, 3, 2).bfloat16().float(), rows(9, 64)
    codes = {name: random_matrix(32, 64, **Q4_0) for name in mlp.state_dict() if name.endswith("up_proj.weight")}
    with rigged():
        layer = on_kernels(mlp := filled(mlp, mlp.state_dict() | codes, "test"))
        assert row_error(run(layer, x), in_float64(mlp.double(), x)) < 1e-5
    assert [layer.matrices[name, True](2)[0].layout.format.name for name in ("up_proj", "down_proj")] == [
        "int4",
        "bf16",
    ]
